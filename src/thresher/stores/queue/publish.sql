-- name: forget_ids
DELETE FROM thresher_ids WHERE token IN TEXTS(:dedupe_keys) AND expires_at <= NOW()

-- name: remember_ids
INSERT INTO thresher_ids (token, pending)
SELECT value, CAST(:copies AS integer) FROM EACH(:dedupe_keys) WHERE true
ON CONFLICT DO NOTHING
RETURNING token

-- name: settle_ids
UPDATE thresher_ids
SET pending = pending - 1, expires_at = CASE WHEN pending = 1 THEN NOW() + 3600 END
WHERE token IN TEXTS(:dedupe_keys)

-- name: purge_ids
DELETE FROM thresher_ids WHERE expires_at <= NOW() AND token IN (
    SELECT token FROM thresher_ids WHERE expires_at <= NOW() ORDER BY expires_at LIMIT :limit
)
RETURNING 1

-- name: wait
SELECT 1
