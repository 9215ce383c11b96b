-- A `Phase`, such as working or stopping.
ALTER TABLE thresher_workers ADD phase TEXT NOT NULL DEFAULT 'working';

-- Whether a batch has been under so many crashes that it runs apart from other calls.
ALTER TABLE thresher_batches ADD apart INTEGER NOT NULL DEFAULT 0;
UPDATE thresher_batches SET apart = 1 WHERE json_extract(batch, '$.crashes') >= 2;
CREATE INDEX thresher_batches_apart ON thresher_batches (queue, due_at) WHERE apart = 1;
