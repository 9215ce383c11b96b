-- name: gathered_columns
-- As `ready_coalesced_rows`. A key may have thousands of rows, so only small bodies come along.
m.{first_columns}, CASE WHEN length(body) <= 1024 THEN body END, {last_columns}, ordered,
CASE WHEN state <> 'ready' THEN 2 ELSE 0 END, {version_columns}

-- name: waits_under_k
-- A row of the key `k.value` that no call, stored batch or timer of its own holds.
{has_key_k} AND state <> 'held'
