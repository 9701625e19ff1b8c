-- What an attempt's owner does to its record. Each statement checks the attempt's id, applies
-- whether or not the lease has lapsed, and returns the attempts that it changed.
--
-- `id = ANY (:ids)` repeats the join's condition. Without it, a plan that was cached while the
-- table was empty would go on reading the whole table.

-- name: renew_if_owned
WITH {durably},
batch AS (
    SELECT {attempts},
        unnest(:doubt_ttl_s::float8[]) AS doubt_ttl_s
)
UPDATE idempotency_records AS r
SET lease_until = clock.now + make_interval(secs => :lease_s),
    expires_at = clock.now + make_interval(secs => :lease_s + doubt_ttl_s)
FROM clock, batch
WHERE r.id = ANY (:ids) AND r.id = batch.id AND r.attempt = batch.attempt AND {is_owned}
RETURNING r.attempt::text;

-- name: complete_if_owned
WITH {durably},
batch AS (
    SELECT {attempts},
        unnest(:answer::bytea[]) AS answer,
        unnest(:status::smallint[]) AS status,
        unnest(:ttl_s::float8[]) AS ttl_s
)
UPDATE idempotency_records AS r
SET state = 'completed', status = batch.status, answer = batch.answer,
    completed_at = clock.now, expires_at = clock.now + make_interval(secs => ttl_s)
FROM clock, batch
WHERE r.id = ANY (:ids) AND r.id = batch.id AND r.attempt = batch.attempt AND {is_owned}
RETURNING r.attempt::text;

-- name: doubt_if_owned
WITH {durably},
batch AS (
    SELECT {attempts},
        unnest(:reason::text[]) AS reason,
        unnest(:doubt_ttl_s::float8[]) AS doubt_ttl_s
)
UPDATE idempotency_records AS r
SET state = 'in_doubt', doubt_reason = batch.reason,
    lease_until = clock.now, expires_at = clock.now + make_interval(secs => doubt_ttl_s)
FROM clock, batch
WHERE r.id = ANY (:ids) AND r.id = batch.id AND r.attempt = batch.attempt AND {is_owned}
RETURNING r.attempt::text;

-- name: release_if_owned
WITH {durably},
batch AS (SELECT {attempts})
DELETE FROM idempotency_records AS r
USING clock, batch
WHERE r.id = ANY (:ids) AND r.id = batch.id AND r.attempt = batch.attempt AND {is_owned}
RETURNING r.attempt::text;
