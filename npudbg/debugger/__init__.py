"""Running programs under npudbg, and moving through what they recorded."""
