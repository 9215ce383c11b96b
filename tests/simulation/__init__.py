"""Seeded simulations on the real scheduler, policy and SQLite store, with a virtual clock.

`THRESHER_SEED=123 pytest tests/simulation` plays one world of each kind again.
"""
