"""Gives a trace for whatever a user names: through the cache, and for a job of many ranks on many workers."""
