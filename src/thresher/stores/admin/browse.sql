-- Two more filters for MATCHES, with which an action takes just the letters that were shown.

-- name: dead_if_number
number = :number

-- name: dead_if_through
number <= :through

-- name: dead_groups
-- Counted in the index. Only each group's newest letter is read.
SELECT g.queue, g.error_type, g.letters, g.newest, d.id, d.failed_at, {error_text}
FROM (
    SELECT queue, error_type, count(*) AS letters, max(number) AS newest
    FROM thresher_dead WHERE MATCHES GROUP BY queue, error_type
) AS g JOIN thresher_dead AS d ON d.number = g.newest
ORDER BY g.letters DESC, g.newest DESC

-- name: newest_dead
SELECT number, queue, error_type, id, tenant, failed_at, {error_text} FROM thresher_dead AS d
WHERE number IN SELECTED(
    SELECT number FROM thresher_dead WHERE number < :before AND MATCHES
    ORDER BY number DESC LIMIT :limit
)
ORDER BY number DESC
