-- name: add_timings
INSERT INTO thresher_timings AS t (minute, queue, kind, bucket, count)
SELECT * FROM RECORDS(minute integer, queue text, kind text, bucket integer, count bigint) AS r
WHERE true
ON CONFLICT (minute, queue, kind, bucket) DO UPDATE SET count = t.count + excluded.count

-- name: trim_timings
DELETE FROM thresher_timings WHERE minute < :minute

-- name: recent_timings
SELECT queue, kind, bucket, sum(count) FROM thresher_timings WHERE minute >= :minute
GROUP BY queue, kind, bucket

-- name: timings_by_minute
SELECT minute, kind, bucket, count FROM thresher_timings WHERE minute >= :minute AND queue = :queue
