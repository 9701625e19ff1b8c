-- The current schema, for reading. The proxy never runs this file: it applies migrations/, and
-- tests/store/test_migrations.py checks that they give the same tables, indexes and functions.
-- The columns are grouped by meaning here. In the database they are ordered to waste no padding.
--
-- A table whose primary key holds a record's id is sharded by that id on Citus. That is why there
-- are no other unique constraints, and no triggers, sequences or foreign keys.

-- One row for each scope and key. Fences are kept here too; see fences.sql.
CREATE TABLE idempotency_records (
    id           bytea PRIMARY KEY,     -- a digest of the key, then one of scope and key
    -- An in_flight row whose lease has lapsed is in doubt too, though nothing writes that down.
    state        text NOT NULL CHECK (state IN ('in_flight', 'in_doubt', 'completed')),
    expires_at   timestamptz,           -- null while only a decision can end the record

    -- The request that claimed the key.
    claimed_at   timestamptz NOT NULL,  -- a retry of a doubt leaves it as it is
    key          text NOT NULL,
    route        text NOT NULL,
    method       text NOT NULL,
    path         text NOT NULL,
    fingerprint  bytea NOT NULL,        -- a digest of the request, which a retry must match
    owner        bytea,                 -- a digest of scope and key, if the id holds no scope
    terms        text NOT NULL,         -- JSON: the compare, ignore, ttl, deadline and on_doubt
    keying       text,                  -- the mark of the key scheme that made the id
    origin       text,                  -- JSON: the Host, the key as sent, the remembered selectors
    caller       text,                  -- digests of the headers that a retry must repeat
    request_digest bytea,               -- of the key, the request and the account
    remembered   bytea,                 -- values from the request for probes and events; sealed
    search_tokens text,                 -- a digest of each remembered value, with spaces between

    -- The current attempt.
    attempt      uuid NOT NULL,         -- a write that names another attempt changes nothing
    attempts     integer NOT NULL DEFAULT 1,
    deadline_at  timestamptz NOT NULL,  -- the attempt sends nothing after this
    lease_until  timestamptz NOT NULL,  -- once it is past, it is also when the doubt began

    -- The response.
    completed_at timestamptz,
    status       smallint,
    answer       bytea,                 -- sealed; null if it was erased or too large to keep

    -- These keep their defaults unless the record has been in doubt.
    doubt_reason text,
    probe_at     timestamptz,           -- no background probe runs before this
    probed_at    timestamptz,
    probes       integer NOT NULL DEFAULT 0,
    probe_result text,
    completed_by text,                  -- the probe or operator that completed it
    reopened_at  timestamptz,           -- when such a completion was last taken back
    late_status  smallint,              -- the backend's success, if it came too late to be stored
    counted      uuid,                  -- the attempt whose doubt the metrics have counted
    announced    uuid                   -- the attempt whose doubt `notify` has been told of
) WITH (
    -- Every payment leaves dead rows. By default a large table would wait for millions of them.
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 10000
);

-- No statement that looks a record up by id implies this predicate. If one did, a plan made while
-- the index was nearly empty would read all of it in place of the primary key.
CREATE INDEX idempotency_records_open ON idempotency_records (claimed_at)
    WHERE completed_at IS NULL;

CREATE INDEX idempotency_records_expiry ON idempotency_records (expires_at)
    WHERE expires_at IS NOT NULL;

-- Finds the same request under another credential. Most UUID keys need no entry.
CREATE INDEX idempotency_records_request ON idempotency_records (request_digest)
    WHERE request_digest IS NOT NULL;

-- Finds records by a remembered value. A route with no `remember` adds no entry.
CREATE INDEX idempotency_records_search ON idempotency_records
    USING gin (string_to_array(search_tokens, ' ')) WITH (fastupdate = off)
    WHERE search_tokens IS NOT NULL;

-- The open records of earlier releases, which a search must read one by one.
CREATE INDEX idempotency_records_without_tokens ON idempotency_records (claimed_at)
    WHERE search_tokens IS NULL AND remembered IS NOT NULL AND state <> 'completed';

-- Unknown outcomes that shadow mode saw. Among the records they would be taken for real doubts.
CREATE TABLE idempotency_shadow_doubts (
    id          bytea PRIMARY KEY,
    noted_at    timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    owner       bytea,
    fingerprint bytea NOT NULL,
    terms       text NOT NULL
);

CREATE INDEX idempotency_shadow_doubts_expiry ON idempotency_shadow_doubts (expires_at);

-- What probes and operators decided. An entry outlives its record.
CREATE TABLE idempotency_audit (
    record_id bytea NOT NULL,
    entry     uuid NOT NULL,
    at        timestamptz NOT NULL,
    attempt   uuid NOT NULL,
    actor     text NOT NULL,
    action    text NOT NULL,
    key       text NOT NULL,
    route     text NOT NULL,
    reason    text NOT NULL,
    forced    boolean NOT NULL DEFAULT false,
    status    smallint,       -- what a completion stored, or a late success returned
    reopened_at timestamptz,  -- the record's, before the decision
    PRIMARY KEY (record_id, entry)
);

CREATE INDEX idempotency_audit_at ON idempotency_audit (at, entry);

CREATE INDEX idempotency_audit_late_successes ON idempotency_audit (at)
    WHERE action = 'late_success';

-- Doubts whose opening has been announced, and whose end has not. A row outlives its record.
CREATE TABLE idempotency_announced (
    opened_at   timestamptz NOT NULL,
    reopened_at timestamptz,
    expires_at  timestamptz,
    settled_at  timestamptz,
    doubt       uuid NOT NULL,
    attempt     uuid NOT NULL,
    attempts    integer NOT NULL,
    status      smallint,
    record_id   bytea NOT NULL,
    key         text NOT NULL,
    route       text NOT NULL,
    remembered  bytea,  -- sealed as in the record
    action      text,
    actor       text,
    PRIMARY KEY (record_id, doubt)
);

CREATE INDEX idempotency_announced_settled ON idempotency_announced (settled_at)
    WHERE settled_at IS NOT NULL;

-- One row for each event and receiver.
CREATE TABLE idempotency_events (
    at           timestamptz NOT NULL,
    queued_at    timestamptz NOT NULL DEFAULT now(),
    due_at       timestamptz,  -- null once delivered
    delivered_at timestamptz,
    event        uuid NOT NULL,  -- its webhook-id
    attempt      uuid NOT NULL,
    status       smallint,
    record_id    bytea NOT NULL,
    receiver     text NOT NULL,  -- a digest, since a URL may hold a secret
    type         text NOT NULL,
    key          text NOT NULL,
    route        text NOT NULL,
    remembered   bytea,  -- sealed as in the record, and dropped on delivery
    action       text,
    actor        text,
    reason       text,
    PRIMARY KEY (record_id, event)
);

CREATE INDEX idempotency_events_due ON idempotency_events (receiver, due_at)
    WHERE due_at IS NOT NULL;

CREATE INDEX idempotency_events_delivered ON idempotency_events (delivered_at, queued_at);

-- Every list of routes that a running proxy or a live record may need, with each route's key
-- scheme. Times are by the database's clock, less the steps that idempotency_clocks records.
CREATE TABLE idempotency_route_tables (
    digest       text PRIMARY KEY,
    routes       text NOT NULL,         -- JSON: [{methods, shape, schemes, is_fallback}, ...]
    first_joined bigint NOT NULL,       -- orders the rows by when they were added
    joined       bigint NOT NULL,       -- on the same scale: since when it has been fenced
    seen_at      timestamptz NOT NULL,  -- when a proxy last said that it runs with these routes
    needs        text,                  -- JSON: by a scheme's mark, when its last record expires
    check_at     timestamptz            -- no proxy works `needs` out again before this
);

-- The steps of the database's clock that proxies have noticed. See proxy/store/clock.py.
CREATE TABLE idempotency_clocks (
    node       integer PRIMARY KEY,  -- 0, or a Citus worker's group
    steps      integer NOT NULL,
    total_s    float8 NOT NULL,
    noticed_at timestamptz NOT NULL,
    margins    text NOT NULL         -- JSON: [[the time before, the time after, seconds], ...]
);

-- The epoch in which proxies last saw each server. See proxy/store/pause.py.
CREATE TABLE idempotency_epochs (
    node      integer PRIMARY KEY,  -- 0, or a Citus worker's group
    epoch     text NOT NULL,
    paused_at timestamptz           -- nothing is forwarded for a few seconds after this
);

-- One row for each time that a worker found commits missing. See proxy/store/history.py.
CREATE TABLE idempotency_losses (
    loss            uuid PRIMARY KEY,
    noticed_at      timestamptz NOT NULL,
    first_record    bytea NOT NULL,        -- its audit entries are filed under this id
    keys            integer NOT NULL,      -- how many the worker put back
    since           timestamptz NOT NULL,  -- the loss began no earlier than this
    uncovered_until timestamptz,           -- set if the worker had dropped claims older than this
    resumed_at      timestamptz            -- if so, nothing is forwarded until this is set
);

-- The migrations that have been applied.
CREATE TABLE idempotency_migrations (
    name       text PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- The next two let the proxies share their background work. They are refilled after a crash.
-- One row for each scan that only one proxy at a time needs to run.
CREATE UNLOGGED TABLE idempotency_scans (
    name      text PRIMARY KEY,
    set_at    timestamptz NOT NULL DEFAULT now(),  -- when due_at was set
    due_at    timestamptz NOT NULL,       -- no proxy starts the scan before this
    rows_read bigint NOT NULL DEFAULT 0,  -- by its last run
    oldest_s  float8 NOT NULL DEFAULT 0   -- the oldest doubt's age, if the scan counts doubts
);

-- The doubts that the last scan found due for a probe, in batches for any proxy to take.
CREATE UNLOGGED TABLE idempotency_probe_queue (
    queue     text NOT NULL,  -- a digest of the proxy's routes, then one route's name
    place     integer NOT NULL,
    queued_at timestamptz NOT NULL DEFAULT now(),
    records   bytea[] NOT NULL,
    PRIMARY KEY (queue, place, queued_at)
);

-- Returns the time for a write, and makes its commit durable whatever the server's default is. A
-- session setting could not do that behind a pooler. The short lock timeout keeps one locked row
-- from stalling its whole batch. Warnings must reach the proxy, because a warning is the only sign
-- of a commit that the standby did not confirm.
CREATE FUNCTION idempotency_durable_now() RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', '100ms', true),
        set_config('client_min_messages', 'warning', true),
        CASE WHEN current_setting('synchronous_commit') NOT IN ('on', 'remote_apply')
            THEN set_config('synchronous_commit', 'on', true)
        END;
    RETURN now();
END
$$;

-- A record's state at a given time, for people who query the table. The proxy uses fragments.sql.
CREATE FUNCTION idempotency_state(
    state text, lease_until timestamptz, expires_at timestamptz, at timestamptz
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN expires_at <= at THEN 'expired'
        WHEN state = 'in_flight' AND lease_until <= at THEN 'lapsed'
        ELSE state
    END
$$;

-- Changes whenever the database may have lost commits: at a restart, a promotion or a restore. A
-- logical restore leaves the server running, but makes the table anew.
CREATE FUNCTION idempotency_epoch() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat(
        (date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint, ' ',
        to_regclass('idempotency_records')::oid
    );
END
$$;

-- The readiness check. It needs the disk space and the commit that a payment needs, and leaves no
-- row. A commit that waits for a lost standby keeps the lock, so later checks do not pile up.
CREATE FUNCTION idempotency_try_write(records regclass, id bytea, filler bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM idempotency_durable_now();
    PERFORM pg_advisory_xact_lock(501452916);
    EXECUTE format(
        $sql$INSERT INTO %s (
            id, answer, attempt, state, key, route, method, path, terms, fingerprint,
            claimed_at, deadline_at, lease_until, completed_at
        )
        VALUES (
            $1, $2, gen_random_uuid(), 'completed', '', '', '', '', '', '',
            now(), now(), now(), now()
        )$sql$, records
    ) USING id, filler;
    EXECUTE format('DELETE FROM %s WHERE id = $1', records) USING id;
END
$$;

-- For migrations: gives each role the privileges on a new table that it has on the records.
CREATE PROCEDURE idempotency_grant_like_records(new_table regclass) LANGUAGE plpgsql AS $$
DECLARE
    held record;
BEGIN
    FOR held IN
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl)
        WHERE oid = 'idempotency_records'::regclass
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', held.privilege_type, new_table, held.role);
    END LOOP;
END
$$;
