-- name: forget_scopes
DELETE FROM thresher_scopes WHERE queue = :queue

-- name: kinds_of_queue
SELECT kind FROM thresher_messages WHERE queue = :queue GROUP BY kind
UNION
SELECT kind FROM thresher_dead WHERE queue = :queue GROUP BY kind

-- name: has_held_keys
SELECT 1 FROM thresher_messages WHERE queue = :queue AND state = 'held' AND key IS NOT NULL LIMIT 1

-- name: overtaking_keys
-- The keys of which this queue holds a row that is no older than one in the other queue.
SELECT scope, key FROM thresher_messages
WHERE queue IN (:queue, :other) AND key IS NOT NULL
GROUP BY scope, key
HAVING max(CASE WHEN queue = :queue AND state = 'held' THEN place END)
    >= min(CASE WHEN queue = :other THEN place END)

-- name: release_keys
UPDATE thresher_messages SET state = 'ready', wake_at = NULL
WHERE queue = :queue AND scope = :scope AND state = 'held' AND key IN TEXTS(:keys)

-- name: count_queue
SELECT (SELECT count(*) FROM thresher_messages WHERE queue = :queue),
    (SELECT count(*) FROM thresher_dead WHERE queue = :queue)

-- name: move_messages
UPDATE thresher_messages SET queue = :new WHERE queue = :old

-- name: move_failures
UPDATE thresher_failures SET queue = :new WHERE queue = :old

-- name: move_dead
UPDATE thresher_dead SET queue = :new WHERE queue = :old
