"""The whole failure policy, as pure functions of stored state, a time and a random source.

- `state`: what is stored between calls.
- `verdicts`: what follows one call, for its batch.
- `pacing`: which call a scope may make next, and when.
"""
