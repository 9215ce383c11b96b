-- name: row_columns
-- The fields of `Row`. A large body is read later, once its row is known to be in a batch.
seq, place, id, kind, key, weight, headers, token, sent_at, expires_at, attempts, failing_since,
length(body) + coalesce(length(headers), 0), CASE WHEN length(body) <= 16384 THEN body END

-- name: free_rows
FROM thresher_messages AS m
WHERE queue = :queue AND scope = :scope AND state = 'ready' AND seq NOT IN SET_OF(
    {unmarked_rows} AND l.scope = :scope
)

-- name: ready_rows
SELECT {row_columns} {free_rows} {past_the_removed}
ORDER BY place, seq LIMIT :limit

-- name: ready_keyed_rows
SELECT {row_columns}, ordered, {hold_column} {free_rows} {past_the_removed}
ORDER BY place, seq LIMIT :limit

-- name: ready_rows_of_key
SELECT {row_columns}, ordered, {hold_column} {free_rows} AND key = :key ORDER BY place, seq LIMIT :limit

-- name: ready_row_from_newest
SELECT {row_columns} {free_rows} ORDER BY place DESC, seq DESC LIMIT 1 OFFSET :skip

-- name: count_ready
SELECT count(*) FROM (SELECT 1 {free_rows} ORDER BY place LIMIT :limit) AS ready

-- name: rows
SELECT {row_columns}, ordered FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: bodies
SELECT seq, body FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: keys
SELECT seq, key FROM thresher_messages WHERE seq IN INTS(:seqs) AND key IS NOT NULL

-- name: expired_rows
SELECT seq, key, token FROM thresher_messages WHERE seq IN INTS(:seqs) AND expires_at <= NOW()
