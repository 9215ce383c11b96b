"""A seeded simulation of whole worlds, on the real core and a real SQLite store."""
