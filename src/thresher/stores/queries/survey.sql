-- name: queue_states
-- For each queue: its health, whether it has rows or batches to look at, and its next timer.
SELECT q.value, NOW(),
    (SELECT health FROM thresher_queues WHERE queue = q.value),
    (SELECT min(scope) FROM thresher_messages WHERE queue = q.value AND state = 'ready') IS NOT NULL
        OR (SELECT min(scope) FROM thresher_batches WHERE queue = q.value) IS NOT NULL,
    (SELECT min(wake_at) FROM thresher_messages WHERE queue = q.value AND wake_at IS NOT NULL)
FROM EACH(:queues) AS q

-- name: scope_columns
-- The fields of `pacing.Scope`, for the scope `s.scope`.
s.scope,
(SELECT health FROM thresher_scopes WHERE queue = :queue AND scope = s.scope),
(SELECT min(place) FROM thresher_messages
    WHERE queue = :queue AND scope = s.scope AND state = 'ready'),
CASE WHEN EXISTS (SELECT 1 FROM thresher_scopes WHERE queue = :queue AND scope = s.scope) THEN
    (SELECT max(place) FROM thresher_messages
        WHERE queue = :queue AND scope = s.scope AND state = 'ready')
END,
-- Counting is the costly part, and rows that have waited long enough need no count.
CASE
    WHEN (SELECT min(place) FROM thresher_messages
        WHERE queue = :queue AND scope = s.scope AND state = 'ready') <= :ripe_before THEN false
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
(SELECT min(due_at) FROM thresher_batches
    WHERE queue = :queue AND scope = s.scope AND state = 'waiting'),
(SELECT min(tick) FROM thresher_batches
    WHERE queue = :queue AND scope = s.scope AND state = 'suspect'),
(SELECT min(due_at) FROM thresher_batches
    WHERE queue = :queue AND scope = s.scope AND state = 'suspect')

-- name: scopes
-- Hops through the indexes from one scope to the next, so its cost does not depend on the backlog.
-- Publishers keep no list of scopes: it would be a row that their transactions all wait on.
WITH RECURSIVE with_rows (scope) AS (
    SELECT min(scope) FROM thresher_messages
    WHERE queue = :queue AND state = 'ready' AND scope >= :first
    UNION ALL
    SELECT (SELECT min(scope) FROM thresher_messages
        WHERE queue = :queue AND state = 'ready' AND scope > with_rows.scope)
    FROM with_rows WHERE scope IS NOT NULL
), with_batches (scope) AS (
    SELECT min(scope) FROM thresher_batches WHERE queue = :queue AND scope >= :first
    UNION ALL
    SELECT (SELECT min(scope) FROM thresher_batches
        WHERE queue = :queue AND scope > with_batches.scope)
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

-- name: scope
SELECT
    (SELECT health FROM thresher_queues WHERE queue = :queue),
    (SELECT min(wake_at) FROM thresher_messages WHERE queue = :queue AND wake_at IS NOT NULL),
    EXISTS (SELECT 1 FROM thresher_batches WHERE queue = :queue AND scope = s.scope
        AND state IN ('running', 'lost') AND loose = 1),
    {scope_columns}
FROM (SELECT CAST(:scope AS text) AS scope) AS s
