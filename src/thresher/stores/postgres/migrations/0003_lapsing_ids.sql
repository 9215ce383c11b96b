-- An id lapses when its message expires.
ALTER TABLE thresher_ids ADD lapses_at double precision;

UPDATE thresher_ids SET lapses_at = pending.expires_at FROM (
    SELECT queue, max(expires_at) AS expires_at,
        -- A request's token has two words before its dedupe key.
        regexp_replace(token, '^[?][^ ]* [^ ]* ', '') AS dedupe_key
    FROM thresher_messages WHERE token IS NOT NULL
    GROUP BY queue, dedupe_key HAVING count(expires_at) = count(*)
) AS pending
WHERE thresher_ids.token = pending.dedupe_key AND thresher_ids.queue IN (pending.queue, '');

UPDATE thresher_meta SET version = 3;
