-- name: queue_health
SELECT health FROM thresher_queues WHERE queue = :queue

-- name: all_scope_healths
SELECT scope, health FROM thresher_scopes WHERE queue = :queue

-- name: scope_healths
SELECT s.value, (SELECT health FROM thresher_scopes WHERE queue = :queue AND scope = s.value)
FROM EACH(:scopes) AS s

-- name: save_queue
INSERT INTO thresher_queues (queue, health) VALUES (:queue, :health)
ON CONFLICT (queue) DO UPDATE SET health = excluded.health

-- name: save_scopes
INSERT INTO thresher_scopes (queue, scope, health, keep_until)
SELECT * FROM RECORDS(queue text, scope text, health text, keep_until double precision) AS r
WHERE true
ON CONFLICT (queue, scope) DO UPDATE SET health = excluded.health, keep_until = excluded.keep_until

-- name: purge_scopes
DELETE FROM thresher_scopes AS s
WHERE queue = :queue AND keep_until <= NOW()
    AND NOT EXISTS (SELECT 1 FROM thresher_batches WHERE queue = s.queue AND scope = s.scope)
    AND NOT EXISTS (SELECT 1 FROM thresher_leases WHERE queue = s.queue AND scope = s.scope)
