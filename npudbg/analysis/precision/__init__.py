"""Compares the values of two runs node by node, and says where they part and why."""
