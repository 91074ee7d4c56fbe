"""Chip descriptions and the cost model."""
