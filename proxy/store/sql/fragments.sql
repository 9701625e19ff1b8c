-- Pieces of SQL that several statements share. A statement writes {name} to include one, and must
-- call idempotency_records `r`. clock.py explains the :clock_ parameters.

-- name: steady_now
-- now(), capped at a second past what the proxy expects, in case the clock has just jumped ahead.
least(now(), to_timestamp(:clock_predicted::float8 + 1))

-- name: margin
-- The index of r's margin, which is how far the clock has jumped ahead since r was claimed.
width_bucket(date_part('epoch', r.claimed_at), :clock_claims::float8[])

-- name: now
-- The time against which r's deadline and expiry are read.
({steady_now} - make_interval(
    secs => (:clock_margins::float8[])[1 + {margin}]
))

-- name: lease_now
-- The time against which r's lease is read. Only the jumps since its last renewal count.
({steady_now} - make_interval(secs => (:clock_margins::float8[])[1 + greatest(
    {margin}, width_bucket(date_part('epoch', r.lease_until), :clock_leases::float8[])
)]))

-- name: state
-- The record's state now, by the names in proxy/core/transitions.py.
CASE
    WHEN r.expires_at <= {now} THEN 'expired'
    WHEN r.state = 'in_flight' AND r.lease_until <= {lease_now} THEN 'lapsed'
    ELSE r.state
END

-- name: is_doubtful
{state} IN ('lapsed', 'in_doubt')

-- name: is_owned
-- The attempt's owner may still end it: the record is in flight or lapsed, and has not expired.
r.state = 'in_flight' AND (r.expires_at <= {now}) IS NOT TRUE

-- name: is_paused
-- The database may lack commits that workers have yet to put back. See pause.py.
(SELECT idempotency_epoch() IS DISTINCT FROM :clock_epoch::text)

-- name: durably
-- Every write that must survive a crash joins this. The function makes the commit synchronous and
-- returns now(), which is kept from falling behind if the clock has just jumped back.
clock AS MATERIALIZED (
    SELECT greatest(idempotency_durable_now(), to_timestamp(:clock_predicted::float8 - 1)) AS now
)

-- name: record
-- The columns of a Record. A large response is read separately, so that no batch waits for it.
r.id, {state} AS state, r.attempt::text, r.attempts, r.owner, r.fingerprint, r.terms,
date_part('epoch', {now} - coalesce(r.completed_at, r.claimed_at)) AS age_s,
r.status, octet_length(r.answer) AS answer_size,
CASE WHEN octet_length(r.answer) <= 16384 THEN r.answer END AS answer, r.caller

-- name: no_record
-- Nulls for all the columns of {record}. Pause.sift takes such a row as the sign of a pause.
NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL

-- name: claims
-- A batch of claims, as the columns of a SELECT. Each parameter is an array with one element for
-- each claim, and Postgres unnests them side by side.
unnest(:ids::bytea[]) AS id,
unnest(:attempt::uuid[]) AS attempt,
unnest(:key::text[]) AS key,
unnest(:path::text[]) AS path,
unnest(:origin::text[]) AS origin,
unnest(:owner::bytea[]) AS owner,
unnest(:fingerprint::bytea[]) AS fingerprint,
unnest(:remembered::bytea[]) AS remembered,
unnest(:route::text[]) AS route,
unnest(:method::text[]) AS method,
unnest(:terms::text[]) AS terms,
unnest(:keying::text[]) AS keying,
unnest(:caller::text[]) AS caller,
unnest(:request_digest::bytea[]) AS request_digest,
unnest(:search_tokens::text[]) AS search_tokens

-- name: claimed
-- The columns that {claims} fills.
id, attempt, key, path, origin, owner, fingerprint, remembered, route, method, terms, keying,
caller, request_digest, search_tokens

-- name: attempts
-- A batch of attempts, like {claims}. Nothing reads `position`. It makes the planner expect many
-- rows, and so choose a hash join. With a nested loop, a full batch costs four times the CPU.
unnest(:ids::bytea[]) AS id,
unnest(:attempt::uuid[]) AS attempt,
generate_series(1, cardinality(:ids)) AS position

-- name: is_fence
-- The row is a fence and not a record. See fences.sql.
r.terms = 'fence'
