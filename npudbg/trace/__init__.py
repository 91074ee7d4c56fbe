"""The trace: one SQLite file. Only this package names its private tables.

- `schema.sql` and `views.sql` define the tables and the public views, and `migrations` updates those of older formats.
- `recording` turns a run into rows, `writer` stores them, and `importing` does both for files from a card.
- `opening` checks and opens a file, `reader` has the common lookups, and `queries` has the rest by topic.
"""
