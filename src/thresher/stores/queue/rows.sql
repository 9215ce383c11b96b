-- name: first_columns
seq, place, id, kind, sent_at, attempts

-- name: small_body
-- A large body is read later, once its row is known to be in a batch.
CASE WHEN length(body) <= 16384 THEN body END

-- name: last_columns
length(body) + coalesce(length(headers), 0),
key, weight, headers, token, reply_to, expires_at, bundles, failing_since, last_call

-- name: row_columns
-- The fields of `Row`.
{first_columns}, {small_body}, {last_columns}

-- name: plain_columns
-- The fields of `Row` that have no default. The size is 0 if the row has any of the others.
{first_columns}, {small_body},
CASE WHEN coalesce(key, headers, token, reply_to, bundles, last_call) IS NULL
    AND coalesce(weight, expires_at, failing_since) IS NULL THEN length(body) ELSE 0 END

-- name: stub_columns
m.seq, m.id, m.key, m.token, m.reply_to, m.sent_at, m.expires_at, m.attempts, m.bundles

-- name: arrived_at
-- As `Row.arrived_at`.
CASE WHEN place <= NOW() + 1 THEN place WHEN sent_at <= NOW() + 1 THEN sent_at ELSE 0 END

-- name: in_line
queue = :queue AND priority = :priority AND scope = :scope AND state = 'ready'

-- name: is_not_leased
seq NOT IN SET_OF(
    {unmarked_rows} AND l.scope = :scope
)

-- name: free_rows
FROM thresher_messages AS m WHERE {in_line} AND {is_not_leased}

-- name: start
(CAST(:place AS double precision), CAST(:seq AS bigint))

-- name: from_start
{free_rows} AND (place, seq) >= {start}

-- name: ready_rows
SELECT {row_columns} {from_start} ORDER BY place, seq LIMIT :limit

-- name: ready_plain_rows
SELECT {plain_columns} {from_start} ORDER BY place, seq LIMIT :limit

-- name: ordered_columns
{row_columns}, ordered, {hold_column}

-- name: ready_keyed_rows
SELECT {ordered_columns} {from_start} ORDER BY place, seq LIMIT :limit

-- name: coalesced_columns
-- Nothing can hold a row that is the only one of its key, so that costs a single look-up.
{row_columns}, ordered, CASE WHEN (
    SELECT 1 FROM thresher_messages AS o
    WHERE queue = :queue AND scope = :scope AND HAS_KEY(key) AND key = m.key AND o.seq <> m.seq
    ORDER BY place DESC, seq DESC LIMIT 1  -- from the start, it would pass the key's deleted rows
) IS NULL THEN 0 ELSE 32 + {hold_column} END, {version_columns}

-- name: ready_coalesced_rows
SELECT {coalesced_columns} {from_start} ORDER BY place, seq LIMIT :limit

-- name: ready_rows_but_keys
SELECT {coalesced_columns} {from_start}
    AND (key IS NULL OR key NOT IN SET_OF(
        SELECT value FROM EACH(:keys)
))
ORDER BY place, seq LIMIT :limit

-- name: ready_rows_of_key
SELECT {ordered_columns} {free_rows} AND key = :key ORDER BY place, seq LIMIT :limit

-- name: coalesced_rows_of_key
SELECT {coalesced_columns} {free_rows} AND key = :key ORDER BY place, seq LIMIT :limit

-- name: ready_row_from_newest
SELECT {row_columns} {free_rows} ORDER BY place DESC, seq DESC LIMIT 1 OFFSET :skip

-- name: count_ready
SELECT count(*) FROM (SELECT 1 {free_rows} ORDER BY place LIMIT :limit) AS ready

-- name: rows
SELECT {row_columns}, ordered, 0, version FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: bodies
SELECT seq, body FROM thresher_messages WHERE seq IN INTS(:seqs)

-- name: keys
SELECT seq, key FROM thresher_messages WHERE seq IN INTS(:seqs) AND key IS NOT NULL

-- name: expired_rows
SELECT {stub_columns} FROM thresher_messages AS m
WHERE seq IN INTS(:seqs) AND expires_at <= NOW()
