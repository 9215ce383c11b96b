-- docs/architecture.md explains the tables. Times are seconds since 1970.

CREATE TABLE thresher_meta (version integer NOT NULL);

-- The last place given to a keyed message, in microseconds. A sequence, because it takes no lock.
CREATE SEQUENCE thresher_last_place;

CREATE TABLE thresher_messages (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    place double precision NOT NULL,
    sent_at double precision NOT NULL,
    wake_at double precision,
    expires_at double precision,
    failing_since double precision,
    weight double precision,
    attempts integer NOT NULL DEFAULT 0,
    queue text COLLATE "C" NOT NULL,
    scope text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    id text NOT NULL,
    kind text NOT NULL,
    key text COLLATE "C",
    token text,
    headers text,
    body bytea NOT NULL
) WITH (
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_cost_delay = 0
);

-- A message is in the first of these alone, unless it has to wait.
CREATE INDEX messages_ready ON thresher_messages (queue, scope, place, seq) WHERE state = 'ready';
CREATE INDEX messages_held ON thresher_messages (queue, scope, key)
    WHERE state = 'held' AND key IS NOT NULL;
CREATE INDEX messages_blocked ON thresher_messages (queue, scope, key, place, seq)
    WHERE state = 'blocked';
CREATE INDEX messages_timers ON thresher_messages (queue, wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE thresher_batches (
    id text COLLATE "C" PRIMARY KEY,
    queue text COLLATE "C" NOT NULL,
    scope text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    owner text,
    loose integer NOT NULL,
    hung integer NOT NULL DEFAULT 0,
    due_at double precision NOT NULL,
    tick bigint NOT NULL,
    key text COLLATE "C",
    members integer NOT NULL,
    calling integer NOT NULL,
    last_seq bigint NOT NULL,
    batch text NOT NULL,
    keys text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- These lists are written for every batch and are soon gone. Compressing them costs more.
ALTER TABLE thresher_batches ALTER batch SET STORAGE EXTERNAL, ALTER keys SET STORAGE EXTERNAL;

CREATE INDEX batches_due ON thresher_batches (queue, scope, state, due_at);
CREATE INDEX batches_running ON thresher_batches (owner) WHERE state = 'running';
CREATE INDEX batches_suspects ON thresher_batches (queue, scope, tick) WHERE state = 'suspect';
CREATE INDEX batches_suspect_keys ON thresher_batches (queue, scope, key)
    WHERE state = 'suspect' AND key IS NOT NULL;

CREATE TABLE thresher_scopes (
    queue text COLLATE "C" NOT NULL,
    scope text COLLATE "C" NOT NULL,
    health text NOT NULL,
    keep_until double precision NOT NULL,
    PRIMARY KEY (queue, scope)
);

CREATE TABLE thresher_queues (
    queue text COLLATE "C" PRIMARY KEY,
    health text NOT NULL
);

CREATE TABLE thresher_workers (
    id text PRIMARY KEY,
    host text NOT NULL,
    pid integer NOT NULL,
    queues text NOT NULL,
    started_at double precision NOT NULL,
    seen_at double precision NOT NULL,
    expires_at double precision NOT NULL
);

CREATE TABLE thresher_ids (
    token text COLLATE "C" PRIMARY KEY,
    pending integer NOT NULL,
    expires_at double precision
);

CREATE INDEX ids_expiry ON thresher_ids (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE thresher_dead (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sent_at double precision NOT NULL,
    failed_at double precision NOT NULL,
    superseded integer NOT NULL DEFAULT 0,
    redacted integer NOT NULL,
    attempts integer NOT NULL,
    queue text COLLATE "C" NOT NULL,
    scope text COLLATE "C" NOT NULL,
    tenant text,
    id text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    key text COLLATE "C",
    error_type text COLLATE "C" NOT NULL,
    reason text NOT NULL,
    error text NOT NULL,
    headers text,
    traceback text NOT NULL,
    body bytea NOT NULL
);

CREATE INDEX dead_errors ON thresher_dead (queue, error_type, number) INCLUDE (failed_at, tenant);
CREATE INDEX dead_ids ON thresher_dead (id);
CREATE INDEX dead_keys ON thresher_dead (queue, scope, key)
    WHERE key IS NOT NULL AND superseded = 0;

CREATE TABLE thresher_history (
    queue text COLLATE "C" NOT NULL,
    slot bigint NOT NULL,
    handled bigint NOT NULL,
    dead bigint NOT NULL,
    calls bigint NOT NULL,
    items bigint NOT NULL,
    backlog bigint,
    PRIMARY KEY (queue, slot)
);

CREATE TABLE thresher_sources (
    name text NOT NULL,
    worker text NOT NULL,
    state text NOT NULL,
    error text,
    seen_at double precision NOT NULL,
    PRIMARY KEY (name, worker)
);

CREATE TABLE thresher_receipts (
    source text NOT NULL,
    log text NOT NULL,
    low bigint NOT NULL,
    high bigint NOT NULL,
    stored_at double precision NOT NULL,
    identities bytea NOT NULL
);

CREATE INDEX receipts_range ON thresher_receipts (source, log, high, low);
CREATE INDEX receipts_age ON thresher_receipts (stored_at);

INSERT INTO thresher_meta VALUES (1);
