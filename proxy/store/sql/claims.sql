-- Claiming keys and reading records. Batches arrive sorted by id, so that two cannot deadlock.

-- name: claim_or_read
-- A winner's row has a null state, and the time of its claim in place of an age. DO NOTHING locks no
-- losing row and writes no WAL for it, so a replay writes nothing. A row that changed during the
-- statement may be neither found nor won, and must then be tried again. If an id returns both an old
-- row and a winner's row, the claim won.
WITH {durably},
batch AS (
    SELECT {claims},
        unnest(:deadline_s::float8[]) AS deadline_s,
        unnest(:doubt_ttl_s::float8[]) AS doubt_ttl_s
),
won AS (
    INSERT INTO idempotency_records (
        {claimed}, state, claimed_at, deadline_at, lease_until, expires_at
    )
    SELECT {claimed}, 'in_flight', clock.now,
        clock.now + make_interval(secs => deadline_s),
        clock.now + make_interval(secs => :lease_s),
        clock.now + make_interval(secs => :lease_s + doubt_ttl_s)
    FROM clock, batch
    WHERE NOT {is_paused}
    ON CONFLICT (id) DO NOTHING
    RETURNING id, date_part('epoch', claimed_at) AS at
)
SELECT {record} FROM idempotency_records AS r
WHERE (SELECT count(*) FROM won) < cardinality(:ids) AND id = ANY (:ids)
UNION ALL
SELECT id, NULL, NULL, NULL, NULL, NULL, NULL, at, NULL, NULL, NULL, NULL FROM won
UNION ALL
SELECT {no_record} WHERE {is_paused};

-- name: read
SELECT {record} FROM idempotency_records AS r WHERE id = ANY (:ids)
UNION ALL
SELECT {no_record} WHERE {is_paused};

-- name: find_by_digest
-- For each range of digests, one live record other than the one that is asking. An asker that knows
-- a fence's schemes compares the records behind it by their own digests, so the fence is skipped.
-- A claim is returned even if it has expired, since its owner may be renewing it at this moment.
SELECT wanted.number, {record}
FROM unnest(:number::int[], :asker::bytea[], :marks::text[], :lowest::bytea[], :highest::bytea[])
        AS wanted (number, asker, marks, lowest, highest),
    LATERAL (
        SELECT * FROM idempotency_records AS r
        WHERE r.request_digest BETWEEN wanted.lowest AND wanted.highest
            AND r.id <> wanted.asker AND (r.state = 'in_flight' OR {state} <> 'expired')
            AND NOT (
                {is_fence} AND string_to_array(r.keying, ' ') <@ string_to_array(wanted.marks, ' ')
            )
        LIMIT 1
    ) AS r
UNION ALL
SELECT NULL, {no_record} WHERE {is_paused};

-- name: read_response
SELECT answer FROM idempotency_records WHERE id = :id AND attempt = :attempt;

-- name: delete_if_expired
WITH {durably}
DELETE FROM idempotency_records AS r USING clock WHERE id = ANY (:ids) AND {state} = 'expired';

-- name: take_over_if_doubtful
WITH {durably}
UPDATE idempotency_records AS r
SET state = 'in_flight', attempt = :attempt, attempts = attempts + 1, doubt_reason = NULL,
    deadline_at = clock.now + make_interval(secs => :deadline_s),
    lease_until = clock.now + make_interval(secs => :lease_s)
FROM clock
WHERE id = :id AND attempt = :doubtful_attempt AND {is_doubtful} AND r.reopened_at IS NULL
    AND claimed_at > {now} - make_interval(secs => :ttl_s) AND NOT {is_paused}
RETURNING date_part('epoch', claimed_at), date_part('epoch', clock.now), attempts, owner, keying;
