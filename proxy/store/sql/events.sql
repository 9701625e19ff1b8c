-- The queue of events for `notify`. No statement runs when a lease lapses or a record expires, so
-- scans find those changes by comparing the records with the doubts that have been announced.

-- name: unannounced
-- Reads the :newest open records, or all if that is null. One that has expired was in doubt first.
SELECT count(*) AS rows_read, (array_agg(id) FILTER (WHERE is_wanted))[1 : :limit] AS found
FROM (
    SELECT r.id, {state} <> 'in_flight' AND (
        r.counted IS DISTINCT FROM r.attempt
        OR :has_receivers AND r.announced IS DISTINCT FROM r.attempt
    ) AS is_wanted
    FROM idempotency_records AS r
    WHERE r.completed_at IS NULL
    ORDER BY r.claimed_at DESC
    LIMIT :newest::bigint
) AS scanned;

-- name: mark_counted
-- Of all the proxies that see a new doubt, one gets its row and counts it. This mark is apart from
-- `announced`, so that a proxy with no receivers takes no event away from one that has some.
WITH {durably}
UPDATE idempotency_records AS r SET counted = r.attempt
FROM clock
WHERE r.id = ANY (:ids) AND r.counted IS DISTINCT FROM r.attempt
    AND r.state <> 'completed' AND {state} <> 'in_flight'
RETURNING r.route;

-- name: announce
-- The mark on the record makes it happen once, whoever else tries.
WITH {durably},
marked AS (
    UPDATE idempotency_records AS r SET announced = r.attempt
    FROM clock
    WHERE r.id = ANY (:ids) AND r.announced IS DISTINCT FROM r.attempt
        AND r.state <> 'completed' AND {state} <> 'in_flight'
    RETURNING r.id, r.attempt, r.attempts, r.key, r.route, r.remembered, r.reopened_at,
        now() - ({now} - r.lease_until) AS opened_at, r.expires_at,
        CASE WHEN r.reopened_at IS NOT NULL THEN 'a completion was taken back'
            ELSE coalesce(r.doubt_reason, 'the proxy that held the request fell silent')
        END AS reason
),
kept AS (
    INSERT INTO idempotency_announced (
        record_id, doubt, attempt, attempts, key, route, remembered,
        opened_at, reopened_at, expires_at
    )
    SELECT id, gen_random_uuid(), attempt, attempts, key, route, remembered,
        opened_at, reopened_at, expires_at
    FROM marked
)
INSERT INTO idempotency_events (
    record_id, event, receiver, type, at, due_at, attempt, key, route, remembered, reason
)
SELECT id, gen_random_uuid(), unnest(:receivers::text[]), 'doubt.opened', opened_at, now(),
    attempt, key, route, remembered, reason
FROM marked;

-- name: compare
-- One page of the announced doubts: how long it is, where it ends, and those that are over.
SELECT count(*) AS examined, max(encode(record_id, 'hex') COLLATE "C") AS last,
    array_agg(record_id) FILTER (WHERE is_over) AS over
FROM (
    SELECT d.record_id, d.action IS NULL AND (
        SELECT r.attempt = d.attempt AND r.reopened_at IS NOT DISTINCT FROM d.reopened_at
            AND {is_doubtful}
        FROM idempotency_records AS r WHERE r.id = d.record_id
    ) IS NOT TRUE AS is_over
    FROM idempotency_announced AS d
    WHERE d.record_id > :after
    ORDER BY d.record_id
    LIMIT :limit
) AS stretch;

-- name: settle_if_over
-- Works out how a doubt ended when no decision recorded it. If its lease was renewed, the record's
-- mark is cleared, because the lease may lapse again.
WITH {durably},
seen AS MATERIALIZED (
    SELECT d.record_id, d.doubt, coalesce(a.actor, 'proxy') AS actor,
        CASE WHEN r.attempt = d.attempt AND r.reopened_at IS NOT DISTINCT FROM d.reopened_at
            THEN r.status
        END AS status,
        CASE
            WHEN a.action IS NOT NULL THEN a.action
            WHEN r.attempt = d.attempt AND r.state = 'completed' THEN 'complete'
            WHEN r.attempt = d.attempt AND {state} = 'in_flight' THEN 'resume'
            WHEN r.attempts > d.attempts THEN 'retry'
            WHEN r.attempt = d.attempt OR d.expires_at <= clock.now THEN 'expire'
            ELSE 'release'
        END AS action
    FROM clock, idempotency_announced AS d
    LEFT JOIN idempotency_records AS r ON r.id = d.record_id
    LEFT JOIN idempotency_audit AS a ON a.record_id = d.record_id AND a.attempt = d.attempt
        AND a.action IN ('complete', 'release') AND a.at >= d.opened_at
    WHERE d.record_id = ANY (:ids) AND d.action IS NULL AND (
        r.attempt = d.attempt AND r.reopened_at IS NOT DISTINCT FROM d.reopened_at AND {is_doubtful}
    ) IS NOT TRUE
),
closed AS (
    UPDATE idempotency_announced AS d
    SET settled_at = now(), action = s.action, actor = s.actor, status = s.status
    FROM seen AS s
    WHERE d.record_id = ANY (:ids) AND d.record_id = s.record_id AND d.doubt = s.doubt
        AND d.action IS NULL
    RETURNING d.record_id, d.attempt, d.action
)
UPDATE idempotency_records AS r SET announced = NULL
FROM closed AS c
WHERE r.id = ANY (:ids) AND r.id = c.record_id AND r.attempt = c.attempt AND c.action = 'resume';

-- name: queue_settled
WITH {durably},
told AS (
    DELETE FROM idempotency_announced AS d USING clock
    WHERE d.action IS NOT NULL AND d.record_id = ANY (ARRAY(
        SELECT record_id FROM idempotency_announced WHERE settled_at IS NOT NULL
        ORDER BY settled_at LIMIT :limit
    ))
    RETURNING d.*
),
queued AS (
    INSERT INTO idempotency_events (
        record_id, event, receiver, type, at, due_at,
        attempt, key, route, remembered, action, status, actor
    )
    SELECT record_id, gen_random_uuid(), unnest(:receivers::text[]), 'doubt.settled', settled_at,
        now(), attempt, key, route, remembered, action, status, actor
    FROM told
)
SELECT count(*) FROM told;

-- name: due
SELECT record_id, event, due_at FROM idempotency_events
WHERE receiver = :receiver AND due_at <= now()
ORDER BY due_at
LIMIT :limit;

-- name: take
-- Moving due_at reserves the event for one proxy. The time is compared in a way that no index
-- serves, so that Postgres finds the rows by their primary key.
UPDATE idempotency_events AS e SET due_at = now() + make_interval(secs => :reserve_s)
WHERE e.record_id = ANY (:ids) AND e.event::text = ANY (:events) AND now() - e.due_at >= '0'
RETURNING e.record_id, e.event::text, e.type, e.at, e.attempt::text, e.key, e.route, e.remembered,
    e.action, e.status, e.actor, e.reason, date_part('epoch', now() - e.queued_at) AS age_s;

-- name: note_tries
-- A null wait says that it was delivered.
UPDATE idempotency_events AS e
SET due_at = now() + make_interval(secs => t.wait_s),
    delivered_at = CASE WHEN t.wait_s IS NULL THEN now() END,
    remembered = CASE WHEN t.wait_s IS NOT NULL THEN e.remembered END
FROM (
    SELECT unnest(:record_id::bytea[]) AS record_id, unnest(:event::uuid[]) AS event,
        unnest(:wait_s::float8[]) AS wait_s
) AS t
WHERE e.record_id = ANY (:ids) AND e.record_id = t.record_id AND e.event = t.event
    AND num_nulls(e.delivered_at) = 1;

-- name: count_pending
SELECT count(*) FROM idempotency_events WHERE receiver = ANY (:receivers) AND due_at IS NOT NULL;
