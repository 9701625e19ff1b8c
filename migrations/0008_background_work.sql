-- These tables let all the proxies on a database share their background work. Both are unlogged:
-- they are written several times a second, and the proxies refill them if a crash empties them.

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

CALL idempotency_grant_like_records('idempotency_scans');
CALL idempotency_grant_like_records('idempotency_probe_queue');
