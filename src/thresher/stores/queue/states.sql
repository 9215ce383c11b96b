-- name: hold
UPDATE thresher_messages SET state = 'held' WHERE seq IN INTS(:seqs) AND state <> 'held'

-- name: count_attempt
UPDATE thresher_messages SET state = 'held', attempts = attempts + 1 WHERE seq IN INTS(:seqs)

-- name: retry_later
UPDATE thresher_messages AS m
SET state = 'held', wake_at = r.wake_at, failing_since = coalesce(failing_since, r.now)
FROM RECORDS(seq bigint, wake_at double precision, now double precision) AS r WHERE m.seq = r.seq

-- name: note_call
UPDATE thresher_messages SET last_call = :last_call WHERE seq IN INTS(:seqs)

-- name: requeue
UPDATE thresher_messages SET state = 'ready', wake_at = NULL, failure_id = NULL, first_failed_at = NULL
WHERE seq IN INTS(:seqs) AND state <> 'ready'

-- name: wake
UPDATE thresher_messages SET state = 'ready', wake_at = NULL
WHERE seq IN SELECTED(
    SELECT seq FROM thresher_messages
    WHERE queue = :queue AND wake_at <= NOW() ORDER BY wake_at, seq LIMIT :limit
)
RETURNING scope, key

-- name: block
UPDATE thresher_messages SET state = 'blocked' WHERE seq IN INTS(:seqs)

-- name: blocked_keys
-- Each database's `unblock` starts from these.
SELECT keys.value AS key FROM EACH(:keys) AS keys WHERE (
    SELECT seq FROM thresher_messages
    WHERE queue = :queue AND scope = :scope AND state = 'blocked' AND key = keys.value
    ORDER BY place, seq LIMIT 1
) IS NOT NULL

-- name: all_blocked_keys
SELECT key FROM thresher_messages WHERE queue = :queue AND scope = :scope AND state = 'blocked'
GROUP BY key

-- name: remove
DELETE FROM thresher_messages WHERE seq IN INTS(:seqs)
