-- name: wait
SELECT 1
