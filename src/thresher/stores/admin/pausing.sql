-- name: make_suspects_due
-- With :all = 0, just those that are known to fail while other calls pass.
UPDATE thresher_batches SET due_at = 0
WHERE queue = :queue AND state = 'suspect' AND (:all = 1 OR coalesce(awaits, 'woken') <> '')

-- name: make_batches_due
UPDATE thresher_batches SET due_at = NOW() WHERE id IN TEXTS(:ids)
