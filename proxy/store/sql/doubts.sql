-- Finding the records that are in doubt, and sharing them out among the proxies to be probed.

-- name: count
SELECT count(*), coalesce(date_part('epoch', max({now} - r.lease_until)), 0)
FROM idempotency_records AS r
WHERE r.completed_at IS NULL AND {is_doubtful};

-- name: start_scan
-- Only one of the proxies that try gets is_ours. The others see the scan as not yet due, and lock
-- nothing. A set_at well in the future means that the database's clock has stepped back.
WITH started AS (
    INSERT INTO idempotency_scans AS s (name, due_at)
    SELECT :name::text, now() + make_interval(secs => :reserve_s)
    WHERE NOT EXISTS (
        SELECT FROM idempotency_scans
        WHERE name = :name AND now() BETWEEN set_at - interval '5 s' AND due_at
    )
    ON CONFLICT (name) DO UPDATE SET set_at = now(), due_at = excluded.due_at
    WHERE now() NOT BETWEEN s.set_at - interval '5 s' AND s.due_at
    RETURNING 1
)
SELECT EXISTS (SELECT FROM started) AS is_ours,
    coalesce(max(rows_read), 0) AS rows_read, coalesce(max(oldest_s), 0) AS oldest_s
FROM idempotency_scans WHERE name = :name;

-- name: finish_scan
-- A scan's name depends on the configuration, so this also forgets names that are no longer used.
WITH forgotten AS (
    DELETE FROM idempotency_scans WHERE due_at < now() - interval '1 day' AND name <> :name
)
UPDATE idempotency_scans
SET set_at = now(), due_at = now() + make_interval(secs => :pause_s),
    rows_read = :rows_read, oldest_s = :oldest_s
WHERE name = :name;

-- name: due
-- Reads the :newest open records, or all if that is null. Of those that are due for a probe, it
-- gives up to :limit that were never probed and as many that were, for each route name. A scan of
-- all of them chooses at random, so that records which no probe serves cannot hide the others.
-- A doubt that went to another backend than :upstream is due a little later, so that the proxies
-- of its own backend get it first. Otherwise a proxy that cannot decide it could take every turn.
WITH scanned AS MATERIALIZED (
    SELECT r.id, r.route, r.method, r.path, r.probes = 0 AS is_new, r.claimed_at,
        r.reopened_at IS NULL AND (r.probe_at IS NULL OR r.probe_at <= now()) AND {is_doubtful}
            AND (
                strpos(coalesce(r.origin, ''), '"upstream":"') = 0
                OR strpos(r.origin, '"upstream":"' || :upstream::text || '"') > 0
                OR now() - coalesce(r.probe_at, r.claimed_at) >= least(
                    greatest((now() - r.claimed_at) / 4, interval '2 s'), interval '5 min'
                )
            ) AS is_due
    FROM idempotency_records AS r
    WHERE r.completed_at IS NULL
    ORDER BY r.claimed_at DESC
    LIMIT :newest::bigint
)
SELECT (SELECT count(*) FROM scanned) AS rows_read,
    array_agg(ROW(NOT is_new, place, id, method, path)) AS due
FROM (
    SELECT *, row_number() OVER (
        PARTITION BY is_new, route COLLATE "C"
        ORDER BY CASE WHEN :newest::bigint IS NULL THEN random() END, claimed_at DESC
    ) AS place
    FROM scanned
    WHERE is_due
) AS ranked
WHERE place <= :limit;

-- name: replace_queues
-- This also drops what was queued for a configuration that no proxy runs any more.
WITH dropped AS (
    DELETE FROM idempotency_probe_queue
    WHERE queue = ANY (:queues) OR queued_at < now() - interval '1 hour'
)
INSERT INTO idempotency_probe_queue (queue, place, records)
SELECT queue, place, array_agg(record)
FROM unnest(:queue::text[], :place::integer[], :record::bytea[]) AS due (queue, place, record)
GROUP BY queue, place;

-- name: take_batches
-- The first batch of each queue. SKIP LOCKED gives proxies that ask together different batches.
DELETE FROM idempotency_probe_queue
WHERE ctid = ANY (ARRAY(
    SELECT head.ctid FROM unnest(:queues::text[]) AS wanted (name), LATERAL (
        SELECT ctid FROM idempotency_probe_queue WHERE queue = wanted.name
        ORDER BY place LIMIT 1 FOR UPDATE SKIP LOCKED
    ) AS head
))
RETURNING queue, records;

-- name: take_for_probe_if_doubtful
-- Moving probe_at reserves the record, so that only one proxy probes it. A waiting retry (:at_once)
-- skips the back-off, but never the short pause since the last probe.
WITH {durably}
UPDATE idempotency_records AS r
SET probed_at = clock.now, probe_at = clock.now + make_interval(secs => :reserve_s),
    probes = r.probes + 1
FROM clock
WHERE r.id = ANY (:ids) AND {is_doubtful} AND r.reopened_at IS NULL AND NOT {is_paused}
    AND (:at_once OR r.probe_at IS NULL OR r.probe_at <= clock.now)
    AND (r.probed_at IS NULL OR r.probed_at <= clock.now - make_interval(secs => :pause_s))
RETURNING r.id, r.attempt::text, r.attempts, r.key, r.method, r.path, r.remembered, r.origin,
    r.terms, date_part('epoch', {now} - r.deadline_at) AS past_deadline_s,
    r.claimed_at, r.late_status, r.request_digest;

-- name: rivals
-- Of two claims for one request, the later sees the earlier, and is given back without being sent.
SELECT r.state = 'completed' FROM idempotency_records AS r
WHERE r.request_digest = :request_digest AND r.id <> :own_id AND NOT {is_fence}
    AND {state} <> 'expired'
    AND (r.state = 'completed' OR r.late_status IS NOT NULL OR r.claimed_at < :claimed_at);

-- name: note_probes
UPDATE idempotency_records AS r
SET probe_result = n.result, probe_at = now() + make_interval(secs => n.again_in_s)
FROM (
    SELECT unnest(:record_id::bytea[]) AS id, unnest(:attempt::uuid[]) AS attempt,
        unnest(:result::text[]) AS result, unnest(:again_in_s::float8[]) AS again_in_s
) AS n
WHERE r.id = ANY (:ids) AND r.id = n.id AND r.attempt = n.attempt AND r.reopened_at IS NULL;

-- name: walk_paid
-- Reads one page of the expiry index, which orders records of one ttl by age. If the page is full,
-- its last row is returned even if it is not wanted, to say where the next page starts.
WITH stretch AS MATERIALIZED (
    SELECT r.id, r.attempt, r.attempts, r.key, r.method, r.path, r.remembered, r.origin, r.owner,
        r.expires_at, r.completed_at,
        r.completed_by IS NOT NULL OR r.doubt_reason IS NOT NULL AS was_in_doubt,
        (r.status BETWEEN 200 AND 299 OR r.status = :redirect::integer)
            AND r.route <> ALL (:other_routes) AS is_wanted
    FROM idempotency_records AS r
    WHERE r.expires_at > now()
        AND r.expires_at < coalesce(:before, now() + make_interval(secs => :before_s))
    ORDER BY r.expires_at DESC
    FETCH FIRST :limit ROWS WITH TIES
)
SELECT id, attempt::text, attempts, key, method, path, remembered, origin, owner, was_in_doubt,
    date_part('epoch', now() - completed_at) AS age_s, expires_at, is_wanted, is_end
FROM (
    (SELECT *, false AS is_end FROM stretch WHERE is_wanted LIMIT :limit)
    UNION ALL
    (SELECT *, true FROM stretch ORDER BY expires_at DESC OFFSET :limit - 1 LIMIT 1)
) AS chosen;

-- name: walk_unindexed
-- Reads one page of the expiry index, for the records whose remembered values have no search tokens.
SELECT count(*) >= :limit::bigint AS is_full, min(expires_at) AS end_at,
    array_agg(ROW(id, route, remembered)) FILTER (WHERE is_wanted) AS records
FROM (
    SELECT r.id, r.route, r.remembered, r.expires_at,
        r.state = 'completed' AND r.remembered IS NOT NULL AND r.search_tokens IS NULL AS is_wanted
    FROM idempotency_records AS r
    WHERE r.expires_at > now() AND r.expires_at < :before
    ORDER BY r.expires_at DESC
    FETCH FIRST (:limit::bigint) ROWS WITH TIES
) AS page;
