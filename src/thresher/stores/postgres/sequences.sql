-- name: may_mend_sequences
SELECT has_sequence_privilege(pg_get_serial_sequence('thresher_messages', 'seq'), 'UPDATE')

-- name: mend_sequences
-- Logical replication copies rows, but no sequences. One that is not behind must be left alone, for
-- publishers may be drawing from it. A delayed message's place is no time that has been given out.
SELECT setval(name, used) FROM (VALUES
    (pg_get_serial_sequence('thresher_messages', 'seq'),
        greatest((SELECT max(seq) FROM thresher_messages), (SELECT max(seq) FROM thresher_dead))),
    (pg_get_serial_sequence('thresher_dead', 'number'), (SELECT max(number) FROM thresher_dead)),
    (pg_get_serial_sequence('thresher_endings', 'number'), (SELECT max(number) FROM thresher_endings)),
    ('thresher_last_place', (
        SELECT CAST(max(place) * 1e6 AS bigint) FROM thresher_messages
        WHERE key IS NOT NULL AND state <> 'scheduled'))
) AS sequences (name, used)
WHERE used > coalesce(pg_sequence_last_value(name), 0)
