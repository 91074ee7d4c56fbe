"""What a user can choose about a run, and the constants that a run and its readers must agree on."""
