-- name: add_failures
INSERT INTO thresher_failures (id, queue, error_type, error, traceback)
SELECT * FROM RECORDS(id text, queue text, error_type text, error text, traceback text) AS r
WHERE true
ON CONFLICT DO NOTHING

-- name: note_failures
UPDATE thresher_messages AS m
SET failure_id = r.id, first_failed_at = coalesce(first_failed_at, r.now)
FROM RECORDS(id text, seq bigint, now double precision) AS r
WHERE m.seq = r.seq AND coalesce(failure_id, '') <> r.id

-- name: purge_failures
DELETE FROM thresher_failures AS f
WHERE queue = :queue AND (SELECT failure_id FROM thresher_messages WHERE failure_id = f.id
    ORDER BY failure_id LIMIT 1) IS NULL
