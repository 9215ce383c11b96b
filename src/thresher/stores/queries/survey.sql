-- ORDER BY ... LIMIT 1 stands where min() would: with no statistics, PostgreSQL scans for a min().

-- name: queue_states
-- For each queue: its health, whether it has rows or batches to look at, and its next timer.
SELECT q.value, NOW(),
    (SELECT health FROM thresher_queues WHERE queue = q.value),
    (SELECT scope FROM thresher_messages WHERE queue = q.value AND state = 'ready'
        ORDER BY scope LIMIT 1) IS NOT NULL
        OR (SELECT scope FROM thresher_batches WHERE queue = q.value
            ORDER BY scope LIMIT 1) IS NOT NULL,
    (SELECT wake_at FROM thresher_messages WHERE queue = q.value AND wake_at IS NOT NULL
        ORDER BY wake_at LIMIT 1)
FROM EACH(:queues) AS q

-- name: scope_columns
-- The fields of `pacing.Scope`, for the scope `s.scope`.
s.scope,
(SELECT health FROM thresher_scopes WHERE queue = :queue AND scope = s.scope),
(SELECT place FROM thresher_messages
    WHERE queue = :queue AND scope = s.scope AND state = 'ready' ORDER BY place LIMIT 1),
CASE WHEN :troubled OR EXISTS (SELECT 1 FROM thresher_scopes WHERE queue = :queue AND scope = s.scope)
THEN
    (SELECT place FROM thresher_messages
        WHERE queue = :queue AND scope = s.scope AND state = 'ready'
        ORDER BY place DESC LIMIT 1)
END,
-- Counting is the costly part, and rows that have waited long enough need no count.
CASE
    WHEN (SELECT place FROM thresher_messages
        WHERE queue = :queue AND scope = s.scope AND state = 'ready'
        ORDER BY place LIMIT 1) <= :ripe_before THEN false
    WHEN CAST(:max_weight AS double precision) IS NULL THEN
        (SELECT place FROM thresher_messages
            WHERE queue = :queue AND scope = s.scope AND state = 'ready'
            ORDER BY place LIMIT 1 OFFSET :size - 1) IS NOT NULL
    ELSE (SELECT count(*) >= :size OR coalesce(sum(weight), 0) >= :max_weight FROM (
        SELECT weight FROM thresher_messages
        WHERE queue = :queue AND scope = s.scope AND state = 'ready'
        ORDER BY place, seq LIMIT :size
    ) AS head)
END,
EXISTS (SELECT 1 FROM thresher_batches WHERE queue = :queue AND scope = s.scope AND state = 'lost'),
(SELECT due_at FROM thresher_batches
    WHERE queue = :queue AND scope = s.scope AND state = 'waiting' ORDER BY due_at LIMIT 1),
(SELECT due_at FROM thresher_batches
    WHERE queue = :queue AND scope = s.scope AND state = 'suspect' ORDER BY due_at LIMIT 1),
(SELECT failing_since FROM thresher_batches
    WHERE queue = :queue AND scope = s.scope AND state = 'suspect' ORDER BY failing_since LIMIT 1)

-- name: with_rows
-- Hops through the index from one scope to the next, so its cost does not depend on the backlog.
-- Publishers keep no list of scopes: it would be a row that their transactions all wait on.
with_rows (scope) AS (
    SELECT (SELECT scope FROM thresher_messages
        WHERE queue = :queue AND state = 'ready' AND scope >= :first
        ORDER BY scope LIMIT 1)
    UNION ALL
    SELECT (SELECT scope FROM thresher_messages
        WHERE queue = :queue AND state = 'ready' AND scope > with_rows.scope
        ORDER BY scope LIMIT 1)
    FROM with_rows WHERE scope IS NOT NULL
)

-- name: newest_scopes
WITH RECURSIVE {with_rows}
SELECT scope FROM with_rows WHERE scope IS NOT NULL
    AND (SELECT 1 FROM thresher_scopes WHERE queue = :queue AND scope = with_rows.scope) IS NULL
ORDER BY (SELECT place FROM thresher_messages
    WHERE queue = :queue AND scope = with_rows.scope AND state = 'ready'
    ORDER BY place DESC LIMIT 1) DESC, scope DESC
LIMIT :limit

-- name: scopes
WITH RECURSIVE {with_rows}, with_batches (scope) AS (
    SELECT (SELECT scope FROM thresher_batches WHERE queue = :queue AND scope >= :first
        ORDER BY scope LIMIT 1)
    UNION ALL
    SELECT (SELECT scope FROM thresher_batches
        WHERE queue = :queue AND scope > with_batches.scope ORDER BY scope LIMIT 1)
    FROM with_batches WHERE scope IS NOT NULL
)
SELECT {scope_columns}
FROM (
    SELECT scope FROM (SELECT scope FROM with_rows WHERE scope IS NOT NULL LIMIT :limit) AS a
    UNION
    SELECT scope FROM (SELECT scope FROM with_batches WHERE scope IS NOT NULL LIMIT :limit) AS b
    ORDER BY scope LIMIT :limit
) AS s
ORDER BY s.scope

-- name: named_scopes
SELECT {scope_columns} FROM (SELECT value AS scope FROM EACH(:scopes)) AS s

-- name: scope
SELECT
    (SELECT health FROM thresher_queues WHERE queue = :queue),
    (SELECT wake_at FROM thresher_messages WHERE queue = :queue AND wake_at IS NOT NULL
        ORDER BY wake_at LIMIT 1),
    EXISTS (SELECT 1 FROM thresher_batches WHERE queue = :queue AND scope = s.scope
        AND state IN ('running', 'lost') AND loose = 1),
    {scope_columns}
FROM (SELECT CAST(:scope AS text) AS scope) AS s
