"""The failure policy: isolate at once, and decide late. It has no SQL, threads or clock.

1. A batch that fails runs `attempts` times, and is then halved until an item fails alone. That item
   is a suspect, and the rest go on. (`verdicts`, `probing`)
2. Before each further try, a suspect waits half as long as it has been failing. It is dead once it
   has failed for `retry_for`, while other calls passed, with no error that looked transient.
   (`suspects`) An item that an `Outcome` fails is judged alike, with no probe. (`outcomes`)
3. When nothing passes, single messages, canaries, tell an outage from a run of bad messages, and a
   breaker spaces out the calls. (`pacing`, `breaker`)
4. After a false alarm, the error is taken for a rate limit's: batches wait whole. (`throttling`)
5. When all the parts of a failed call pass, batches are made smaller. (`health`)
"""
