-- It shows a lease that was taken while the clock was far ahead. Format 2 leaves it 0.
ALTER TABLE thresher_leases ADD began_at REAL NOT NULL DEFAULT 0;

DROP INDEX thresher_batches_priorities;
CREATE INDEX thresher_batches_priorities ON thresher_batches (queue, priority);
