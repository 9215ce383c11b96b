-- name: insert_dead
INSERT INTO thresher_dead (queue, scope, tenant, id, kind, key, headers, error_type, error,
    traceback, error_id, reason, attempts, sent_at, failed_at, redacted, superseded, body, priority,
    version, place, seq, hidden, bundles)

-- name: add_dead
{insert_dead}
VALUES (:queue, :scope, :tenant, :id, :kind, :key, :headers, :error_type, :error, :traceback,
    :error_id, :reason, :attempts, :sent_at, :failed_at, :redacted, :superseded, :body, :priority,
    :version, :sort_time, :seq, :hidden, :bundles)

-- name: add_dead_from_rows
{insert_dead}
SELECT m.queue, m.scope, r.tenant, m.id, m.kind, m.key, m.headers, r.error_type, r.error,
    r.traceback, r.error_id, r.reason, m.attempts + r.counted, m.sent_at, r.failed_at, 0, 0, m.body,
    m.priority, m.version, m.place, m.seq, 0, m.bundles
FROM RECORDS(
    seqs text, tenant text, error_type text, error text, traceback text, error_id text,
    reason text, counted integer, failed_at double precision
) AS r CROSS JOIN EACH(r.seqs) AS member CROSS JOIN thresher_messages AS m
WHERE m.seq = CAST(member.value AS bigint)

-- name: add_errors
INSERT INTO thresher_errors (id, letters, error, traceback)
SELECT * FROM RECORDS(id text, letters integer, error text, traceback text) AS r

-- name: delete_dead
DELETE FROM thresher_dead WHERE number IN INTS(:numbers) RETURNING error_id

-- name: release_errors
UPDATE thresher_errors AS e SET letters = e.letters - r.letters
FROM RECORDS(id text, letters integer) AS r WHERE e.id = r.id

-- name: delete_unused_errors
DELETE FROM thresher_errors WHERE id IN TEXTS(:ids) AND letters <= 0

-- name: values_of_letters
SELECT number, key, version, place, seq FROM thresher_dead WHERE number IN SELECTED(
    {letters_of_keys}
)

-- name: supersede
UPDATE thresher_dead SET superseded = 1 WHERE number IN INTS(:numbers)

-- name: error_text
-- These two are for the letter `d`.
coalesce((SELECT error FROM thresher_errors WHERE id = d.error_id), d.error)

-- name: traceback_text
coalesce((SELECT traceback FROM thresher_errors WHERE id = d.error_id), d.traceback)
