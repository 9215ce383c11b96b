-- name: version_columns
-- `Row.version` and `Row.handled_version`, for the row `m`.
m.version, CASE WHEN m.version IS NOT NULL THEN (
    SELECT v.version FROM thresher_versions AS v
    WHERE v.queue = :queue AND v.scope = :scope AND v.key = m.key AND v.expires_at + 0 > m.sent_at
) END

-- name: remember_versions
INSERT INTO thresher_versions (queue, scope, key, version, expires_at)
SELECT CAST(:queue AS text), CAST(:scope AS text), handled.key, handled.value, NOW() + :seconds
FROM PAIRS(:versions) AS handled
WHERE true
ON CONFLICT (queue, scope, key) DO UPDATE
SET version = excluded.version, expires_at = excluded.expires_at

-- name: versions_in_both
SELECT o.scope, o.key, o.version, n.version, o.expires_at > n.expires_at
FROM thresher_versions AS o JOIN thresher_versions AS n ON n.scope = o.scope AND n.key = o.key
WHERE o.queue = :old AND n.queue = :new

-- name: copy_versions
INSERT INTO thresher_versions (queue, scope, key, version, expires_at)
SELECT CAST(:new AS text), scope, key, version, expires_at FROM thresher_versions WHERE queue = :old
ON CONFLICT DO NOTHING

-- name: forget_queues_versions
DELETE FROM thresher_versions WHERE queue = :queue

-- name: delete_tenants_versions
DELETE FROM thresher_versions
WHERE queue = :queue AND substr(scope, 1, CAST(:length AS integer)) = :prefix

-- name: forget_versions
{delete_tenants_versions} RETURNING 1

-- name: forget_versions_of_keys
{delete_tenants_versions} AND key IN TEXTS(:keys) RETURNING 1

-- name: queue_with_expired_versions
SELECT queue FROM thresher_versions WHERE expires_at <= NOW() ORDER BY expires_at LIMIT 1

-- name: end_of_expired_versions
SELECT max(expires_at) FROM (
    SELECT expires_at FROM thresher_versions WHERE expires_at <= NOW()
    ORDER BY expires_at LIMIT :limit
) AS oldest

-- name: keep_awaited_versions
-- A lower version may have arrived in time, and still be waiting its turn.
-- `|| ''` keeps the planner to the index of expiry times.
UPDATE thresher_versions AS v SET expires_at = NOW() + 3600
WHERE queue || '' = :queue AND expires_at <= :until AND (SELECT 1 FROM thresher_messages
    WHERE queue = v.queue AND scope = v.scope AND key = v.key AND HAS_KEY(key)
        AND sent_at < v.expires_at
    LIMIT 1) IS NOT NULL

-- name: purge_versions
DELETE FROM thresher_versions WHERE queue || '' = :queue AND expires_at <= :until
