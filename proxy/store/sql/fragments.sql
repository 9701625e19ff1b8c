-- What many statements say, said once. Each statement calls idempotency_records `r`.

-- name: steady_now
-- now(), but for a step forward that nobody has noticed yet. See clock.py.
least(now(), to_timestamp(:clock_predicted::float8 + 1))

-- name: margin
-- Which of the margins is r's: the sum of the clock's steps since its claim.
width_bucket(date_part('epoch', r.claimed_at), :clock_claims::float8[])

-- name: now
-- The time against which r's deadline and expiry are read.
({steady_now} /* if stepped */ - make_interval(
    secs => (:clock_margins::float8[])[1 + {margin}]
) /* end */)

-- name: lease_now
-- And its lease, to which only the steps since its last renewal matter.
({steady_now} /* if stepped */ - make_interval(secs => (:clock_margins::float8[])[1 + greatest(
    {margin}, width_bucket(date_part('epoch', r.lease_until), :clock_leases::float8[])
)]) /* end */)

-- name: state
-- By the names in proxy/core/transitions.py.
CASE
    WHEN r.expires_at <= {now} THEN 'expired'
    WHEN r.state = 'in_flight' AND r.lease_until <= {lease_now} THEN 'lapsed'
    ELSE r.state
END

-- name: is_doubtful
{state} IN ('lapsed', 'in_doubt')

-- name: is_owned
-- In flight, or lapsed.
r.state = 'in_flight' AND (r.expires_at <= {now}) IS NOT TRUE

-- name: durably
-- Every write that the promise rests on joins this. A step back counts only once it is noticed.
clock AS MATERIALIZED (
    SELECT greatest(idempotency_durable_now(), to_timestamp(:clock_predicted::float8 - 1)) AS now
)

-- name: record
-- A Record. A large answer is left out, so that no batch waits for it.
r.id, {state} AS state, r.attempt::text, r.attempts, r.owner, r.fingerprint, r.terms,
date_part('epoch', {now} - coalesce(r.completed_at, r.claimed_at)) AS age_s,
r.status, octet_length(r.answer) AS answer_size,
CASE WHEN octet_length(r.answer) <= 16384 THEN r.answer END AS answer

-- name: claims
-- A batch of Claims, as columns of a SELECT.
each(:id::bytea) AS id, each(:attempt::uuid) AS attempt, each(:key::text) AS key,
each(:path::text) AS path, each(:origin::text) AS origin, each(:owner::bytea) AS owner,
each(:fingerprint::bytea) AS fingerprint, each(:remembered::bytea) AS remembered,
alike(:route::text) AS route, alike(:method::text) AS method, alike(:terms::text) AS terms,
alike(:keying::text) AS keying

-- name: claimed
-- The columns that {claims} fills.
id, attempt, key, path, origin, owner, fingerprint, remembered, route, method, terms, keying

-- name: is_fence
-- The row is no record. See fences.sql.
r.terms = 'fence'
