-- name: key_times
-- When each key's oldest and newest waiting rows arrived, and where the newest stands.
SELECT k.value,
    (SELECT {arrived_at} FROM thresher_messages AS m WHERE {waits_under_k} ORDER BY place LIMIT 1),
    {arrived_at}, place, seq, priority
FROM EACH(:keys) AS k CROSS JOIN thresher_messages AS newest
WHERE newest.seq = (
    SELECT seq FROM thresher_messages AS m WHERE {waits_under_k}
    ORDER BY place DESC, seq DESC LIMIT 1
)

-- name: block_until
UPDATE thresher_messages AS m SET state = 'blocked', wake_at = r.wake_at
FROM RECORDS(
    queue text, scope text, key text, since double precision, place double precision, seq bigint,
    wake_at double precision
) AS r
WHERE m.queue = r.queue AND m.scope = r.scope AND m.key = r.key AND HAS_KEY(m.key)
    AND m.place >= r.since AND (m.place, m.seq) < (r.place, r.seq) AND m.state || '' = 'ready'
