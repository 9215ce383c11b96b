-- A batch's JSON has a `stage`, which is retrying, probing or suspect, and holds that stage's fields.
-- When a suspect will be dead moves to its item's record, which also counts the item's failures.
-- How many those were is not known, so it is one, or none for a new value that took over a record.
CREATE FUNCTION thresher_staged(batch jsonb, pass_at jsonb) RETURNS jsonb LANGUAGE sql AS $$
SELECT jsonb_strip_nulls(
    batch - ARRAY['failures', 'by_rule', 'probing', 'failed', 'passed', 'stride', 'gap', 'retest',
        'tentative', 'suspect', 'awaits', 'soon_at', 'dead_at', 'blame', 'tick', 'by_chance', 'solo']
    || jsonb_build_object(
        'stage', CASE
            WHEN batch -> 'suspect' = 'true' THEN jsonb_build_object(
                'type', 'suspect', 'soon_at', batch -> 'soon_at', 'pass_at', pass_at)
            WHEN batch -> 'probing' = 'true' THEN jsonb_build_object(
                'type', 'probing', 'failed', batch -> 'failed', 'passed', batch -> 'passed',
                'stride', batch -> 'stride', 'gap', batch -> 'gap', 'retest', batch -> 'retest',
                'tentative', batch -> 'tentative')
            ELSE jsonb_build_object(
                'type', 'retrying', 'failures', batch -> 'failures', 'by_rule', batch -> 'by_rule',
                'unchanged', batch -> 'failed' = to_jsonb(jsonb_array_length(batch -> 'items')))
        END,
        'suspicions', (
            SELECT jsonb_object_agg(key, value || jsonb_build_object(
                'failures', CAST(value ->> 'error' <> '' AS integer), 'dead_at', batch -> 'dead_at'))
            FROM jsonb_each(batch -> 'suspicions')
        )
    )
)
$$;

UPDATE thresher_batches
SET batch = CAST(thresher_staged(CAST(batch AS jsonb), to_jsonb(pass_at)) AS text);

UPDATE thresher_leases SET calls = (
    SELECT CAST(json_object_agg(root, thresher_staged(
        -- A call that format 1 leased has no count. This is how many items that format took.
        jsonb_build_object('count', CASE
            WHEN batch -> 'probing' IS NULL THEN items
            WHEN batch -> 'failed' IS NULL THEN least(items, CAST(batch ->> 'stride' AS integer))
            ELSE greatest(1, CAST(batch ->> 'failed' AS integer) / 2)
        END) || batch,
        CASE WHEN batch -> 'awaits' IS NULL THEN batch -> 'soon_at' END
    ) ORDER BY place) AS text)
    FROM json_each(CAST(calls AS json)) WITH ORDINALITY AS listed (root, value, place),
        CAST(value AS jsonb) AS batch, jsonb_array_length(batch -> 'items') AS items
);

DROP FUNCTION thresher_staged;
