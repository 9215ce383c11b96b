-- These folders' statements run on both databases. Each database spells these macros its own way:
--   INTS(:x), TEXTS(:x)   a JSON list, after IN
--   EACH(:x)              a JSON list of text, as a table with the column `value`
--   SELECTED(...)         a subquery with a LIMIT, after IN
--   NOW()                 the store's time, in seconds

-- name: forget_ids
DELETE FROM thresher_ids WHERE token IN TEXTS(:tokens) AND expires_at <= NOW()

-- name: remember_ids
INSERT INTO thresher_ids (token, pending)
SELECT value, CAST(:copies AS integer) FROM EACH(:tokens) WHERE true
ON CONFLICT DO NOTHING
RETURNING token

-- name: settle_ids
UPDATE thresher_ids
SET pending = pending - 1, expires_at = CASE WHEN pending = 1 THEN NOW() + 3600 END
WHERE token IN TEXTS(:tokens)

-- name: purge_ids
DELETE FROM thresher_ids WHERE expires_at <= NOW() AND token IN (
    SELECT token FROM thresher_ids WHERE expires_at <= NOW() ORDER BY expires_at LIMIT :limit
)
RETURNING 1
