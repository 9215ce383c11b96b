-- name: forget_sources
-- A dead worker's row is kept for its error, until a live one reads the source or a day has passed.
DELETE FROM thresher_sources
WHERE (name = :name OR seen_at < NOW() - 86400)
    AND worker NOT IN (SELECT id FROM thresher_workers WHERE expires_at >= NOW())

-- name: other_readers
SELECT 1 FROM thresher_sources
WHERE name = :name AND worker <> :worker AND state IN ('reading', 'full')

-- name: save_source
INSERT INTO thresher_sources (name, worker, state, error, seen_at)
VALUES (:name, :worker, :state, :error, NOW())
ON CONFLICT (name, worker) DO UPDATE
SET state = excluded.state, error = excluded.error, seen_at = excluded.seen_at

-- name: sources
SELECT name, state, error, seen_at,
    worker IN (SELECT id FROM thresher_workers WHERE expires_at >= NOW())
FROM thresher_sources ORDER BY seen_at DESC

-- name: add_receipt
INSERT INTO thresher_receipts (source, log, low, high, stored_at, identities)
VALUES (:source, :log, :low, :high, NOW(), :identities)

-- name: receipts_within
SELECT identities FROM thresher_receipts
WHERE source = :source AND log = :log AND high >= :low AND low <= :high

-- name: expired_receipt
-- A source that is no longer read keeps its own for a week.
stored_at < NOW() - :kept AND (source = :source OR stored_at < NOW() - 604800)

-- name: purge_receipts
DELETE FROM thresher_receipts WHERE {expired_receipt} AND stored_at IN (
    SELECT stored_at FROM thresher_receipts WHERE {expired_receipt} ORDER BY stored_at LIMIT :limit
)
RETURNING 1

-- name: logs_read_past
-- For each log, the time of the last receipt that another follows by the margin.
SELECT log, max(stored_at) FROM (
    SELECT log, stored_at, max(stored_at) OVER (PARTITION BY log) AS newest
    FROM thresher_receipts WHERE source = :source
) AS receipts
WHERE stored_at < newest - :margin GROUP BY log

-- name: passed_receipt
source = :source AND log = :log AND stored_at < :before

-- name: trim_receipts
DELETE FROM thresher_receipts WHERE {passed_receipt} AND stored_at IN (
    SELECT stored_at FROM thresher_receipts WHERE {passed_receipt} ORDER BY stored_at LIMIT :limit
)
RETURNING 1
