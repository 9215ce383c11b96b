-- name: deferred_rows
SELECT CAST(member.value AS bigint) FROM thresher_batches AS b, EACH(b.deferred) AS member
WHERE b.deferred IS NOT NULL

-- name: is_deferred
m.state = 'held' AND m.seq IN SET_OF(
    {deferred_rows} AND b.due_at > NOW()
)

-- name: was_deferred
-- And so, unless it still is, only waits for a worker.
m.state = 'held' AND m.seq IN SET_OF(
    {deferred_rows}
)

-- name: counts
-- One statement, so that the counts come from one snapshot. Beside the states, `calling` are the
-- rows in running calls, and `in_batches` all that leases, stored batches and retries hold.
-- A delayed row that is due counts as ready, though only a worker makes it so.
SELECT queue,
    CASE
        WHEN {is_deferred} THEN 'deferred'
        WHEN state = 'scheduled' AND wake_at <= NOW() OR {was_deferred} THEN 'ready'
        ELSE state
    END,
    count(*), min(CASE WHEN place > NOW() THEN NOW() ELSE place END)
FROM thresher_messages AS m GROUP BY 1, 2
UNION ALL
SELECT queue, 'calling', sum(calling), NULL FROM thresher_leases WHERE fate IS NULL GROUP BY queue
UNION ALL
SELECT queue, 'in_batches', sum(members), NULL FROM (
    SELECT queue, members FROM thresher_leases
    UNION ALL
    SELECT queue, members FROM thresher_batches WHERE deferred IS NULL
    UNION ALL
    SELECT queue, 1 FROM thresher_messages WHERE wake_at IS NOT NULL AND state = 'held'
) AS held GROUP BY queue
UNION ALL
SELECT queue, 'dead', count(*), NULL FROM thresher_dead GROUP BY queue

-- name: failed_batches
-- For each scope that has any: its suspects, since when they fail, and the next try and death.
-- What `Outcome.retry` keeps back is no suspect, but counts for the first two of those times.
SELECT queue, scope, sum(suspects), min(CASE WHEN dead_at > 0 THEN failing_since END), min(due_at),
    min(CASE WHEN suspects > 0 THEN dead_at END)
FROM (
    SELECT queue, scope, suspects, failing_since, due_at, dead_at FROM thresher_batches
    WHERE deferred IS NULL
    UNION ALL
    SELECT queue, scope, suspects, failing_since, NULL, dead_at FROM thresher_leases WHERE retry = 1
) AS failed GROUP BY queue, scope

-- name: deferrals
SELECT queue, min(deferred_since), min(due_at) FROM thresher_batches
WHERE deferred IS NOT NULL AND due_at > NOW() GROUP BY queue

-- name: deferred_batches
SELECT scope, members, deferred_since, due_at FROM thresher_batches
WHERE queue = :queue AND deferred IS NOT NULL AND due_at > NOW() ORDER BY due_at LIMIT :limit

-- name: running
SELECT queue, began_at, members, call_count, {is_alive} FROM thresher_leases

-- name: old_leases
SELECT calls FROM thresher_leases WHERE began_at <= NOW() - :age AND {is_alive}

-- name: next_retries
SELECT queue, min(due_at) FROM (
    SELECT queue, due_at FROM thresher_batches WHERE deferred IS NULL
    UNION ALL
    SELECT queue, wake_at FROM thresher_messages WHERE wake_at IS NOT NULL AND state = 'held'
) AS put_off GROUP BY queue

-- name: count_behind_held
-- By queue, the waiting rows of the keys in `held`. The rows of long calls, `:seqs`, do not wait.
SELECT held.queue, sum((
    SELECT count(*) FROM thresher_messages AS m
    WHERE m.queue = held.queue AND m.scope = held.scope AND HAS_KEY(m.key) AND m.key = held.key
        AND m.state || '' IN ('ready', 'blocked') AND m.seq NOT IN SET_OF(
            SELECT CAST(value AS bigint) FROM EACH(:seqs)
)
)) FROM held GROUP BY held.queue

-- name: keys_of_rows
SELECT DISTINCT queue, scope, key FROM thresher_messages AS m WHERE key IS NOT NULL

-- name: behind_calls
WITH held AS ({keys_of_rows} AND seq IN INTS(:seqs)) {count_behind_held}

-- name: behind_retries
WITH held AS (SELECT * FROM ({keys_of_rows} AND state = 'held') AS k
    WHERE EXISTS (SELECT 1 FROM thresher_batches WHERE queue = k.queue)
        OR EXISTS (SELECT 1 FROM thresher_messages
            WHERE queue = k.queue AND wake_at IS NOT NULL AND state = 'held')
) {count_behind_held}

-- name: due_scopes
SELECT DISTINCT queue, scope FROM thresher_messages AS m
WHERE queue IN TEXTS(:queues) AND (state <> 'scheduled' OR wake_at <= NOW()) AND NOT ({is_deferred})

-- name: workers
SELECT id, host, pid, queues, started_at, seen_at, phase FROM thresher_workers
WHERE expires_at >= NOW() ORDER BY started_at

-- name: all_healths
SELECT queue, NULL, health FROM thresher_queues
UNION ALL
SELECT queue, scope, health FROM thresher_scopes

-- name: count_pending
SELECT count(*) FROM (
    SELECT 1 FROM thresher_messages WHERE queue IN TEXTS(:queues) LIMIT :limit
) AS pending

-- name: queue_names
-- From the indexes alone, so that a worker starts as quickly on a large backlog.
WITH RECURSIVE ready (queue) AS (
    SELECT (SELECT queue FROM thresher_messages WHERE state = 'ready'
        ORDER BY queue LIMIT 1)
    UNION ALL
    SELECT (SELECT queue FROM thresher_messages WHERE state = 'ready' AND queue > ready.queue
        ORDER BY queue LIMIT 1)
    FROM ready WHERE queue IS NOT NULL
), timed (queue) AS (
    SELECT (SELECT queue FROM thresher_messages WHERE wake_at IS NOT NULL
        ORDER BY queue LIMIT 1)
    UNION ALL
    SELECT (SELECT queue FROM thresher_messages
        WHERE wake_at IS NOT NULL AND queue > timed.queue ORDER BY queue LIMIT 1)
    FROM timed WHERE queue IS NOT NULL
)
SELECT queue FROM ready WHERE queue IS NOT NULL
UNION SELECT queue FROM timed WHERE queue IS NOT NULL
UNION SELECT queue FROM thresher_batches
UNION SELECT queue FROM thresher_leases
