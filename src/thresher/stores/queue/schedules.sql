-- name: next_ticks
SELECT key, queue, due_at FROM thresher_schedules WHERE key IN TEXTS(:keys)

-- name: begin_schedule
-- Without a WHERE, SQLite would read the ON as part of a join.
INSERT INTO thresher_schedules (key, queue, due_at)
SELECT CAST(:key AS text), given.value, CAST(:due_at AS double precision)
FROM EACH(:queues) AS given WHERE true
ON CONFLICT DO NOTHING

-- name: take_tick
UPDATE thresher_schedules SET due_at = :following, error = NULL
WHERE key = :key AND queue IN TEXTS(:queues) AND due_at <= :tick
RETURNING queue

-- name: note_published
UPDATE thresher_schedules SET published_at = NOW() WHERE key = :key AND queue IN TEXTS(:queues)

-- name: note_tick_failure
UPDATE thresher_schedules SET error = :error WHERE key = :key AND due_at <= :tick

-- name: note_ticks_ended
INSERT INTO thresher_ticks AS t (key, queue, id, fate, sent_at, ended_at)
SELECT * FROM RECORDS(
    key text, queue text, id text, fate text, sent_at double precision, ended_at double precision
) AS r
WHERE true
ON CONFLICT (key, queue) DO UPDATE
SET id = excluded.id, fate = excluded.fate, sent_at = excluded.sent_at, ended_at = excluded.ended_at
WHERE excluded.sent_at > t.sent_at OR t.sent_at > excluded.ended_at
    -- Of one tick's messages, the worst fate stands.
    OR excluded.sent_at = t.sent_at AND (t.fate = 'handled' OR excluded.fate = 'dead')

-- name: schedules
SELECT s.key, s.queue, s.due_at, s.error, s.published_at, t.id, t.fate, t.sent_at, t.ended_at
FROM thresher_schedules AS s
LEFT JOIN thresher_ticks AS t ON t.key = substr(s.key, 1, :short) AND t.queue = s.queue
WHERE s.key IN TEXTS(:keys) ORDER BY s.queue

-- name: pending_ticks
SELECT substr(id, 1, CAST(:length AS integer)), queue, max(sent_at) FROM thresher_messages
WHERE substr(id, 1, length(CAST(:tick AS text))) = :tick GROUP BY 1, 2

-- name: forget_ticks
DELETE FROM thresher_ticks WHERE key NOT IN (SELECT substr(key, 1, :short) FROM thresher_schedules)

-- name: forget_handled_ticks
-- Under `skip_if_pending`, only a message that is still pending makes the next a repeat.
DELETE FROM thresher_ids WHERE token IN TEXTS(:dedupe_keys) AND expires_at IS NOT NULL

-- name: rewind_schedule
UPDATE thresher_schedules SET due_at = :due_at WHERE key = :key AND due_at = :seen

-- name: forget_schedules
DELETE FROM thresher_schedules WHERE due_at < :before AND NOT (key IN TEXTS(:keys))
