-- name: add_endings
INSERT INTO thresher_endings (queue, tenant, fate, ended_at, expires_at, size, bundles, keys, ids,
    details)
SELECT * FROM RECORDS(
    queue text, tenant text, fate text, ended_at double precision, expires_at double precision,
    size integer, bundles text, keys text, ids text, details text
) AS r

-- name: ended_if_handler
queue = :handler

-- name: ended_if_tenant
tenant = :tenant

-- name: ended_if_fate
fate = :fate

-- name: ended_if_since
ended_at >= :since

-- name: ended_if_until
ended_at < :until

-- name: ended_if_bundle
-- This and the next three only pass over the rows that cannot hold such a message.
POSITION_IN(bundles, :bundle) > 0

-- name: ended_if_key_texts
EXISTS (SELECT 1 FROM EACH(:key_texts) AS k WHERE POSITION_IN(keys, k.value) > 0)

-- name: ended_if_id_texts
EXISTS (SELECT 1 FROM EACH(:id_texts) AS i WHERE POSITION_IN(ids, i.value) > 0)

-- name: ended_if_id_text
POSITION_IN(ids, :id_text) > 0

-- name: matching_endings
FROM thresher_endings WHERE expires_at > NOW() AND ENDED_MATCHES

-- name: count_endings_by_fate
SELECT queue, fate, sum(size) {matching_endings} GROUP BY queue, fate

-- name: endings_after
SELECT number, size {matching_endings} AND number > :beyond ORDER BY number LIMIT :limit

-- name: endings_before
SELECT number, size {matching_endings} AND number < :beyond ORDER BY number DESC LIMIT :limit

-- name: endings
SELECT number, queue, tenant, fate, ended_at, expires_at, size, bundles, keys, ids, details
FROM thresher_endings WHERE number IN INTS(:numbers)

-- name: drop_endings
DELETE FROM thresher_endings WHERE number IN INTS(:numbers)

-- name: shrink_endings
UPDATE thresher_endings SET size = :size, bundles = :bundles, keys = :keys, ids = :ids, details = :details
WHERE number = :number

-- name: move_endings
UPDATE thresher_endings SET queue = :new WHERE queue = :old

-- name: history_to_trim
SELECT queue, sum(size) FROM thresher_endings GROUP BY queue
HAVING sum(size) > :most OR min(expires_at) <= NOW()

-- name: last_surplus_ending
SELECT number FROM (
    SELECT number, sum(size) OVER (ORDER BY number) AS so_far FROM thresher_endings WHERE queue = :queue
) AS oldest
WHERE so_far >= (SELECT sum(size) FROM thresher_endings WHERE queue = :queue) - :most
    AND (SELECT sum(size) FROM thresher_endings WHERE queue = :queue) > :most
LIMIT 1

-- name: endings_to_trim
SELECT number FROM thresher_endings
WHERE queue = :queue AND (number <= :last OR expires_at <= NOW())
