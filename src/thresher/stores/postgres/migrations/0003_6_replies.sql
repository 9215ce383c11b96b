-- A request's token was '?<address> <seconds to keep the reply> <dedupe key, if any>'.
ALTER TABLE thresher_messages ADD reply_to text;
UPDATE thresher_messages
SET reply_to = substring(token FROM '^[?]([^ ]* [^ ]*)'),
    token = nullif(regexp_replace(token, '^[^ ]* [^ ]* ', ''), '')
WHERE token LIKE '?%';

-- A requester of format 2 raises, for nothing would reply to it.
ALTER TABLE thresher_messages
    ADD CONSTRAINT upgrade_to_send_requests CHECK (token NOT LIKE '?%') NOT VALID;

-- Format 1's ids stood under the queue '', for all queues. Each that the store knows gets a copy.
INSERT INTO thresher_ids (queue, token, expires_at)
SELECT known.queue, old.token, old.expires_at FROM thresher_ids AS old, (
    SELECT queue FROM thresher_messages UNION SELECT queue FROM thresher_dead
    UNION SELECT queue FROM thresher_queues UNION SELECT queue FROM thresher_history
    UNION SELECT queue FROM thresher_ids
    UNION SELECT value FROM thresher_workers, json_array_elements_text(CAST(queues AS json))
) AS known
WHERE old.queue = '' AND known.queue <> ''
ON CONFLICT DO NOTHING;
DELETE FROM thresher_ids WHERE queue = '';
DROP INDEX thresher_ids_of_format_1;
