-- name: queue_order
-- `|| ''` keeps the planner from reading every letter through an index that starts with the queue.
ORDER BY queue || '', scope, place, seq, number

-- name: dead_in_queue_order
SELECT number FROM thresher_dead WHERE number <= :last AND DEAD_MATCHES {queue_order}

-- name: dead_listed
SELECT number, {dead_size}, queue, scope, key FROM thresher_dead AS d
WHERE number IN INTS(:numbers) {queue_order}

-- name: dead_of_keys
SELECT number, {dead_size}, queue, scope, key, version, number <= :last AND DEAD_MATCHES, redacted
FROM thresher_dead AS d
WHERE number IN SELECTED(
    {letters_of_keys}
)
{queue_order}

-- name: pending_keys
SELECT k.value, NULL FROM EACH(:keys) AS k WHERE (SELECT 1 FROM thresher_messages AS m
    WHERE {has_key_k} LIMIT 1) IS NOT NULL

-- name: pending_versions
SELECT DISTINCT m.key, m.version FROM EACH(:keys) AS k CROSS JOIN thresher_messages AS m
WHERE {has_key_k}

-- name: superseded_letters
SELECT number FROM thresher_dead WHERE number IN INTS(:numbers) AND superseded <> 0
