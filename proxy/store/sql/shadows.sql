-- What shadow mode writes, for requests that it forwarded with no claim.

-- name: add_completed_if_absent
WITH {durably},
batch AS (
    SELECT {claims},
        unnest(:ttl_s::float8[]) AS ttl_s,
        unnest(:status::smallint[]) AS status,
        unnest(:answer::bytea[]) AS answer
)
INSERT INTO idempotency_records (
    {claimed}, state, status, answer,
    claimed_at, deadline_at, lease_until, completed_at, expires_at
)
SELECT {claimed}, 'completed', status, answer,
    clock.now, clock.now, clock.now, clock.now, clock.now + make_interval(secs => ttl_s)
FROM clock, batch
ON CONFLICT (id) DO NOTHING;

-- name: note_doubt
INSERT INTO idempotency_shadow_doubts AS noted (
    id, owner, fingerprint, terms, noted_at, expires_at
)
VALUES (:id, :owner, :fingerprint, :terms, now(), now() + make_interval(secs => :ttl_s))
ON CONFLICT (id) DO UPDATE
SET owner = excluded.owner, fingerprint = excluded.fingerprint, terms = excluded.terms,
    noted_at = excluded.noted_at, expires_at = excluded.expires_at
WHERE noted.expires_at <= excluded.noted_at;

-- name: read_doubts
SELECT id, 'in_doubt' AS state, '' AS attempt, 1 AS attempts, owner, fingerprint, terms,
    date_part('epoch', now() - noted_at) AS age_s,
    NULL AS status, NULL AS answer_size, NULL AS answer, NULL AS caller
FROM idempotency_shadow_doubts
WHERE id = ANY (:ids) AND expires_at > now();
