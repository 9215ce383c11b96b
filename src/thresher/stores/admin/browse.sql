-- More filters for DEAD_MATCHES. With the first two, an action takes just the letters that were shown.

-- name: dead_if_number
number = :number

-- name: dead_if_through
number <= :through

-- name: own_error_text
-- As `error_text`, for the statements in which the letter has no alias.
coalesce((SELECT e.error FROM thresher_errors AS e WHERE e.id = error_id), error)

-- name: dead_if_error
{own_error_text} = :error

-- name: dead_if_scope
scope = :scope

-- name: dead_error_texts
SELECT DISTINCT {own_error_text} FROM thresher_dead
WHERE DEAD_MATCHES AND substr({own_error_text}, 1, length(CAST(:start AS text))) = :start

-- name: dead_texts
SELECT text, count(*), count(*) OVER () FROM (
    SELECT {own_error_text} AS text FROM thresher_dead WHERE DEAD_MATCHES
    ORDER BY number DESC LIMIT :among
) AS newest
GROUP BY text ORDER BY 2 DESC, 1 LIMIT :limit

-- name: dead_groups
-- Counted in the index. Only each group's newest letter is read.
SELECT g.queue, g.error_type, g.letters, g.checksum, g.newest, d.id, d.failed_at, {error_text}
FROM (
    SELECT queue, error_type, count(*) AS letters, sum(number) AS checksum, max(number) AS newest
    FROM thresher_dead WHERE DEAD_MATCHES GROUP BY queue, error_type
) AS g JOIN thresher_dead AS d ON d.number = g.newest
ORDER BY g.letters DESC, g.newest DESC

-- name: newest_dead
SELECT number, queue, error_type, id, tenant, failed_at, {error_text} FROM thresher_dead AS d
WHERE number IN SELECTED(
    SELECT number FROM thresher_dead WHERE number < :before AND DEAD_MATCHES
    ORDER BY number DESC LIMIT :limit
)
ORDER BY number DESC
