"""Models, operator libraries, placement and serving, all made of operations."""
