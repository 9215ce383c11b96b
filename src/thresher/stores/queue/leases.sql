-- name: unmarked_rows
SELECT CAST(member.value AS bigint) FROM thresher_leases AS l, EACH(l.unmarked) AS member
WHERE l.queue = :queue

-- name: count_unmarked
SELECT coalesce(sum(members), 0) FROM thresher_leases WHERE queue = :queue AND unmarked IS NOT NULL

-- name: add_leases
INSERT INTO thresher_leases (id, queue, scope, owner, began_at, expires_at, ahead, retry, suspects,
    failing_since, dead_at, accounts, members, calling, call_count, unmarked, calls)
SELECT * FROM RECORDS(
    id text, queue text, scope text, owner text, began_at double precision,
    expires_at double precision, ahead integer, retry integer, suspects integer, failing_since double precision, dead_at double precision,
    accounts text, members integer, calling integer, call_count integer, unmarked text, calls text
) AS r

-- name: stored_leases
SELECT id, scope, fate, unmarked IS NOT NULL, calls FROM thresher_leases

-- name: leases
{stored_leases} WHERE id IN TEXTS(:ids)

-- name: lock_leases
UPDATE thresher_leases SET fate = fate WHERE id IN TEXTS(:ids)

-- name: first_lost_lease
{stored_leases} WHERE queue = :queue AND scope = :scope AND fate IS NOT NULL LIMIT 1

-- name: leases_of_queue
{stored_leases} WHERE queue = :queue

-- name: shrink_leases
UPDATE thresher_leases AS l
SET members = r.members, calling = r.calling, call_count = r.call_count, unmarked = r.unmarked,
    calls = r.calls
FROM RECORDS(
    id text, members integer, calling integer, call_count integer, unmarked text, calls text
) AS r
WHERE l.id = r.id

-- name: shrink_lease
UPDATE thresher_leases
SET members = :members, calling = :calling, calls = :calls,
    unmarked = CASE WHEN unmarked IS NOT NULL THEN :unmarked END
WHERE id = :id AND fate IS NULL
RETURNING 1

-- name: drop_leases
DELETE FROM thresher_leases WHERE id IN TEXTS(:ids)

-- name: unmarked_lists
SELECT unmarked FROM thresher_leases WHERE queue = :queue AND unmarked IS NOT NULL

-- name: mark_leases
UPDATE thresher_leases SET unmarked = NULL WHERE queue = :queue AND unmarked IS NOT NULL

-- name: leases_ahead
SELECT 1 FROM thresher_leases WHERE queue = :queue AND ahead = 1 AND fate IS NULL LIMIT 1

-- name: renew_worker
INSERT INTO thresher_workers (id, host, pid, queues, phase, started_at, seen_at, expires_at)
VALUES (:id, :host, :pid, :queues, :phase, NOW(), NOW(), NOW() + :lease)
ON CONFLICT (id) DO UPDATE
SET phase = excluded.phase, seen_at = excluded.seen_at, expires_at = excluded.expires_at

-- name: from_the_future
SELECT w.id, q.value FROM thresher_workers AS w, EACH(w.queues) AS q WHERE w.seen_at > NOW() + :margin
UNION ALL
SELECT id, queue FROM thresher_leases WHERE began_at > NOW() + :margin

-- name: mark_worker_gone
UPDATE thresher_workers SET phase = 'gone' WHERE id = :id AND phase = 'replaced'

-- name: drop_worker
DELETE FROM thresher_workers WHERE id = :id AND phase <> 'gone'

-- name: drop_expired_workers
-- A heartbeat from the future was written before the clock went back.
DELETE FROM thresher_workers WHERE expires_at < NOW() OR seen_at - NOW() > expires_at - seen_at
RETURNING id, phase

-- name: in_first_term
(NOW() BETWEEN began_at - (expires_at - began_at) AND expires_at)

-- name: is_orphan
-- A lease's own expires_at is its first term. After that, its worker's heartbeat stands for it.
fate IS NULL AND NOT {in_first_term} AND owner NOT IN (SELECT id FROM thresher_workers)

-- name: lose_orphans
UPDATE thresher_leases SET fate = :fate WHERE {is_orphan} RETURNING id

-- name: owned_leases
SELECT id FROM thresher_leases WHERE fate IS NULL AND owner = :owner

-- name: lose_leases
UPDATE thresher_leases SET fate = :fate WHERE fate IS NULL AND id IN TEXTS(:ids)

-- name: unconfirmed_leases
SELECT 1 FROM thresher_leases
WHERE fate IS NULL AND owner <> :owner AND queue IN TEXTS(:queues)
    AND owner NOT IN (SELECT id FROM thresher_workers WHERE seen_at > :since)
LIMIT 1
