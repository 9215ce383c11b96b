-- A request's token was '?<address> <seconds to keep the reply> <dedupe key, if any>'.
CREATE TABLE thresher_old_requests AS
SELECT seq, token, instr(token, ' ') + instr(substr(token, instr(token, ' ') + 1), ' ') AS gap
FROM thresher_messages WHERE token LIKE '?%';

UPDATE thresher_messages AS m SET token = nullif(substr(old.token, gap + 1), '')
FROM thresher_old_requests AS old WHERE m.seq = old.seq;

-- A requester of format 2 raises, for nothing would reply to it.
ALTER TABLE thresher_messages ADD reply_to TEXT
    CONSTRAINT upgrade_to_send_requests CHECK (token IS NULL OR token NOT LIKE '?%');

UPDATE thresher_messages AS m SET reply_to = substr(old.token, 2, gap - 2)
FROM thresher_old_requests AS old WHERE m.seq = old.seq;
DROP TABLE thresher_old_requests;

-- Format 1's ids stood under the queue '', for all queues. Each that the store knows gets a copy.
INSERT INTO thresher_ids (queue, token, expires_at)
SELECT known.queue, old.token, old.expires_at FROM thresher_ids AS old, (
    SELECT queue FROM thresher_messages UNION SELECT queue FROM thresher_dead
    UNION SELECT queue FROM thresher_queues UNION SELECT queue FROM thresher_history
    UNION SELECT queue FROM thresher_ids
    UNION SELECT value FROM thresher_workers, json_each(queues)
) AS known
WHERE old.queue = '' AND known.queue <> ''
ON CONFLICT DO NOTHING;
DELETE FROM thresher_ids WHERE queue = '';
DROP INDEX thresher_ids_of_format_1;
