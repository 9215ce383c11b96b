-- ORDER BY ... LIMIT 1 stands where min() would: with no statistics, PostgreSQL scans for a min().

-- name: above_all
-- A priority that no message can have.
2147483647

-- name: next_priority
-- Of the ready rows and stored batches of `q.queue`, the highest that is below `q.priority`.
SELECT max(priority) FROM (
    SELECT (SELECT priority FROM thresher_messages
        WHERE queue = q.queue AND state = 'ready' AND priority < q.priority
        ORDER BY priority DESC LIMIT 1) AS priority
    UNION ALL
    SELECT (SELECT priority FROM thresher_batches WHERE queue = q.queue AND priority < q.priority
        ORDER BY priority DESC LIMIT 1)
) AS found

-- name: first_timer
SELECT wake_at FROM thresher_messages WHERE queue = q.queue AND wake_at IS NOT NULL
ORDER BY wake_at LIMIT 1

-- name: queue_states
-- For each queue, a row for each priority that has work, and then one that has none. It hops as
-- `with_rows` does.
WITH RECURSIVE q (queue, priority) AS (
    SELECT CAST(value AS text), {above_all} FROM EACH(:queues)
    UNION ALL
    SELECT queue, ({next_priority}) FROM q WHERE priority IS NOT NULL
)
SELECT queue, priority, NOW(), (SELECT health FROM thresher_queues WHERE queue = q.queue),
    ({first_timer}),
    (SELECT scope FROM thresher_leases WHERE queue = q.queue AND fate IS NOT NULL
        ORDER BY scope LIMIT 1) IS NOT NULL
FROM q WHERE coalesce(priority, 0) < {above_all}

-- name: free_rows_of_s
FROM thresher_messages
WHERE {is_ready} AND scope = s.scope AND seq NOT IN SET_OF(
    {unmarked_rows}
)

-- name: is_ready
queue = :queue AND priority = :priority AND state = 'ready'

-- name: batches_of_s
FROM thresher_batches WHERE queue = :queue AND scope = s.scope AND {is_offered}
    AND (deferred IS NULL OR due_at <= :deferred_until)

-- name: any_batch
(SELECT scope FROM thresher_batches WHERE queue = :queue ORDER BY scope LIMIT 1) IS NOT NULL

-- name: lost_scopes
SELECT scope FROM thresher_leases WHERE queue = :queue AND fate IS NOT NULL

-- name: describe_scopes
-- The fields of `Scope`, for each scope in `names`. A subquery that does not name `s` runs once, and
-- spares every scope its look-ups in a queue that has no trouble.
SELECT s.scope, s.health, s.oldest,
    CASE WHEN :with_newest OR s.health IS NOT NULL THEN
        (SELECT {arrived_at} {free_rows_of_s} ORDER BY place DESC, seq DESC LIMIT 1)
    END,
    -- Counting is the costly part, and rows that have waited long enough need no count.
    CASE
        WHEN s.oldest IS NULL OR s.oldest <= :ripe_before THEN false
        WHEN CAST(:max_weight AS double precision) IS NULL THEN
            (SELECT place {free_rows_of_s} ORDER BY place LIMIT 1 OFFSET :size - 1) IS NOT NULL
        ELSE (SELECT count(*) >= :size OR coalesce(sum(weight), 0) >= :max_weight FROM (
            SELECT weight {free_rows_of_s} ORDER BY place, seq LIMIT :size
        ) AS head)
    END,
    s.scope IN SET_OF(
        {lost_scopes}
),
    CASE WHEN {any_batch} THEN (SELECT due_at {batches_of_s}
        AND state = 'waiting' ORDER BY due_at LIMIT 1) END,
    CASE WHEN {any_batch} THEN (SELECT due_at {batches_of_s}
        AND state = 'suspect' ORDER BY due_at LIMIT 1) END,
    CASE WHEN {any_batch} THEN (SELECT failing_since {batches_of_s}
        AND state = 'suspect'
        ORDER BY failing_since LIMIT 1) END
FROM (
    SELECT s.scope,
        (SELECT health FROM thresher_scopes WHERE queue = :queue AND scope = s.scope) AS health,
        CASE WHEN :with_rows THEN
            (SELECT {arrived_at} {free_rows_of_s} ORDER BY place LIMIT 1)
        END AS oldest
    FROM names AS s
    LIMIT 1000000 OFFSET 0  -- keeps the planner from running each subquery once per mention
) AS s

-- name: with_rows
-- Hops through the index from one scope to the next, so its cost does not depend on the backlog.
-- Publishers keep no list of scopes: it would be a row that their transactions all wait on.
with_rows (scope) AS (
    SELECT (SELECT scope FROM thresher_messages
        WHERE {is_ready} AND scope >= :first
        ORDER BY scope LIMIT 1)
    UNION ALL
    SELECT (SELECT scope FROM thresher_messages
        WHERE {is_ready} AND scope > with_rows.scope
        ORDER BY scope LIMIT 1)
    FROM with_rows WHERE scope IS NOT NULL
)

-- name: newest_scopes
WITH RECURSIVE {with_rows}
SELECT scope FROM with_rows WHERE scope IS NOT NULL
    AND ((SELECT 1 FROM thresher_scopes WHERE queue = :queue AND scope = with_rows.scope)
        IS NOT NULL) = :failed
ORDER BY (SELECT place FROM thresher_messages
    WHERE {is_ready} AND scope = with_rows.scope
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
), names AS (
    SELECT scope FROM (SELECT scope FROM with_rows WHERE scope IS NOT NULL LIMIT :limit) AS a
    UNION
    SELECT scope FROM (SELECT scope FROM with_batches WHERE scope IS NOT NULL LIMIT :limit) AS b
    UNION
    {lost_scopes} AND scope >= :first
    ORDER BY scope LIMIT :limit
)
{describe_scopes}
ORDER BY s.scope

-- name: named_scopes
WITH names AS (SELECT value AS scope FROM EACH(:scopes))
{describe_scopes}
