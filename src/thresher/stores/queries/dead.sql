-- name: dead_columns
-- The fields of `DeadRow`.
queue, scope, tenant, id, kind, key, headers, error_type, error, traceback, reason, attempts,
sent_at, failed_at, redacted, body

-- name: add_dead
INSERT INTO thresher_dead ({dead_columns})
VALUES (:queue, :scope, :tenant, :id, :kind, :key, :headers, :error_type, :error, :traceback,
    :reason, :attempts, :sent_at, :failed_at, :redacted, :body)

-- MATCHES stands for those of the dead_if_ statements whose filter was given. A statement that
-- tested every filter for NULL could use no index.

-- name: dead_if_handler
queue = :handler

-- name: dead_if_tenant
tenant = :tenant

-- name: dead_if_error_type
error_type = :error_type

-- name: dead_if_ids
-- As a subquery, or SQLite would rather walk a handler's index than look the ids up.
number IN (SELECT number FROM thresher_dead WHERE id IN TEXTS(:ids))

-- name: dead_if_since
failed_at >= :since

-- name: dead_if_until
failed_at < :until

-- name: count_dead
SELECT count(*) FROM thresher_dead WHERE MATCHES

-- name: last_dead
SELECT coalesce(max(number), 0) FROM thresher_dead

-- name: dead_page
SELECT number, length(body) + length(traceback), queue, scope, key FROM thresher_dead
WHERE number > :after AND number <= :last AND MATCHES
ORDER BY number LIMIT :limit

-- name: dead_rows
SELECT number, superseded, {dead_columns} FROM thresher_dead
WHERE number IN INTS(:numbers) ORDER BY number

-- name: dead_of_keys
SELECT number, length(body) + length(traceback), key, number <= :last AND MATCHES, redacted
FROM thresher_dead
WHERE queue = :queue AND scope = :scope AND key IN TEXTS(:keys) AND key IS NOT NULL
    AND superseded = 0
ORDER BY number

-- name: pending_keys
SELECT key FROM thresher_messages
WHERE queue = :queue AND scope = :scope AND state = 'ready' AND key IN TEXTS(:keys)
UNION
SELECT key FROM thresher_messages
WHERE queue = :queue AND scope = :scope AND state = 'held' AND key IN TEXTS(:keys)
    AND key IS NOT NULL

-- name: delete_dead
DELETE FROM thresher_dead WHERE number IN INTS(:numbers) RETURNING 1
