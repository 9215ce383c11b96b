-- DEAD_MATCHES stands for those of the dead_if_ statements whose filter was given. A statement
-- that tested every filter for NULL could use no index.

-- name: dead_if_handler
queue = :handler

-- name: dead_if_tenant
tenant = :tenant

-- name: dead_if_error_type
error_type = :error_type

-- name: dead_if_ids
-- As a subquery, or SQLite would rather walk a handler's index than look the ids up.
number IN (SELECT number FROM thresher_dead WHERE id IN TEXTS(:ids))

-- name: dead_if_key
key IN TEXTS(:key)

-- name: dead_if_bundle
POSITION_IN(bundles, :bundle) > 0

-- name: dead_if_since
failed_at >= :since

-- name: dead_if_until
failed_at < :until

-- name: count_dead
SELECT count(*) FROM thresher_dead WHERE DEAD_MATCHES

-- name: last_dead
SELECT coalesce(max(number), 0) FROM thresher_dead

-- name: dead_size
length(body) + length({traceback_text})

-- name: dead_page
SELECT number, {dead_size} FROM thresher_dead AS d
WHERE number > :after AND number <= :last AND DEAD_MATCHES
ORDER BY number LIMIT :limit

-- name: dead_rows
-- After the first two, the fields of `DeadRow`.
SELECT number, superseded, queue, scope, tenant, id, kind, key, headers, error_type, {error_text},
    {traceback_text}, reason, attempts, sent_at, failed_at, redacted, body, priority, version,
    place, seq, hidden, bundles
FROM thresher_dead AS d WHERE number IN INTS(:numbers) ORDER BY number
