-- name: begin_bundles
INSERT INTO thresher_bundles (ref, id, created_at)
SELECT * FROM RECORDS(ref text, id text, created_at double precision) AS r WHERE true
ON CONFLICT DO NOTHING

-- name: known_bundles
SELECT ref FROM thresher_bundles WHERE ref IN TEXTS(:refs)

-- name: add_thens
INSERT INTO thresher_thens (ref, number, queue, draft)
SELECT * FROM RECORDS(ref text, number integer, queue text, draft text) AS r

-- name: count_members
-- Without the last test, a plan that was made while the table was small reads all of it.
UPDATE thresher_bundles AS b
SET pending = b.pending + r.pending, handled = b.handled + r.handled, dead = b.dead + r.dead,
    discarded = b.discarded + r.discarded,
    finished_at = CASE WHEN b.pending + r.pending = 0 THEN r.now END
FROM RECORDS(
    ref text, now double precision, pending bigint, handled bigint, dead bigint, discarded bigint
) AS r
WHERE b.ref = r.ref AND b.ref IN SELECTED(
    SELECT ref FROM RECORDS(ref text) AS listed
)

-- name: take_thens
DELETE FROM thresher_thens WHERE ref IN SELECTED(
    SELECT ref FROM thresher_bundles WHERE ref IN TEXTS(:refs) AND pending = 0
)
RETURNING ref, number, queue, draft

-- name: move_thens
UPDATE thresher_thens SET queue = :new WHERE queue = :old

-- name: purge_bundles
DELETE FROM thresher_bundles WHERE finished_at < NOW() - 7 * 86400 AND ref IN SELECTED(
    SELECT ref FROM thresher_bundles WHERE finished_at < NOW() - 7 * 86400
    ORDER BY finished_at LIMIT :limit
)
RETURNING 1

-- name: stored_bundles
SELECT ref, id, created_at, pending, handled, dead, discarded, finished_at FROM thresher_bundles

-- name: bundle
{stored_bundles} WHERE id = :id

-- name: bundles_by_ref
{stored_bundles} WHERE ref IN TEXTS(:refs) ORDER BY ref

-- name: newest_bundles
{stored_bundles} WHERE ref < :before AND (pending > 0 OR NOT :unfinished) ORDER BY ref DESC LIMIT :limit
