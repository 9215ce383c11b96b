"""The SQLite store, which also serves `memory://`."""
