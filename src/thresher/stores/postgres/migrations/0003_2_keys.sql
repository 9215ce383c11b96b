-- Every keyed row is in the index of keys, in any state. A statement gets that index only by
-- repeating its condition. Otherwise the planner would also take it to look for a held or a blocked
-- row, and read every other on the way.
DROP INDEX thresher_messages_keys, thresher_messages_unindexed;
CREATE INDEX messages_keys ON thresher_messages (queue, scope, key, place, seq) WHERE length(key) > 0;

-- A worker of format 2 cannot claim without this column, so it raises.
ALTER TABLE thresher_messages DROP returned;
