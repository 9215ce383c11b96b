-- name: queue_facts
SELECT ({queue_health}), ({count_unmarked}), ({first_timer}), ({next_priority})
FROM (SELECT CAST(:queue AS text) AS queue, {above_all} AS priority) AS q
