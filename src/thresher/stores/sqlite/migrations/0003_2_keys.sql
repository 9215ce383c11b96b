-- Every keyed row is in the index of keys, in any state. A statement gets that index only by
-- repeating its condition. Otherwise the planner would also take it to look for a held or a blocked
-- row, and read every other on the way. The condition calls no function, since a statement that may
-- fail halfway makes SQLite copy each page that it changes.
DROP INDEX thresher_messages_keys;
DROP INDEX thresher_messages_unindexed;
CREATE INDEX thresher_messages_keys ON thresher_messages (queue, scope, key, place)
    WHERE key <> '';
