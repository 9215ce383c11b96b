"""Seeded simulations on the real scheduler, policy and SQLite store, with a virtual clock.

`THRESHER_SEED=123 pytest tests/simulation` plays one world of each kind again.

- `world` mixes every misfortune. After each step, no message is lost, settled twice or called once
  expired, no key is in two calls or goes back, no limit is exceeded and no debounce is cut short.
- `troubled` has one trouble. No healthy message dies or comes late, every bad one dies in the end,
  and the number of calls stays within bounds.
- `quiet` checks the same with few messages, and that `max_attempts` is exact.
- `operator`, `bundles` and `test_ticks` add an operator, bundles and schedules.
"""
