"""The failure policy: isolate at once, and decide late. It has no SQL, threads or clock.

1. A batch that fails runs `attempts` times, and is then halved until an item fails alone. That item
   is a suspect, and the rest go on. (`verdicts` judges each call.)
2. Before each further try, a suspect waits half as long as it has been failing. It is dead once it
   has failed for `retry_for`, while other calls passed, with no error that looked transient.
   (`suspects`) An item that an `Outcome` fails is judged alike, with no probe. (`outcomes`)
3. When nothing passes, single messages, canaries, tell an outage from a run of bad messages, and a
   breaker spaces out the calls. (`pacing`, `breaker`)
4. After a false alarm, the error is taken for a rate limit's: batches wait whole. (`throttling`)
5. When all the parts of a failed call pass, batches are made smaller. (`health`)

A batch is at one of three stages, each with its module. At any, its items may be handled or dead.

    Retrying -> Probing   several items are out of attempts, or an isolate rule matches
    Retrying -> Suspect   a single item is out of attempts, or any batch under `Probe.none`
    Probing  -> Suspect   an item fails alone. The rest stay `Probing`. So does the item, if others
                          of its key wait behind it with a checkpoint.
    Probing  -> Retrying  its error turns out to be a rate limit's, or it is too large
    Suspect  -> Retrying  it is joined to others, loses a bad item, or first fails after retries
    Suspect  -> Probing   it has several items, from `Probe.none`, and they are split after all
    any      -> Retrying or Suspect, for each item that an `Outcome` fails or retries
    any      -> Retrying, with no failure, when an `Outcome` defers it
"""
