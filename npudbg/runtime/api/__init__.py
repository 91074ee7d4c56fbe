"""The typed API: objects that close themselves, and failures as exceptions."""
