-- Every name has a prefix, because the file may be the application's own database.
-- docs/architecture.md explains the tables. Times are seconds since 1970.

CREATE TABLE thresher_meta (
    version INTEGER NOT NULL,
    last_place REAL NOT NULL
);

CREATE TABLE thresher_messages (
    seq INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    scope TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'ready',
    place REAL NOT NULL,
    wake_at REAL,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    key TEXT,
    weight REAL,
    token TEXT,
    sent_at REAL NOT NULL,
    expires_at REAL,
    attempts INTEGER NOT NULL DEFAULT 0,
    failing_since REAL,
    headers TEXT,
    body BLOB NOT NULL
);

-- A message is in the first of these alone, unless it has to wait.
CREATE INDEX thresher_messages_ready ON thresher_messages (queue, scope, place)
    WHERE state = 'ready';
CREATE INDEX thresher_messages_held ON thresher_messages (queue, scope, key)
    WHERE state = 'held' AND key IS NOT NULL;
CREATE INDEX thresher_messages_blocked ON thresher_messages (queue, scope, key, place)
    WHERE state = 'blocked';
CREATE INDEX thresher_messages_timers ON thresher_messages (queue, wake_at)
    WHERE wake_at IS NOT NULL;

CREATE TABLE thresher_batches (
    id TEXT PRIMARY KEY,
    queue TEXT NOT NULL,
    scope TEXT NOT NULL,
    state TEXT NOT NULL,
    owner TEXT,
    loose INTEGER NOT NULL,
    hung INTEGER NOT NULL DEFAULT 0,
    due_at REAL NOT NULL,
    tick INTEGER NOT NULL,
    key TEXT,
    members INTEGER NOT NULL,
    calling INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    batch TEXT NOT NULL,
    keys TEXT NOT NULL
);

CREATE INDEX thresher_batches_due ON thresher_batches (queue, scope, state, due_at);
CREATE INDEX thresher_batches_running ON thresher_batches (owner) WHERE state = 'running';
CREATE INDEX thresher_batches_suspects ON thresher_batches (queue, scope, state, tick)
    WHERE state = 'suspect';
CREATE INDEX thresher_batches_suspect_keys ON thresher_batches (queue, scope, state, key)
    WHERE state = 'suspect' AND key IS NOT NULL;

CREATE TABLE thresher_scopes (
    queue TEXT NOT NULL,
    scope TEXT NOT NULL,
    health TEXT NOT NULL,
    keep_until REAL NOT NULL,
    PRIMARY KEY (queue, scope)
) WITHOUT ROWID;

CREATE TABLE thresher_queues (
    queue TEXT PRIMARY KEY,
    health TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE thresher_workers (
    id TEXT PRIMARY KEY,
    host TEXT NOT NULL,
    pid INTEGER NOT NULL,
    queues TEXT NOT NULL,
    started_at REAL NOT NULL,
    seen_at REAL NOT NULL,
    expires_at REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE thresher_ids (
    token TEXT PRIMARY KEY,
    pending INTEGER NOT NULL,
    expires_at REAL
) WITHOUT ROWID;

CREATE INDEX thresher_ids_expiry ON thresher_ids (expires_at) WHERE expires_at IS NOT NULL;

-- AUTOINCREMENT, so that a letter that dies again during a replay lands beyond the replay's end.
CREATE TABLE thresher_dead (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    queue TEXT NOT NULL,
    scope TEXT NOT NULL,
    tenant TEXT,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    key TEXT,
    superseded INTEGER NOT NULL DEFAULT 0,
    redacted INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    sent_at REAL NOT NULL,
    failed_at REAL NOT NULL,
    error_type TEXT NOT NULL,
    reason TEXT NOT NULL,
    error TEXT NOT NULL,
    headers TEXT,
    traceback TEXT NOT NULL,
    body BLOB NOT NULL
);

CREATE INDEX thresher_dead_errors ON thresher_dead (queue, error_type, number, failed_at, tenant);
CREATE INDEX thresher_dead_queues ON thresher_dead (queue);
CREATE INDEX thresher_dead_ids ON thresher_dead (id);
CREATE INDEX thresher_dead_keys ON thresher_dead (queue, scope, key)
    WHERE key IS NOT NULL AND superseded = 0;

CREATE TABLE thresher_history (
    queue TEXT NOT NULL,
    slot INTEGER NOT NULL,
    handled INTEGER NOT NULL,
    dead INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    items INTEGER NOT NULL,
    backlog INTEGER,
    PRIMARY KEY (queue, slot)
) WITHOUT ROWID;

CREATE TABLE thresher_sources (
    name TEXT NOT NULL,
    worker TEXT NOT NULL,
    state TEXT NOT NULL,
    error TEXT,
    seen_at REAL NOT NULL,
    PRIMARY KEY (name, worker)
) WITHOUT ROWID;

CREATE TABLE thresher_receipts (
    source TEXT NOT NULL,
    log TEXT NOT NULL,
    low INTEGER NOT NULL,
    high INTEGER NOT NULL,
    stored_at REAL NOT NULL,
    identities BLOB NOT NULL
);

CREATE INDEX thresher_receipts_range ON thresher_receipts (source, log, high, low);
CREATE INDEX thresher_receipts_age ON thresher_receipts (stored_at);

INSERT INTO thresher_meta VALUES (1, 0);
