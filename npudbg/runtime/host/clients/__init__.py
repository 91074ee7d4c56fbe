"""The further processes of a run, which use the engine of the first as its clients.

docs/architecture.md says how the parts fit.
"""
