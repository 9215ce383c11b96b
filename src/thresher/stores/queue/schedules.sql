-- name: next_ticks
SELECT key, queue, due_at FROM thresher_schedules WHERE key IN TEXTS(:keys)

-- name: begin_schedule
-- Without a WHERE, SQLite would read the ON as part of a join.
INSERT INTO thresher_schedules (key, queue, due_at)
SELECT CAST(:key AS text), given.value, CAST(:due_at AS double precision)
FROM EACH(:queues) AS given WHERE true
ON CONFLICT DO NOTHING

-- name: take_tick
UPDATE thresher_schedules SET due_at = :following
WHERE key = :key AND queue IN TEXTS(:queues) AND due_at <= :tick
RETURNING queue

-- name: forget_handled_ticks
-- Under `skip_if_pending`, only a message that is still pending makes the next a repeat.
DELETE FROM thresher_ids WHERE token IN TEXTS(:dedupe_keys) AND expires_at IS NOT NULL

-- name: rewind_schedule
UPDATE thresher_schedules SET due_at = :due_at WHERE key = :key AND due_at = :seen

-- name: forget_schedules
DELETE FROM thresher_schedules WHERE due_at < :before AND NOT (key IN TEXTS(:keys))
