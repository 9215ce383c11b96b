"""The queue: `publish`, `scan` for work, and an `exchange`, which does `settle` and then `claim`.

The other modules are those steps' typed operations, one for each thing that is stored. An operation
that returns a function has only sent its statement. Calling that waits for the rows, so several
reads can share one round trip. `states` says what can happen to a message.
"""
