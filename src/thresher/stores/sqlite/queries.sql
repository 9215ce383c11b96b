-- name: has_schema
SELECT 1 FROM sqlite_schema WHERE name = 'thresher_meta'

-- name: version
SELECT version FROM thresher_meta

-- name: is_shared
SELECT 1 FROM sqlite_schema
WHERE type = 'table' AND name NOT GLOB 'thresher_*' AND name NOT GLOB 'sqlite_*' LIMIT 1

-- name: files
PRAGMA database_list

-- name: take_write_lock
UPDATE thresher_meta SET version = version WHERE false

-- name: next_place
-- Keyed messages keep their order even if the clock steps back.
UPDATE thresher_meta SET last_place = max(last_place, NOW()) RETURNING last_place

-- name: last_seqs
SELECT value, max(
    coalesce((SELECT max(seq) FROM thresher_messages WHERE {in_range}), value),
    coalesce((SELECT max(seq) FROM thresher_dead WHERE {in_range} AND key IS NOT NULL), value)
) FROM json_each(:starts)

-- name: in_range
seq BETWEEN value AND value + :width - 1

-- name: insert
-- `SQLiteTransaction.insert` adds the rows to select from.
INSERT INTO thresher_messages (seq, queue, scope, state, place, wake_at, id, kind, key, weight,
    token, sent_at, expires_at, headers, body, ordered, priority, version, reply_to, bundles)
SELECT :seq, :queue, :scope, iif(:delay IS NOT NULL OR :at > NOW(), 'scheduled', 'ready'),
    iif(:at > :place, :at, :place + coalesce(:delay, 0)), iif(:at > NOW(), :at, NOW() + :delay),
    :id, :kind, :key, :weight, :dedupe_key, coalesce(:sent_at, NOW()), NOW() + :expires_in,
    :headers, :body, :ordered, :priority, :version, :reply_to, :bundles

-- name: unblock
WITH keys AS MATERIALIZED (
    {blocked_keys}
)
UPDATE thresher_messages SET state = 'ready', wake_at = NULL WHERE seq IN (
    SELECT m.seq FROM keys CROSS JOIN thresher_messages AS m
    WHERE m.seq IN (
        SELECT seq FROM thresher_messages
        WHERE queue = :queue AND scope = :scope AND state = 'blocked' AND key = keys.key
        ORDER BY place, seq LIMIT max(1, :total / (SELECT count(*) FROM keys))
    )
)

-- name: rows_of_keys
-- The join's order and the index give the order of the rows.
SELECT {gathered_columns} FROM (SELECT value FROM json_each(:keys)) AS k
CROSS JOIN thresher_messages AS m INDEXED BY thresher_messages_keys
WHERE {waits_under_k} LIMIT :limit

-- name: letters_of_keys
SELECT number FROM thresher_dead
WHERE queue = :queue AND scope = :scope AND key IN TEXTS(:keys) AND superseded = 0

-- name: stop_waiting
-- There is one writer, so nothing can hold an id.
SELECT 1 WHERE false

-- name: wait_again
{stop_waiting}

-- name: dead_if_error_glob
{own_error_text} GLOB :error_glob
