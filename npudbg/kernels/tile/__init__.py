"""Kernels written in tiles. A kernel's Python runs once for each shape to list its instructions, as plain data."""
