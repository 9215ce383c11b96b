-- Suspects get timers of their own. A worker of format 1 cannot lease from the changed table, so it
-- raises.

ALTER TABLE thresher_batches RENAME hung TO fate;
ALTER TABLE thresher_batches RENAME tick TO failure_seq;
ALTER TABLE thresher_batches
    ADD suspects integer NOT NULL DEFAULT 0,
    ADD failing_since double precision,
    ADD awaits text COLLATE "C",
    ADD soon_at double precision,
    ADD dead_at double precision;

-- Each suspect is tried at once, and that gives it a record of the new kind. Until then it awaits
-- a text that is no error's signature, so nothing wakes it to share a call.
UPDATE thresher_batches
SET suspects = 1, awaits = 'its next try', dead_at = due_at, due_at = 0,
    failing_since = CAST(CAST(batch AS json) ->> 'failing_since' AS double precision)
WHERE state = 'suspect';

DROP INDEX thresher_batches_suspects;
CREATE INDEX batches_suspects ON thresher_batches (queue, scope, failing_since)
    WHERE state = 'suspect';
CREATE INDEX batches_awaits ON thresher_batches (queue, awaits, scope) WHERE state = 'suspect';

UPDATE thresher_meta SET version = 2;
