-- An id lapses when its message expires.
ALTER TABLE thresher_ids ADD lapses_at double precision;

UPDATE thresher_ids SET lapses_at = pending.expires_at FROM (
    SELECT queue, max(expires_at) AS expires_at,
        -- A request's token has two words before its dedupe key.
        regexp_replace(token, '^[?][^ ]* [^ ]* ', '') AS dedupe_key
    FROM thresher_messages WHERE token IS NOT NULL
    GROUP BY queue, dedupe_key HAVING count(expires_at) = count(*)
) AS pending
WHERE thresher_ids.token = pending.dedupe_key AND thresher_ids.queue IN (pending.queue, '');

-- The id of a call that its Outcome had run again.
ALTER TABLE thresher_messages ADD last_call text;

-- Suspects that are due together are taken in their order, so that a batch comes back as it was.
DROP INDEX thresher_batches_due;
CREATE INDEX batches_due ON thresher_batches (queue, scope, state, priority, due_at, last_seq);

-- A suspect that awaits a first pass in its scope is now woken by its error's recovery too.
ALTER TABLE thresher_batches ADD pass_at double precision;
UPDATE thresher_batches SET pass_at = soon_at, awaits = coalesce(CAST(batch AS json) ->> 'error', '')
WHERE state = 'suspect' AND awaits = '';
CREATE INDEX batches_unproven ON thresher_batches (queue, scope) WHERE pass_at IS NOT NULL;

