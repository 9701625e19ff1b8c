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

CALL idempotency_grant_like_records('idempotency_epochs');
CALL idempotency_grant_like_records('idempotency_losses');

-- A database that is created in this transaction needs no pause. Any other may be an old backup.
INSERT INTO idempotency_epochs (node, epoch, paused_at)
SELECT 0, idempotency_epoch(), nullif(now(), min(applied_at)) FROM idempotency_migrations;
