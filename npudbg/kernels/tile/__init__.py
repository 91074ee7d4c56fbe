"""Kernels written in tiles: Python is run once per shape to list their instructions, which are then only data."""
