-- name: is_worth_shrinking
-- With ten parts free for each that is copied, the copy is a trifle beside the drain before it.
SELECT 1 FROM (
    SELECT freelist_count * page_size AS free, (page_count - freelist_count) * page_size AS used
    FROM pragma_freelist_count, pragma_page_count, pragma_page_size
) WHERE used <= :most_used AND free >= max(:least_free, 10 * used) AND NOT EXISTS ({is_shared})
