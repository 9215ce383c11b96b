-- name: add_batches
INSERT INTO thresher_batches (id, queue, scope, state, priority, due_at, failure_seq, key, members,
    last_seq, suspects, failing_since, awaits, soon_at, pass_at, dead_at, apart, deferred_since, deferred,
    batch)
SELECT * FROM RECORDS(
    id text, queue text, scope text, state text, priority integer, due_at double precision,
    failure_seq bigint, key text, members integer, last_seq bigint, suspects integer,
    failing_since double precision, awaits text, soon_at double precision,
    pass_at double precision, dead_at double precision, apart integer,
    deferred_since double precision, deferred text, batch text
) AS r

-- name: drop_batches
DELETE FROM thresher_batches WHERE id IN TEXTS(:ids)

-- name: move_batch
UPDATE thresher_batches SET queue = :queue, failure_seq = :failure_seq, batch = :batch WHERE id = :id

-- name: stored_batches
SELECT id, scope, batch, due_at, awaits IS NULL FROM thresher_batches

-- name: batch
{stored_batches} WHERE id = :id

-- name: batches_of_queue
{stored_batches} WHERE queue = :queue

-- name: batches_below
{stored_batches} WHERE queue = :queue AND scope = :scope AND priority + 0 < :priority
ORDER BY state DESC LIMIT :limit

-- name: set_batch_priority
UPDATE thresher_batches SET priority = :priority, batch = :batch WHERE id = :id

-- name: is_offered
-- To a claim of this priority, by a worker of this `Role`.
priority = :priority AND apart <> :role

-- name: queues_due_apart
SELECT value FROM EACH(:queues) AS q WHERE (
    SELECT due_at FROM thresher_batches WHERE queue = q.value AND apart = 1 ORDER BY due_at LIMIT 1
) <= NOW()

-- name: next_waiting
{stored_batches} WHERE queue = :queue AND scope = :scope AND state = 'waiting' AND {is_offered}
ORDER BY due_at LIMIT 1

-- name: failed_last
{stored_batches} WHERE queue = :queue AND scope = :scope AND state = 'waiting'
    AND {is_offered} AND due_at <= NOW() AND failure_seq = :failure_seq
LIMIT 1

-- name: due_waiting
SELECT id, members FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state = 'waiting' AND {is_offered} AND due_at <= NOW()
ORDER BY last_seq DESC LIMIT :limit

-- name: is_suspect
queue = :queue AND scope = :scope AND state = 'suspect'

-- name: oldest_suspect
{stored_batches} WHERE {is_suspect} AND {is_offered} ORDER BY failing_since LIMIT 1

-- name: due_suspects
{stored_batches} WHERE {is_suspect} AND {is_offered} AND due_at <= NOW()
ORDER BY due_at, last_seq LIMIT :limit

-- name: of_keys
id IN SELECTED(
    SELECT (SELECT id FROM thresher_batches WHERE {is_suspect} AND key = k.value LIMIT 1)
    FROM EACH(:keys) AS k
)

-- name: suspects_of_keys
SELECT batch FROM thresher_batches WHERE {of_keys}

-- name: drop_suspects
DELETE FROM thresher_batches WHERE {of_keys} RETURNING key, batch

-- name: wake_after_pass
-- A woken suspect awaits nothing, and may share a call with others. A drain runs those due at 0.
UPDATE thresher_batches
SET awaits = NULL, pass_at = NULL,
    due_at = CASE WHEN pass_at <= NOW() THEN 0 WHEN pass_at < due_at THEN pass_at ELSE due_at END
WHERE queue = :queue AND scope = :scope AND pass_at IS NOT NULL AND failure_seq <= :failure_seq

-- name: wake_after_recovery
UPDATE thresher_batches
SET awaits = NULL,
    due_at = CASE WHEN soon_at <= NOW() THEN 0 WHEN soon_at < due_at THEN soon_at ELSE due_at END
WHERE queue = :queue AND state = 'suspect' AND awaits = :error
