-- name: unless_locked
-- A publisher's transaction may stay open for long, and a worker must not wait for it.
FOR UPDATE SKIP LOCKED
