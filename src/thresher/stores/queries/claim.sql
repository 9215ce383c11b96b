-- name: row_columns
-- The fields of `Row`. A large body is read later, once its row is known to be in the batch.
seq, place, id, kind, key, weight, headers, token, sent_at, expires_at, attempts, failing_since,
length(body) + coalesce(length(headers), 0), CASE WHEN length(body) <= 16384 THEN body END

-- name: ready_rows
SELECT {row_columns} FROM thresher_messages
WHERE queue = :queue AND scope = :scope AND state = 'ready'
ORDER BY place, seq LIMIT :limit

-- name: ready_rows_beside
SELECT {row_columns} FROM thresher_messages
WHERE queue = :queue AND scope = :scope AND state = 'ready'
    AND seq NOT IN (SELECT CAST(value AS bigint) FROM EACH(:skip))
ORDER BY place, seq LIMIT :limit

-- name: ready_rows_of_key
SELECT {row_columns} FROM thresher_messages
WHERE queue = :queue AND scope = :scope AND state = 'ready' AND key = :key
ORDER BY place, seq LIMIT :limit

-- name: ready_row_from_newest
SELECT {row_columns} FROM thresher_messages
WHERE queue = :queue AND scope = :scope AND state = 'ready'
ORDER BY place DESC, seq DESC LIMIT 1 OFFSET :skip

-- name: count_ready
SELECT count(*) FROM (
    SELECT 1 FROM thresher_messages WHERE queue = :queue AND scope = :scope AND state = 'ready'
    ORDER BY place LIMIT :limit
) AS ready

-- name: rows
SELECT {row_columns} FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: bodies
SELECT seq, body FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: keys
SELECT seq, key FROM thresher_messages WHERE seq IN INTS(:seqs) AND key IS NOT NULL

-- name: parked_keys
-- The scope's first few distinct keys that have rows outside the ready index.
WITH RECURSIVE held (key) AS (
    SELECT (SELECT key FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'held' AND key IS NOT NULL
        ORDER BY key LIMIT 1)
    UNION ALL
    SELECT (SELECT key FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'held' AND key > held.key
        ORDER BY key LIMIT 1)
    FROM held WHERE key IS NOT NULL
), blocked (key) AS (
    SELECT (SELECT key FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'blocked'
        ORDER BY key LIMIT 1)
    UNION ALL
    SELECT (SELECT key FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'blocked' AND key > blocked.key
        ORDER BY key LIMIT 1)
    FROM blocked WHERE key IS NOT NULL
)
SELECT key FROM (SELECT key FROM held WHERE key IS NOT NULL LIMIT :limit) AS a
UNION
SELECT key FROM (SELECT key FROM blocked WHERE key IS NOT NULL LIMIT :limit) AS b

-- name: holds
SELECT k.key, k.held, b.place, b.seq,
    (SELECT batch FROM thresher_batches
        WHERE queue = :queue AND scope = :scope AND state = 'suspect' AND key = k.key)
FROM (
    SELECT keys.value AS key,
        (SELECT 1 FROM thresher_messages
            WHERE queue = :queue AND scope = :scope AND state = 'held' AND key = keys.value
            LIMIT 1) AS held,
        (SELECT seq FROM thresher_messages
            WHERE queue = :queue AND scope = :scope AND state = 'blocked' AND key = keys.value
            ORDER BY place, seq LIMIT 1) AS blocked
    FROM EACH(:keys) AS keys
    LIMIT 1000000  -- keeps the planner from running each subquery once per mention
) AS k LEFT JOIN thresher_messages AS b ON b.seq = k.blocked
WHERE k.held IS NOT NULL OR k.blocked IS NOT NULL

-- name: set_state
UPDATE thresher_messages SET state = :state WHERE seq IN INTS(:seqs) AND state <> :state

-- name: loose_batches
SELECT batch, keys FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state IN ('running', 'lost') AND loose = 1

-- name: tighten_batches
UPDATE thresher_batches SET loose = 0
WHERE queue = :queue AND scope = :scope AND state IN ('running', 'lost') AND loose = 1
RETURNING batch

-- name: wake_rows
UPDATE thresher_messages SET state = 'ready', wake_at = NULL
WHERE seq IN SELECTED(
    SELECT seq FROM thresher_messages
    WHERE queue = :queue AND wake_at <= NOW() ORDER BY wake_at LIMIT :limit
)
RETURNING scope, key

-- name: next_batch
SELECT id, batch, fate FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state = :state ORDER BY due_at LIMIT 1

-- name: oldest_suspect
SELECT id, batch, fate FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state = 'suspect' ORDER BY failing_since LIMIT 1

-- name: due_suspects
SELECT id, batch, awaits IS NULL FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state = 'suspect' AND due_at <= NOW()
ORDER BY due_at LIMIT :limit

-- name: count_suspects
-- Those with this error, and those that have been woken.
SELECT count(*) FROM (
    SELECT 1 FROM thresher_batches
    WHERE queue = :queue AND awaits = :error AND scope = :scope AND state = 'suspect'
    UNION ALL
    SELECT 1 FROM thresher_batches
    WHERE queue = :queue AND awaits IS NULL AND scope = :scope AND state = 'suspect'
    LIMIT :limit
) AS suspects

-- name: expired_rows
SELECT seq, key, token FROM thresher_messages WHERE seq IN INTS(:seqs) AND expires_at <= NOW()

-- name: due_batches
SELECT id, members FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state = 'waiting' AND due_at <= NOW()
ORDER BY last_seq DESC LIMIT :limit

-- name: batch
SELECT id, batch, fate FROM thresher_batches WHERE id = :id

-- name: drop_batch
DELETE FROM thresher_batches WHERE id = :id RETURNING loose

-- name: drop_batches
DELETE FROM thresher_batches WHERE id IN TEXTS(:ids)

-- name: drop_suspects
DELETE FROM thresher_batches
WHERE queue = :queue AND scope = :scope AND state = 'suspect' AND key IN TEXTS(:keys)
RETURNING key, batch

-- name: add_batch
INSERT INTO thresher_batches (id, queue, scope, state, owner, loose, due_at, failure_seq, key,
    members, calling, last_seq, suspects, failing_since, awaits, soon_at, dead_at, batch, keys)
VALUES (:id, :queue, :scope, :state, :owner, :loose, :due_at, :failure_seq, :key,
    :members, :calling, :last_seq, :suspects, :failing_since, :awaits, :soon_at, :dead_at, :batch,
    :keys)
