-- name: renew_worker
INSERT INTO thresher_workers (id, host, pid, queues, started_at, seen_at, expires_at)
VALUES (:id, :host, :pid, :queues, NOW(), NOW(), NOW() + :lease)
ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, expires_at = excluded.expires_at

-- name: drop_worker
DELETE FROM thresher_workers WHERE id = :id

-- name: drop_expired_workers
DELETE FROM thresher_workers WHERE expires_at < NOW()

-- name: lose_orphans
-- A running batch's due_at is its first lease. After that, its worker's heartbeat stands for it.
UPDATE thresher_batches SET state = 'lost'
WHERE state = 'running' AND owner IS NOT NULL AND due_at < NOW()
    AND owner NOT IN (SELECT id FROM thresher_workers)
RETURNING id

-- name: lose_batches
-- The calls in :named have :fate, and the rest have :others.
UPDATE thresher_batches
SET state = 'lost', fate = CASE WHEN id IN TEXTS(:named) THEN :fate ELSE :others END
WHERE state = 'running' AND owner = :owner AND NOT (id IN TEXTS(:keep))
RETURNING id

-- name: unconfirmed_leases
SELECT 1 FROM thresher_batches
WHERE state = 'running' AND owner <> :owner AND queue IN TEXTS(:queues)
    AND owner NOT IN (SELECT id FROM thresher_workers WHERE seen_at > :since)
LIMIT 1

-- name: workers
SELECT id, host, pid, queues, started_at, seen_at FROM thresher_workers
WHERE expires_at >= NOW() ORDER BY started_at
