-- The route tables that the database remembers. :now is in seconds, by the clock less its steps.

-- name: read
-- The routes never change, so those that the proxy has read before are left out.
SELECT digest, CASE WHEN digest <> ALL (:known) THEN routes END AS routes, first_joined, joined,
    :now - date_part('epoch', seen_at) AS idle_s, needs,
    coalesce(check_at <= to_timestamp(:now), true) AS is_check_due
FROM idempotency_route_tables
ORDER BY joined DESC, digest;

-- name: join
INSERT INTO idempotency_route_tables (digest, routes, first_joined, joined, seen_at)
VALUES (:digest, :routes, :first_joined, :joined, to_timestamp(:now))
ON CONFLICT (digest) DO UPDATE
SET first_joined = excluded.first_joined, joined = excluded.joined, seen_at = excluded.seen_at,
    needs = NULL, check_at = NULL;

-- name: put_back
-- A row that is a day behind may have lapsed and then lost a join, so that join is repeated.
INSERT INTO idempotency_route_tables AS t (digest, routes, first_joined, joined, seen_at)
VALUES (:digest, :routes, :first_joined, :joined, to_timestamp(:seen_at))
ON CONFLICT (digest) DO UPDATE
SET seen_at = greatest(t.seen_at, excluded.seen_at),
    joined = CASE WHEN t.seen_at > excluded.seen_at - '24h'::interval THEN t.joined ELSE :joined END,
    needs = CASE WHEN t.seen_at > excluded.seen_at - '24h'::interval THEN t.needs END,
    check_at = CASE WHEN t.seen_at > excluded.seen_at - '24h'::interval THEN t.check_at END;

-- name: renew
WITH {durably}
UPDATE idempotency_route_tables SET seen_at = greatest(seen_at, to_timestamp(:now))
FROM clock
WHERE digest = ANY (:digests)
RETURNING digest;

-- name: forget_others
DELETE FROM idempotency_route_tables WHERE digest <> :digest;

-- name: take_check
-- Only one proxy gets the row back, and so only one reads through the records.
UPDATE idempotency_route_tables SET check_at = to_timestamp(:now::float8 + :reserve_s::float8)
WHERE digest = ANY (:digests) AND coalesce(check_at <= to_timestamp(:now), true)
RETURNING digest;

-- name: note_needs
-- A proxy that has joined with this table meanwhile has renewed it, which voids the check.
UPDATE idempotency_route_tables SET needs = :needs, check_at = to_timestamp(:check_at)
WHERE digest = :digest AND joined = :joined AND seen_at < to_timestamp(:idle_since);

-- name: retire
DELETE FROM idempotency_route_tables
WHERE digest = :digest AND joined = :joined AND seen_at < to_timestamp(:idle_since);

-- name: next_records
-- The records after id :after, grouped by all that decides which route table they need.
WITH piece AS MATERIALIZED (
    SELECT id, method, path, keying, expires_at, {state} <> 'expired' AND NOT {is_fence} AS is_live
    FROM idempotency_records AS r
    WHERE id > :after
    ORDER BY id
    LIMIT :limit
)
SELECT method, path, keying AS mark, is_live, count(*) AS records,
    date_part('epoch', max(coalesce(expires_at, 'infinity'))) AS expires_at,
    max(encode(id, 'hex') COLLATE "C") AS last_id
FROM piece
GROUP BY 1, 2, 3, 4;

-- name: open_doubts
SELECT method, path, keying AS mark, count(*) AS records
FROM idempotency_records AS r
WHERE r.completed_at IS NULL AND {is_doubtful}
GROUP BY 1, 2, 3;
