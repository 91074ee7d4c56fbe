"""The operator registry and the built-in operators."""
