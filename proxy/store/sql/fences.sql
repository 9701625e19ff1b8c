-- Fences share the records' table, and use its columns in their own way:
--
--   terms       'fence'. A proxy that cannot read a record's terms neither replays nor frees it.
--   attempt     changes at every write, so that a clean-up cannot undo a write that it did not see.
--   keying      the marks of the schemes that claimed the records behind the fence.
--   request_digest  that of the latest request, under the fence's own scheme. A retry with a new
--               credential has another id, and finds the fence by this.
--   answer      the ids of those records, end to end. Null once there are too many to list.
--   expires_at  when to check on those records, plus 5,000 years. So the fence never expires, and
--               the index on expiry finds the fences that are due with no index of their own.
--
-- The lease never lapses, so nobody takes a fence for a doubt, and `completed_at` keeps it out of
-- the index of open records.

-- name: place
-- Returns the ids that now hold a fence. A real record is left as it is. In a pause it returns nulls.
WITH {durably},
batch AS (
    SELECT unnest(:ids::bytea[]) AS id,
        unnest(:attempt::uuid[]) AS attempt,
        unnest(:behind::bytea[]) AS behind,
        unnest(:marks::text[]) AS marks,
        unnest(:request_digest::bytea[]) AS request_digest,
        unnest(:check_in_s::float8[]) AS check_in_s
)
INSERT INTO idempotency_records AS r (
    id, attempt, keying, answer, request_digest, terms, state, key, route, method, path, fingerprint,
    claimed_at, completed_at, deadline_at, lease_until, expires_at
)
SELECT id, attempt, marks, behind, request_digest, 'fence', 'in_flight', '', '', '', '', '',
    clock.now, clock.now, '9000-01-01Z', '9000-01-01Z',
    clock.now + make_interval(years => 5000, secs => check_in_s)
FROM clock, batch
ON CONFLICT (id) DO UPDATE
SET attempt = excluded.attempt,
    request_digest = excluded.request_digest,
    keying = CASE
        WHEN position(excluded.keying IN r.keying) > 0 THEN r.keying
        ELSE r.keying || ' ' || excluded.keying
    END,
    answer = CASE
        WHEN position(excluded.answer IN r.answer) > 0 THEN r.answer
        WHEN octet_length(r.answer) < :max_bytes THEN r.answer || excluded.answer
    END
WHERE {is_fence}
RETURNING CASE WHEN NOT {is_paused} THEN r.id END;

-- name: due
SELECT id FROM idempotency_records
WHERE expires_at BETWEEN now() + interval '4000 years' AND now() + interval '5000 years'
ORDER BY expires_at
LIMIT :limit;

-- name: read
SELECT id, attempt::text, keying AS marks, answer AS behind
FROM idempotency_records AS r
WHERE id = ANY (:ids) AND {is_fence};

-- name: time_left
-- Null for a record that only a decision can end. A claim counts until it has been deleted, since its
-- owner may be renewing it at this moment.
SELECT id, date_part('epoch', r.expires_at - {now}) AS left_s
FROM idempotency_records AS r
WHERE id = ANY (:ids) AND NOT {is_fence} AND (r.state = 'in_flight' OR {state} <> 'expired')
UNION ALL
SELECT NULL, NULL WHERE {is_paused};

-- name: remove
DELETE FROM idempotency_records AS r
USING unnest(:fence_id::bytea[], :attempt::uuid[]) AS seen (id, attempt)
WHERE r.id = ANY (:ids) AND r.id = seen.id AND r.attempt = seen.attempt AND {is_fence}
RETURNING r.id;

-- name: postpone
UPDATE idempotency_records AS r
SET expires_at = now() + make_interval(years => 5000, secs => later.check_in_s)
FROM unnest(:fence_id::bytea[], :check_in_s::float8[]) AS later (id, check_in_s)
WHERE r.id = ANY (:ids) AND r.id = later.id AND {is_fence};
