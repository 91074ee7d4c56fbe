"""The trace: one SQLite file, its schema, its writer and its reader."""
