-- name: make_rows_due
-- A delayed row takes the place that it would have if its delay ended now. A blocked row's
-- timer is its debounce's, which the next claim would only set again.
UPDATE thresher_messages
SET wake_at = NOW(), place = CASE WHEN state = 'scheduled' THEN NOW() ELSE place END
WHERE seq IN INTS(:seqs) AND wake_at > NOW() AND state <> 'blocked'

-- name: lock_dead_leases
-- Or else a worker that was only frozen could end their rows in its handler's transaction.
UPDATE thresher_leases SET fate = fate WHERE queue = :queue AND NOT {is_alive}

-- name: scope_has_batches
SELECT 1 FROM thresher_batches WHERE queue = :queue AND scope = :scope
UNION ALL
SELECT 1 FROM thresher_leases WHERE queue = :queue AND scope = :scope
LIMIT 1
