-- It shows a lease that was taken while the clock was far ahead. A worker of format 2 gives none,
-- and so raises: it would handle a request and give no reply. SQLite adds a check only with a column.
ALTER TABLE thresher_leases ADD began_at REAL;
UPDATE thresher_leases SET began_at = 0;
ALTER TABLE thresher_leases ADD unused INTEGER CONSTRAINT upgrade_to_work CHECK (began_at NOTNULL);

DROP INDEX thresher_batches_priorities;
CREATE INDEX thresher_batches_priorities ON thresher_batches (queue, priority);
