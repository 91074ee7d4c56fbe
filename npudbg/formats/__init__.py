"""The files that real cards write, and those that npudbg writes for other viewers."""
