"""Queries on a trace's private tables, one module for each topic.

Every function takes a `Trace` and returns plain values or the rows of `npudbg.trace.rows`. The lookups that nearly
everything needs, such as a task by its id, are methods of `Trace` itself.
"""
