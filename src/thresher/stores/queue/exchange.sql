-- name: queue_facts
SELECT ({queue_health}), ({count_unmarked}), (
    SELECT wake_at FROM thresher_messages
    WHERE queue = :queue AND wake_at IS NOT NULL ORDER BY wake_at LIMIT 1
), {is_prioritized}
FROM (SELECT CAST(:queue AS text) AS value) AS q
