-- name: make_proven_suspects_due
-- Those that are known to fail while other calls pass.
UPDATE thresher_batches SET due_at = 0
WHERE queue = :queue AND state = 'suspect' AND suspects > 0 AND pass_at IS NULL

-- name: make_batches_due
-- A drain runs the suspects that are due at 0.
UPDATE thresher_batches SET due_at = CASE WHEN state = 'suspect' THEN 0 ELSE NOW() END
WHERE id IN TEXTS(:ids) AND (state = 'suspect' OR due_at > NOW())
