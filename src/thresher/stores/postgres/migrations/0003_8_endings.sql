ALTER TABLE thresher_history RENAME TO charts;

-- A row is the messages of one queue and tenant that ended together, with one fate.
CREATE TABLE thresher_endings (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue text COLLATE "C" NOT NULL,
    tenant text COLLATE "C",
    fate text COLLATE "C" NOT NULL,
    ended_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    size integer NOT NULL,
    bundles text COLLATE "C" NOT NULL,
    keys text COLLATE "C" NOT NULL,
    ids text COLLATE "C" NOT NULL,
    details text NOT NULL
);
CREATE INDEX endings_queues ON thresher_endings (queue, number) INCLUDE (size, expires_at);

CREATE TABLE thresher_bundles (
    ref text COLLATE "C" PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE,
    created_at double precision NOT NULL,
    pending bigint NOT NULL DEFAULT 0,
    handled bigint NOT NULL DEFAULT 0,
    dead bigint NOT NULL DEFAULT 0,
    discarded bigint NOT NULL DEFAULT 0,
    finished_at double precision
) WITH (fillfactor = 70);
CREATE INDEX bundles_finished ON thresher_bundles (finished_at) WHERE finished_at IS NOT NULL;

-- Each handler's copy of a bundle's `then`, until it is published.
CREATE TABLE thresher_thens (
    ref text COLLATE "C" NOT NULL,
    number integer NOT NULL,
    queue text COLLATE "C" NOT NULL,
    draft text NOT NULL,
    PRIMARY KEY (ref, number)
);

-- The `ref`s of the bundles that it is in, with spaces between.
ALTER TABLE thresher_messages ADD bundles text COLLATE "C";
ALTER TABLE thresher_dead ADD bundles text COLLATE "C";

-- While a batch is deferred: since when, and the `seq`s of its members.
ALTER TABLE thresher_batches ADD deferred_since double precision, ADD deferred text;
CREATE INDEX batches_deferred ON thresher_batches (queue) WHERE deferred IS NOT NULL;

-- Whoever could use the old tables can use the new.
DO $$
DECLARE given record;
BEGIN
    FOR given IN SELECT (aclexplode(coalesce(relacl, acldefault('r', relowner)))).* FROM pg_class
        WHERE oid = CAST('thresher_batches' AS regclass)
    LOOP
        EXECUTE format('GRANT %s ON thresher_endings, thresher_bundles, thresher_thens, '
            'thresher_ticks, thresher_timings TO %s',
            given.privilege_type,
            coalesce(CAST(CAST(nullif(given.grantee, 0) AS regrole) AS text), 'PUBLIC'));
    END LOOP;
END $$;
