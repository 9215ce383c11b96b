-- Every keyed row is in the index of keys, in any state. A statement gets that index only by
-- repeating its condition. Otherwise the planner would also take it to look for a held or a blocked
-- row, and read every other on the way.
DROP INDEX thresher_messages_keys;
DROP INDEX thresher_messages_unindexed;
CREATE INDEX thresher_messages_keys ON thresher_messages (queue, scope, key, place)
    WHERE key IS NOT NULL AND length(key) > 0;
