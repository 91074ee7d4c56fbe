"""Where the time of a simulated or measured run went, and what could win it back."""
