-- name: healths
SELECT (SELECT health FROM thresher_scopes WHERE queue = :queue AND scope = :scope),
    (SELECT health FROM thresher_queues WHERE queue = :queue)

-- name: save_scope
INSERT INTO thresher_scopes (queue, scope, health, keep_until)
VALUES (:queue, :scope, :health, :keep_until)
ON CONFLICT (queue, scope) DO UPDATE SET health = excluded.health, keep_until = excluded.keep_until

-- name: save_queue
INSERT INTO thresher_queues (queue, health) VALUES (:queue, :health)
ON CONFLICT (queue) DO UPDATE SET health = excluded.health

-- name: purge_scopes
DELETE FROM thresher_scopes AS s
WHERE queue = :queue AND keep_until <= NOW()
    AND NOT EXISTS (SELECT 1 FROM thresher_batches WHERE queue = s.queue AND scope = s.scope)

-- name: delete_rows
DELETE FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: count_call
UPDATE thresher_messages SET state = 'held', attempts = attempts + 1 WHERE seq IN INTS(:seqs)

-- name: retry_rows
UPDATE thresher_messages
SET state = 'held', wake_at = :wake_at, failing_since = coalesce(failing_since, NOW())
WHERE seq IN INTS(:seqs)

-- name: wake_suspects
-- A woken suspect awaits nothing, and may share a call with others. A drain runs those due at 0.
UPDATE thresher_batches
SET awaits = NULL, due_at = CASE WHEN soon_at <= NOW() THEN 0 WHEN soon_at < due_at THEN soon_at
    ELSE due_at END
WHERE state = 'suspect' AND queue = :queue

-- name: wake_after_pass
{wake_suspects} AND awaits = '' AND scope = :scope AND failure_seq <= :failure_seq

-- name: wake_after_recovery
{wake_suspects} AND awaits = :error

-- name: has_blocked
SELECT 1 FROM thresher_messages WHERE queue = :queue AND scope = :scope AND state = 'blocked'
ORDER BY key LIMIT 1

-- name: blocked_keys
SELECT keys.value FROM EACH(:keys) AS keys WHERE (
    SELECT seq FROM thresher_messages
    WHERE queue = :queue AND scope = :scope AND state = 'blocked' AND key = keys.value
    ORDER BY place, seq LIMIT 1
) IS NOT NULL

-- name: has_dead_keys
SELECT 1 FROM thresher_dead
WHERE queue = :queue AND scope = :scope AND key IS NOT NULL AND superseded = 0
ORDER BY key LIMIT 1

-- name: supersede
UPDATE thresher_dead SET superseded = 1
WHERE queue = :queue AND scope = :scope AND key IN TEXTS(:keys) AND key IS NOT NULL
    AND superseded = 0
