-- The last tick that was published to this queue, and why a later one could not be made, if so.
ALTER TABLE thresher_schedules ADD published_at double precision;
ALTER TABLE thresher_schedules ADD error text;

-- How the message of each schedule's last tick ended. It is apart from the schedule's own row, so
-- that a settlement and a tick never wait for each other.
CREATE TABLE thresher_ticks (
    key text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    id text NOT NULL,
    fate text NOT NULL,
    sent_at double precision NOT NULL,
    ended_at double precision NOT NULL,
    PRIMARY KEY (key, queue)
);

-- For each minute, how many calls took about so long, and how many messages waited about so long.
CREATE TABLE thresher_timings (
    queue text COLLATE "C" NOT NULL,
    minute integer NOT NULL,
    kind text COLLATE "C" NOT NULL,
    bucket integer NOT NULL,
    count bigint NOT NULL,
    PRIMARY KEY (minute, queue, kind, bucket)
);

-- A message that went back in line behind a bad one kept that one's error.
UPDATE thresher_messages SET failure_id = NULL, first_failed_at = NULL
WHERE failure_id IS NOT NULL AND (state = 'blocked' OR state = 'ready' AND (queue, scope, key) IN (
    SELECT m.queue, m.scope, m.key FROM thresher_batches AS b
    JOIN thresher_messages AS m ON m.seq = b.last_seq WHERE b.state = 'suspect'
));
