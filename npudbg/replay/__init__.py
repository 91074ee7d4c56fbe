"""Running a trace again: the player, the comparison, minimising, and exploring other schedules."""
