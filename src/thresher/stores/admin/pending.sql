-- PENDING_MATCHES stands for those of the pending_if_ statements whose filter was given.
-- SET_OF has PostgreSQL hash a list, and not walk it for each of a million rows.

-- name: pending_if_handler
m.queue = :handler

-- name: pending_if_tenant
substr(m.scope, 1, length(CAST(:tenant AS text))) = :tenant

-- name: pending_if_scope
m.scope = :scope

-- name: pending_if_state
{pending_state} = :state

-- name: pending_if_error_type
m.failure_id IS NOT NULL
AND m.failure_id IN (SELECT id FROM thresher_failures WHERE error_type = :error_type)

-- name: pending_if_ids
m.id IN SET_OF(
    SELECT value FROM EACH(:ids)
)

-- name: pending_if_suspects
m.seq IN SET_OF(
    SELECT CAST(value AS bigint) FROM EACH(:suspects)
)

-- name: pending_if_key
m.key IN TEXTS(:key)

-- name: pending_if_bundle
POSITION_IN(m.bundles, :bundle) > 0

-- name: pending_if_since
m.sent_at >= :since

-- name: pending_if_until
m.sent_at < :until

-- name: pending_if_through
-- What was sent in the future dates from before the clock went back.
(m.sent_at <= :through OR m.sent_at > NOW() + 1)

-- name: pending_if_ref_seq
m.seq = :ref_seq AND m.sent_at = :ref_sent_at

-- name: pending_if_after_seq
(m.sent_at, m.seq) > (:after_sent_at, :after_seq)

-- name: pending_state
-- As `counts` has them. The rows of a new lease are still 'ready', so they are given as lists.
CASE
    WHEN m.seq IN SET_OF(
        SELECT CAST(value AS bigint) FROM EACH(:running)
) THEN 'running'
    WHEN {is_deferred} THEN 'deferred'
    WHEN {was_deferred} THEN 'waiting'
    WHEN m.state = 'held' OR m.seq IN SET_OF(
        SELECT CAST(value AS bigint) FROM EACH(:leased)
) THEN 'retrying'
    WHEN m.state = 'scheduled' AND m.wake_at > NOW() THEN 'scheduled'
    ELSE 'waiting'
END

-- name: count_matching
SELECT count(*) FROM thresher_messages AS m WHERE PENDING_MATCHES

-- name: pending_groups
SELECT g.queue, g.state, f.error_type, sum(g.messages) FROM (
    SELECT m.queue, {pending_state} AS state, m.failure_id, count(*) AS messages
    FROM thresher_messages AS m WHERE PENDING_MATCHES GROUP BY 1, 2, 3
) AS g LEFT JOIN thresher_failures AS f ON f.id = g.failure_id
GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2, 3

-- name: pending_shown
SELECT m.seq, m.sent_at, m.scope, m.queue, {pending_state},
    (SELECT error_type FROM thresher_failures WHERE id = m.failure_id)
FROM thresher_messages AS m WHERE PENDING_MATCHES ORDER BY m.sent_at, m.seq LIMIT :limit

-- name: oldest_pending
SELECT m.seq, length(m.body), m.sent_at FROM thresher_messages AS m WHERE PENDING_MATCHES
ORDER BY m.sent_at, m.seq LIMIT :limit

-- name: pending_page
SELECT m.seq, length(m.body), m.queue FROM thresher_messages AS m
WHERE m.seq > :after AND PENDING_MATCHES ORDER BY m.seq LIMIT :limit

-- name: pending_rows
-- Whether it still matches, and then the fields of `Pending`. As a column, the filters cannot
-- tempt the planner away from the primary key.
SELECT PENDING_MATCHES, {stub_columns}, m.queue, m.scope, {pending_state}, m.state = 'held', m.wake_at
FROM thresher_messages AS m WHERE m.seq IN INTS(:seqs) ORDER BY m.place, m.seq

-- name: pending_contents
-- After `seq`, the fields of `Contents`.
SELECT m.seq, m.kind, m.headers, m.body, m.first_failed_at, f.error_type, f.error,
    f.traceback, m.priority, m.version, m.place
FROM thresher_messages AS m LEFT JOIN thresher_failures AS f ON f.id = m.failure_id
WHERE m.seq IN INTS(:seqs)

-- name: line_of_key
FROM thresher_messages AS m
WHERE m.queue = :queue AND m.scope = :scope AND HAS_KEY(m.key) AND m.key = :line

-- name: first_of_key
SELECT m.seq {line_of_key} AND m.state || '' <> 'scheduled' ORDER BY m.place, m.seq LIMIT 1

-- name: count_of_key
SELECT count(*) {line_of_key} AND PENDING_MATCHES

-- name: lease_began_at
SELECT began_at FROM thresher_leases WHERE id = :id AND began_at > 0

-- name: is_alive
-- A lease that has run out is as good as lost, though no worker may be left to say so.
(fate IS NULL AND ({in_first_term}
    OR owner IN (SELECT id FROM thresher_workers WHERE expires_at >= NOW())))

-- name: lease_lives
SELECT id, {is_alive} FROM thresher_leases

-- name: suspect_batches
SELECT batch FROM thresher_batches WHERE state = 'suspect' AND suspects > 0

-- name: batches_that_may_hold
-- A batch of one member is known by that member, so that thousands of suspects need no decoding.
SELECT id, scope, key, due_at, batch FROM thresher_batches
WHERE queue = :queue AND scope IN TEXTS(:scopes) AND (members > 1 OR last_seq IN SET_OF(
    SELECT CAST(value AS bigint) FROM EACH(:seqs)
))
