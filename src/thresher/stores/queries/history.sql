-- name: add_history
INSERT INTO thresher_history AS h (queue, slot, handled, dead, calls, items)
VALUES (:queue, :slot, :handled, :dead, :calls, :items)
ON CONFLICT (queue, slot) DO UPDATE SET handled = h.handled + excluded.handled,
    dead = h.dead + excluded.dead, calls = h.calls + excluded.calls, items = h.items + excluded.items

-- name: trim_history
DELETE FROM thresher_history WHERE queue = :queue AND slot < :slot
