-- name: add_tally
INSERT INTO thresher_charts AS h (queue, slot, handled, dead, calls, items, backlog)
VALUES (:queue, :slot, :handled, :dead, :calls, :items, :backlog)
ON CONFLICT (queue, slot) DO UPDATE SET handled = h.handled + excluded.handled,
    dead = h.dead + excluded.dead, calls = h.calls + excluded.calls,
    items = h.items + excluded.items, backlog = coalesce(excluded.backlog, h.backlog)

-- name: trim_tallies
DELETE FROM thresher_charts WHERE slot < :slot

-- name: tallies
SELECT queue, slot, handled, dead, calls, items, backlog FROM thresher_charts
WHERE slot >= :slot ORDER BY queue, slot

-- name: backlog
-- All but the scheduled messages, counted in the indexes.
SELECT (SELECT count(*) FROM thresher_messages WHERE queue = :queue AND state = 'ready')
    + (SELECT count(*) FROM thresher_messages WHERE queue = :queue AND state = 'blocked')
    + (SELECT count(*) FROM thresher_messages
        WHERE queue = :queue AND wake_at IS NOT NULL AND state = 'held')
    + (SELECT coalesce(sum(members), 0) FROM thresher_batches WHERE queue = :queue)
    + (SELECT coalesce(sum(members), 0) FROM thresher_leases WHERE queue = :queue)
    - ({count_unmarked})
