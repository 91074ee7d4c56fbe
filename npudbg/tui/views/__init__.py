"""The numbered tabs of an open trace, and the tensor inspector."""
