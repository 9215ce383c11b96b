-- name: never
-- The `lapses_at` of an id whose message does not expire. NULL means that format 2 wrote the id.
CAST(1e308 AS double precision)

-- name: live_copy
SELECT 1 FROM thresher_ids WHERE token = i.token AND coalesce(expires_at, lapses_at, {never}) > NOW()

-- name: forget_expired_ids
-- An id lasts until the hour of every copy is over, in the queues that its message goes to.
DELETE FROM thresher_ids AS i
WHERE queue = :queue AND token IN TEXTS(:dedupe_keys) AND expires_at <= NOW()
    AND ({live_copy} AND queue IN TEXTS(:queues) LIMIT 1) IS NULL

-- name: remember_ids
INSERT INTO thresher_ids (queue, token, lapses_at)
SELECT CAST(:queue AS text), given.value, {never} FROM EACH(:dedupe_keys) AS given WHERE true
ON CONFLICT DO NOTHING
RETURNING token

-- name: set_lapses
UPDATE thresher_ids SET lapses_at = NOW() + :seconds
WHERE queue = :queue AND token IN TEXTS(:dedupe_keys)

-- name: lapsed_ids
-- One that is missing counts too: a worker has just discarded its message.
SELECT given.value FROM EACH(:dedupe_keys) AS given WHERE coalesce((
    SELECT expires_at IS NULL AND coalesce(lapses_at, {never}) <= NOW() FROM thresher_ids
    WHERE queue = :queue AND token = given.value
), true)

-- name: forget_lapsed_ids
DELETE FROM thresher_ids
WHERE queue = :queue AND token IN TEXTS(:dedupe_keys) AND expires_at IS NULL AND lapses_at <= NOW()

-- name: rows_of_taken_ids
-- A later message's id lapses after the row expired. One that is locked is being taken over now.
SELECT m.seq FROM PAIRS(:by_seq) AS given CROSS JOIN thresher_messages AS m
WHERE m.seq = CAST(given.key AS bigint) AND (
    SELECT 1 FROM thresher_ids AS i
    WHERE i.queue = m.queue AND i.token = given.value AND coalesce(i.lapses_at, 0) <= m.expires_at
    {unless_locked}
) IS NULL

-- name: settle_ids
UPDATE thresher_ids SET expires_at = NOW() + 3600
WHERE queue = :queue AND token IN TEXTS(:dedupe_keys)

-- name: forget_ids
DELETE FROM thresher_ids WHERE queue = :queue AND token IN TEXTS(:dedupe_keys)

-- name: copy_ids
INSERT INTO thresher_ids AS i (queue, token, expires_at, lapses_at)
SELECT CAST(:new AS text), token, expires_at, lapses_at FROM thresher_ids WHERE queue = :old
ON CONFLICT (token, queue) DO UPDATE SET expires_at = NULL, lapses_at = CASE
    WHEN i.expires_at IS NULL AND i.lapses_at > excluded.lapses_at THEN i.lapses_at
    ELSE excluded.lapses_at END
WHERE excluded.expires_at IS NULL

-- name: forget_queues_ids
DELETE FROM thresher_ids WHERE queue = :queue

-- name: purge_ids
DELETE FROM thresher_ids WHERE expires_at <= NOW() AND token IN SELECTED(
    SELECT token FROM thresher_ids AS i WHERE expires_at <= NOW() AND ({live_copy} LIMIT 1) IS NULL
    ORDER BY expires_at LIMIT :limit
)
RETURNING 1
