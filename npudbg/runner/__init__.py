"""Starting a program in a child process, recording it, and pausing it."""
