"""Ascend C: its compiler command, its launches, and the listing of a kernel's instructions."""
