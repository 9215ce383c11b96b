ALTER TABLE thresher_history RENAME TO thresher_charts;

-- A row is the messages of one queue and tenant that ended together, with one fate.
CREATE TABLE thresher_endings (
    number INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    tenant TEXT,
    fate TEXT NOT NULL,
    ended_at REAL NOT NULL,
    expires_at REAL NOT NULL,
    size INTEGER NOT NULL,
    bundles TEXT NOT NULL,
    keys TEXT NOT NULL,
    ids TEXT NOT NULL,
    details TEXT NOT NULL
);
CREATE INDEX thresher_endings_queues ON thresher_endings (queue, number, size, expires_at);

CREATE TABLE thresher_bundles (
    ref TEXT PRIMARY KEY,
    id TEXT NOT NULL,
    created_at REAL NOT NULL,
    pending INTEGER NOT NULL DEFAULT 0,
    handled INTEGER NOT NULL DEFAULT 0,
    dead INTEGER NOT NULL DEFAULT 0,
    discarded INTEGER NOT NULL DEFAULT 0,
    finished_at REAL
) WITHOUT ROWID;
CREATE UNIQUE INDEX thresher_bundles_ids ON thresher_bundles (id);
CREATE INDEX thresher_bundles_finished ON thresher_bundles (finished_at) WHERE finished_at IS NOT NULL;

-- Each handler's copy of a bundle's `then`, until it is published.
CREATE TABLE thresher_thens (
    ref TEXT NOT NULL,
    number INTEGER NOT NULL,
    queue TEXT NOT NULL,
    draft TEXT NOT NULL,
    PRIMARY KEY (ref, number)
) WITHOUT ROWID;

-- The `ref`s of the bundles that it is in, with spaces between.
ALTER TABLE thresher_messages ADD bundles TEXT;
ALTER TABLE thresher_dead ADD bundles TEXT;

-- While a batch is deferred: since when, and the `seq`s of its members.
ALTER TABLE thresher_batches ADD deferred_since REAL;
ALTER TABLE thresher_batches ADD deferred TEXT;
CREATE INDEX thresher_batches_deferred ON thresher_batches (queue) WHERE deferred IS NOT NULL;
