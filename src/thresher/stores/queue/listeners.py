"""The features that hear of what happens to messages."""

from thresher.stores.queue import bundles, history, ids, letters, replies, ticks, versions

# Bundles come last, because other transactions may wait for the rows that they lock.
LISTENERS = (
    ids.LISTENER,
    replies.LISTENER,
    versions.LISTENER,
    history.LISTENER,
    letters.LISTENER,
    ticks.LISTENER,
    bundles.LISTENER,
)
