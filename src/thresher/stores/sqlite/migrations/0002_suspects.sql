-- Suspects get timers of their own. A worker of format 1 cannot lease from the new table, so it
-- raises. The table is copied, because ALTER TABLE fails in a file that holds any broken view.

CREATE TABLE thresher_old_batches AS SELECT * FROM thresher_batches;
DROP TABLE thresher_batches;

CREATE TABLE thresher_batches (
    id TEXT PRIMARY KEY,
    queue TEXT NOT NULL,
    scope TEXT NOT NULL,
    state TEXT NOT NULL,
    owner TEXT,
    loose INTEGER NOT NULL,
    fate INTEGER NOT NULL DEFAULT 0,
    due_at REAL NOT NULL,
    failure_seq INTEGER NOT NULL,
    key TEXT,
    members INTEGER NOT NULL,
    calling INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    suspects INTEGER NOT NULL DEFAULT 0,
    failing_since REAL,
    awaits TEXT,
    soon_at REAL,
    dead_at REAL,
    batch TEXT NOT NULL,
    keys TEXT NOT NULL
);

INSERT INTO thresher_batches (id, queue, scope, state, owner, loose, fate, due_at, failure_seq, key,
    members, calling, last_seq, batch, keys)
SELECT id, queue, scope, state, owner, loose, hung, due_at, 0, key, members, calling, last_seq,
    batch, keys
FROM thresher_old_batches;
DROP TABLE thresher_old_batches;

-- Each suspect is tried at once, and that gives it a record of the new kind. Until then it awaits
-- a text that is no error's signature, so nothing wakes it to share a call.
UPDATE thresher_batches
SET suspects = 1, awaits = 'its next try', dead_at = due_at, due_at = 0,
    failing_since = json_extract(batch, '$.failing_since')
WHERE state = 'suspect';

CREATE INDEX thresher_batches_due ON thresher_batches (queue, scope, state, due_at);
CREATE INDEX thresher_batches_running ON thresher_batches (owner) WHERE state = 'running';
CREATE INDEX thresher_batches_suspects ON thresher_batches (queue, scope, state, failing_since)
    WHERE state = 'suspect';
CREATE INDEX thresher_batches_awaits ON thresher_batches (queue, awaits, scope, state)
    WHERE state = 'suspect';
CREATE INDEX thresher_batches_suspect_keys ON thresher_batches (queue, scope, state, key)
    WHERE state = 'suspect' AND key IS NOT NULL;

UPDATE thresher_meta SET version = 2;
