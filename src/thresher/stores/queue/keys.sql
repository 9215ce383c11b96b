-- To find a key's rows in any state, a statement says HAS_KEY. The migration says why.

-- name: has_joined
-- A delayed row has its place in the queue once it is due, even if no worker has woken it yet.
(state <> 'scheduled' OR wake_at + 0 <= THIS_MOMENT())

-- name: has_key_k
queue = :queue AND scope = :scope AND HAS_KEY(m.key) AND m.key = k.value AND {has_joined}

-- name: reads_every_row
-- Whether a read of this line passes over none of its scope's waiting rows. It begins at the front,
-- and none is blocked, has another priority or has yet to be woken.
CAST(:place AS double precision) < 0
AND (SELECT key FROM thresher_messages
    WHERE queue = :queue AND scope = :scope AND state = 'blocked' ORDER BY key LIMIT 1) IS NULL
AND (SELECT priority FROM thresher_messages
    WHERE queue = :queue AND priority > :priority AND state = 'ready' ORDER BY priority LIMIT 1) IS NULL
AND (SELECT priority FROM thresher_messages
    WHERE queue = :queue AND priority < :priority AND state = 'ready'
    ORDER BY priority DESC LIMIT 1) IS NULL
AND coalesce((SELECT wake_at > THIS_MOMENT() FROM thresher_messages
    WHERE queue = :queue AND wake_at IS NOT NULL ORDER BY wake_at LIMIT 1), true)

-- name: hold_column
-- `Row.hold`, for the row `m`. The numbers are those of `Hold`. The first part says whether its key is
-- taken. A subquery that does not name `m` runs once, so that seldom costs a row a look-up. The second
-- part looks at the key's previous row, if the read may not have it, and so decides the order.
CASE
    WHEN key IS NULL THEN 0
    WHEN key IN SET_OF(
        SELECT (SELECT key FROM thresher_messages WHERE seq = CAST(member.value AS bigint))
        FROM thresher_leases AS l, EACH(l.unmarked) AS member
        WHERE l.queue = :queue AND l.scope = :scope
) THEN 1
    WHEN (SELECT key FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'held' AND key IS NOT NULL
        ORDER BY key LIMIT 1) IS NULL THEN 0
    WHEN (SELECT 1 FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'held' AND key = m.key
        LIMIT 1) IS NULL THEN 0
    WHEN (SELECT 1 FROM thresher_batches
        WHERE queue = :queue AND scope = :scope AND state = 'suspect' AND key = m.key
        LIMIT 1) IS NULL THEN 1
    ELSE 5
END + CASE WHEN {reads_every_row} THEN 0 ELSE coalesce((
    SELECT CASE WHEN state = 'blocked' THEN 2 ELSE 0 END + CASE
        WHEN priority < :priority AND state <> 'held' THEN 8
        WHEN state = 'ready' AND priority = :priority AND (place, seq) >= {start} THEN 0
        WHEN state <> 'blocked' THEN 16
        ELSE 0
    END
    FROM thresher_messages
    WHERE queue = :queue AND scope = :scope AND HAS_KEY(key) AND key = m.key
        AND (place, seq) < POSITION_OF(m) AND {has_joined}
    ORDER BY place DESC, seq DESC LIMIT 1
), 0) END

-- name: promote
UPDATE thresher_messages AS m SET priority = r.priority
FROM RECORDS(
    queue text, scope text, priority integer, key text, place double precision, seq bigint
) AS r
WHERE m.queue = r.queue AND m.scope = r.scope AND m.key = r.key AND HAS_KEY(m.key)
    AND (m.place, m.seq) < (r.place, r.seq) AND m.priority + 0 < r.priority

-- name: key_trouble
-- For each scope, whether it has blocked rows, and dead letters that a value may supersede.
SELECT s.value,
    (SELECT key FROM thresher_messages
        WHERE queue = :queue AND scope = s.value AND state = 'blocked'
        ORDER BY key LIMIT 1) IS NOT NULL,
    (SELECT key FROM thresher_dead
        WHERE queue = :queue AND scope = s.value AND key IS NOT NULL AND superseded = 0
        ORDER BY key LIMIT 1) IS NOT NULL
FROM EACH(:scopes) AS s
