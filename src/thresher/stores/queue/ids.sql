-- name: live_copy
SELECT 1 FROM thresher_ids WHERE token = i.token AND (expires_at IS NULL OR expires_at > NOW())

-- name: forget_expired_ids
-- An id lasts until the hour of every copy is over, in the queues that its message goes to.
DELETE FROM thresher_ids AS i
WHERE queue = :queue AND token IN TEXTS(:dedupe_keys) AND expires_at <= NOW()
    AND ({live_copy} AND queue IN TEXTS(:queues) LIMIT 1) IS NULL

-- name: remember_ids
-- The queue '' holds the ids of format 1, for an hour after the upgrade.
INSERT INTO thresher_ids (queue, token)
SELECT CAST(:queue AS text), given.value FROM EACH(:dedupe_keys) AS given
WHERE CASE WHEN (SELECT token FROM thresher_ids WHERE queue = '' ORDER BY token LIMIT 1) IS NULL
    THEN true
    ELSE (SELECT 1 FROM thresher_ids
        WHERE queue = '' AND token = given.value AND expires_at > NOW()) IS NULL END
ON CONFLICT DO NOTHING
RETURNING token

-- name: settle_ids
UPDATE thresher_ids SET expires_at = NOW() + 3600
WHERE queue = :queue AND token IN TEXTS(:dedupe_keys)

-- name: forget_ids
DELETE FROM thresher_ids WHERE queue IN (:queue, '') AND token IN TEXTS(:dedupe_keys)

-- name: copy_ids
INSERT INTO thresher_ids (queue, token, expires_at)
SELECT CAST(:new AS text), token, expires_at FROM thresher_ids WHERE queue = :old
ON CONFLICT (token, queue) DO UPDATE SET expires_at = NULL WHERE excluded.expires_at IS NULL

-- name: forget_queues_ids
DELETE FROM thresher_ids WHERE queue = :queue

-- name: purge_ids
DELETE FROM thresher_ids WHERE expires_at <= NOW() AND token IN SELECTED(
    SELECT token FROM thresher_ids AS i WHERE expires_at <= NOW() AND ({live_copy} LIMIT 1) IS NULL
    ORDER BY expires_at LIMIT :limit
)
RETURNING 1
