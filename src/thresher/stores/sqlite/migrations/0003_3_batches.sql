-- A batch's JSON has a `stage`, which is retrying, probing or suspect, and holds that stage's fields.
-- When a suspect will be dead moves to its item's record, which also counts the item's failures.
-- How many those were is not known, so it is one, or none for a new value that took over a record.
CREATE TABLE thresher_old_batches AS
SELECT id, NULL AS root, 0 AS place, batch, pass_at FROM thresher_batches
UNION ALL
SELECT lease.id, call.key, call.id, call.value,
    iif(json_extract(call.value, '$.awaits') IS NULL, json_extract(call.value, '$.soon_at'), NULL)
FROM thresher_leases AS lease, json_each(lease.calls) AS call;
CREATE INDEX thresher_old_batches_ids ON thresher_old_batches (id, place);

-- A call that format 1 leased has no count. This is how many items that format took.
UPDATE thresher_old_batches SET batch = json_set(batch, '$.count', CASE
    WHEN json_extract(batch, '$.probing') IS NULL THEN json_array_length(batch, '$.items')
    WHEN json_extract(batch, '$.failed') THEN max(1, json_extract(batch, '$.failed') / 2)
    ELSE min(json_array_length(batch, '$.items'),
        coalesce(json_extract(batch, '$.stride'), json_array_length(batch, '$.items')))
END)
WHERE root IS NOT NULL AND json_extract(batch, '$.count') IS NULL;

-- json_patch leaves out whatever is null.
UPDATE thresher_old_batches SET batch = json_patch(
    json_remove(batch, '$.failures', '$.by_rule', '$.probing', '$.failed', '$.passed', '$.stride',
        '$.gap', '$.retest', '$.tentative', '$.suspect', '$.awaits', '$.soon_at', '$.dead_at',
        '$.blame', '$.tick', '$.by_chance', '$.solo'),
    json_object(
        'stage', json(CASE
            WHEN json_extract(batch, '$.suspect') THEN json_object(
                'type', 'suspect', 'soon_at', json_extract(batch, '$.soon_at'), 'pass_at', pass_at)
            WHEN json_extract(batch, '$.probing') THEN json_object(
                'type', 'probing',
                'failed', json_extract(batch, '$.failed'),
                'passed', json_extract(batch, '$.passed'),
                'stride', json_extract(batch, '$.stride'),
                'gap', json_extract(batch, '$.gap'),
                'retest', json(json_type(batch, '$.retest')),
                'tentative', json(json_type(batch, '$.tentative')))
            ELSE json_object(
                'type', 'retrying',
                'failures', json_extract(batch, '$.failures'),
                'by_rule', json(json_type(batch, '$.by_rule')),
                'unchanged', json(iif(
                    json_extract(batch, '$.failed') = json_array_length(batch, '$.items'),
                    'true', NULL)))
        END),
        'suspicions', json((
            SELECT json_group_object(item.key, json_object(
                'failures', json_extract(item.value, '$.error') <> '',
                'dead_at', json_extract(batch, '$.dead_at')))
            FROM json_each(batch, '$.suspicions') AS item
        ))
    )
);

UPDATE thresher_batches SET batch = old.batch
FROM thresher_old_batches AS old WHERE old.id = thresher_batches.id AND old.root IS NULL;

UPDATE thresher_leases SET calls = (
    SELECT json_group_object(root, json(batch)) FROM (
        SELECT root, batch FROM thresher_old_batches
        WHERE id = thresher_leases.id AND root IS NOT NULL ORDER BY place
    )
);

DROP TABLE thresher_old_batches;
