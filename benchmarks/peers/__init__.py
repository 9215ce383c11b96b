"""One file a peer, each with the same two functions.

`fill(place, count)` publishes. `work(place, tally)` runs one worker until `tally.wait()` returns,
and gives the number of messages that are then still queued or unacknowledged. A step other than
`fill`, `drain` and `poison` is a function of its own.
"""
