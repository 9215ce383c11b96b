-- name: gathered_columns
-- As `ready_coalesced_rows`. A key may have thousands of rows, so only small bodies come along.
m.{row_columns_but_body}, CASE WHEN length(body) <= 1024 THEN body END, ordered,
CASE WHEN state <> 'ready' THEN 2 ELSE 0 END, {version_columns}

-- name: waits_under_k
-- A row of the key `k.value` that no call, stored batch or timer of its own holds.
{has_key_k} AND state <> 'held'

-- name: key_times
SELECT k.value,
    (SELECT place FROM thresher_messages AS m WHERE {waits_under_k} ORDER BY place LIMIT 1),
    (SELECT place FROM thresher_messages AS m WHERE {waits_under_k} ORDER BY place DESC LIMIT 1),
    (SELECT priority FROM thresher_messages AS m WHERE {waits_under_k} ORDER BY place DESC LIMIT 1)
FROM EACH(:keys) AS k

-- name: block_until
UPDATE thresher_messages AS m SET state = 'blocked', wake_at = r.wake_at
FROM RECORDS(
    queue text, scope text, key text, since double precision, newest double precision,
    wake_at double precision
) AS r
WHERE m.queue = r.queue AND m.scope = r.scope AND m.key = r.key AND length(m.key) > 0
    AND m.place >= r.since AND m.place < r.newest AND m.state || '' = 'ready'
