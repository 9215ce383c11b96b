-- name: now
SELECT NOW()

-- name: clock
-- The time, and the place in the queue. Keyed messages keep their order if the clock steps back.
SELECT now, CASE WHEN :keyed THEN CAST(setval('thresher_last_place', greatest(
    (SELECT last_value FROM thresher_last_place), CAST(floor(now * 1e6) AS bigint)
)) AS double precision) / 1e6 ELSE now END AS place
FROM (SELECT NOW() AS now) AS server

-- name: next_place
SELECT place FROM ({clock}) AS clock

-- name: copy
COPY thresher_messages (queue, scope, state, id, kind, key, token, headers, place, wake_at, sent_at,
    expires_at, weight, body, ordered, priority, version, reply_to, bundles)
FROM STDIN (FORMAT BINARY)

-- name: insert
WITH clock AS MATERIALIZED (
    {clock}
)
INSERT INTO thresher_messages (queue, scope, state, place, wake_at, id, kind, key, weight, token,
    sent_at, expires_at, headers, body, ordered, priority, version, reply_to, bundles)
SELECT d.queue, d.scope,
    CASE WHEN d.delay IS NOT NULL OR d.at > (SELECT now FROM clock) THEN 'scheduled' ELSE 'ready' END,
    greatest(d.at, (SELECT place FROM clock) + coalesce(d.delay, 0)),
    CASE WHEN d.at > (SELECT now FROM clock) THEN d.at ELSE (SELECT now FROM clock) + d.delay END,
    d.id, d.kind, d.key, d.weight, d.dedupe_key, coalesce(d.sent_at, (SELECT now FROM clock)),
    (SELECT now FROM clock) + d.expires_in, d.headers, decode(d.body, 'base64'), d.ordered,
    coalesce(d.priority, 0), d.version, d.reply_to, d.bundles
FROM json_to_recordset(CAST(:drafts AS json)) AS d (
    queue text, scope text, id text, kind text, body text, key text, weight double precision,
    headers text, dedupe_key text, delay double precision, expires_in double precision,
    sent_at double precision, ordered integer, priority integer, at double precision, version text,
    reply_to text, bundles text
)

-- name: insert_one
-- The usual single publish. The general statement's set-up would be a tenth of its time.
INSERT INTO thresher_messages (queue, scope, state, place, sent_at, id, kind, headers, body)
SELECT :queue, :scope, 'ready', now, now, :id, :kind, :headers, :body
FROM (SELECT NOW() AS now) AS server

-- name: identity
-- A restored copy has the same name and system identifier, but it started at another time.
SELECT current_database(), CAST(date_part('epoch', pg_postmaster_start_time()) * 1e6 AS bigint)

-- name: notify
SELECT pg_notify(:channel, '')

-- name: each_scope
SELECT found.*, wanted.scope
FROM json_to_recordset(CAST(:starts AS json))
    AS wanted (scope text, place double precision, seq bigint), LATERAL (OF_ONE_SCOPE) AS found
LIMIT :total

-- name: unblock
WITH keys AS MATERIALIZED (
    {blocked_keys}
)
UPDATE thresher_messages SET state = 'ready', wake_at = NULL WHERE seq IN SELECTED(
    SELECT m.seq FROM keys, LATERAL (
        SELECT seq FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'blocked' AND key = keys.key
        ORDER BY place, seq LIMIT greatest(1, :total / (SELECT greatest(1, count(*)) FROM keys))
    ) AS m
)

-- name: rows_of_keys
SELECT found.* FROM EACH(:keys) AS k, LATERAL (
    SELECT {gathered_columns} FROM thresher_messages AS m
    WHERE {waits_under_k} ORDER BY place, seq LIMIT :limit
) AS found LIMIT :limit

-- name: letters_of_keys
-- One look-up for each. With no statistics, a list for an index's later column is only a filter.
SELECT letter.number FROM EACH(:keys) AS k, LATERAL (
    SELECT number FROM thresher_dead
    WHERE queue = :queue AND scope = :scope AND key = k.value AND superseded = 0 OFFSET 0) AS letter

-- name: stop_waiting
SELECT set_config('lock_timeout', '20', true)
WHERE set_config('thresher.lock_timeout', current_setting('lock_timeout'), true) IS NOT NULL

-- name: wait_again
SELECT set_config('lock_timeout', current_setting('thresher.lock_timeout'), true)

-- name: terminate
SELECT pg_terminate_backend(CAST(value AS integer)) FROM EACH(:pids)

-- name: expired_transactions
-- A frozen or unreachable worker may hold a queue's lock, or the rows that its handler wrote.
SELECT pid FROM pg_stat_activity
WHERE usename = current_user AND pid <> pg_backend_pid() AND application_name = ANY(ARRAY(
    SELECT 'thresher ' || id FROM thresher_workers WHERE expires_at < NOW()
    UNION
    SELECT 'thresher ' || owner FROM thresher_leases WHERE {is_orphan}
))

-- name: dead_if_error_regex
{own_error_text} ~ :error_regex
