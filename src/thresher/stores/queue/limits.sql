-- name: uses
SELECT account, slot, ends_at, calls, items, weight FROM thresher_limit_uses
WHERE account IN TEXTS(:accounts) AND slot > NOW() AND ends_at > NOW() AND calls > 0

-- name: add_uses
-- A use with negative counts takes an earlier one back.
INSERT INTO thresher_limit_uses AS u (account, slot, ends_at, calls, items, weight)
SELECT * FROM RECORDS(
    account text, slot double precision, ends_at double precision, calls bigint, items bigint,
    weight double precision
) AS r
WHERE true
ON CONFLICT (account, slot) DO UPDATE
SET calls = u.calls + excluded.calls, items = u.items + excluded.items,
    weight = u.weight + excluded.weight,
    ends_at = CASE WHEN u.calls > 0 AND u.ends_at > excluded.ends_at THEN u.ends_at
        ELSE excluded.ends_at END

-- name: running_calls
-- A lease that is lost no longer counts, so a dead worker's share comes back by itself.
SELECT account.value, sum(l.call_count) FROM thresher_leases AS l, EACH(l.accounts) AS account
WHERE l.accounts IS NOT NULL AND l.fate IS NULL GROUP BY account.value

-- name: waiters
SELECT account, queue, priority, since, passes, due_at, items, weight, scope
FROM thresher_limit_waiters WHERE account IN TEXTS(:accounts) AND due_at > :due_after

-- name: save_waiters
INSERT INTO thresher_limit_waiters
    (account, queue, priority, since, passes, due_at, items, weight, scope)
SELECT * FROM RECORDS(
    account text, queue text, priority integer, since double precision, passes integer,
    due_at double precision, items double precision, weight double precision, scope text
) AS r
WHERE true
ON CONFLICT (account, queue, priority) DO UPDATE
SET since = excluded.since, passes = excluded.passes, due_at = excluded.due_at,
    items = excluded.items, weight = excluded.weight, scope = excluded.scope

-- name: drop_waiter
DELETE FROM thresher_limit_waiters
WHERE account = :account AND queue = :queue AND priority = :priority

-- name: purge_uses
-- These two take no limit's lock, so they keep clear of the rows that an exchange may write.
DELETE FROM thresher_limit_uses WHERE slot < NOW() - 10

-- name: purge_waiters
DELETE FROM thresher_limit_waiters WHERE due_at < NOW() - 60

-- name: set_weights
UPDATE thresher_messages AS m SET weight = r.weight
FROM RECORDS(seq bigint, weight double precision) AS r WHERE m.seq = r.seq
