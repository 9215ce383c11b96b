-- name: all_waiters
SELECT queue, account, min(due_at) FROM thresher_limit_waiters AS w WHERE due_at > :due_after
    AND (EXISTS (SELECT 1 FROM thresher_messages WHERE queue = w.queue AND state = 'ready')
        OR EXISTS (SELECT 1 FROM thresher_batches WHERE queue = w.queue))
GROUP BY queue, account

-- name: any_restless
SELECT 1 FROM thresher_messages
WHERE queue = :queue AND state = 'ready' AND place > NOW() - :debounce LIMIT 1

-- name: count_by_priority
SELECT priority, count(*) FROM thresher_messages WHERE queue = :queue AND state = 'ready'
GROUP BY priority

-- name: next_scheduled
SELECT wake_at FROM thresher_messages
WHERE queue = :queue AND wake_at > NOW() AND state = 'scheduled' ORDER BY wake_at LIMIT 1

-- name: running_retries
SELECT queue, calls FROM thresher_leases WHERE retry = 1 AND fate IS NULL

-- name: batches_apart
SELECT queue, batch FROM thresher_batches WHERE apart = 1 ORDER BY queue, due_at

-- name: id_of_row
SELECT id FROM thresher_messages WHERE seq = :seq
