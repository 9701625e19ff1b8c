-- What operators read. Plans are generic, so each way through the table has its own statement.
-- Those that walk an index return a record's position as `at`, and at most :limit rows.

-- name: walk_open
-- Oldest first. The index knows nothing of ids, and the rows of a batch share their time: WITH TIES
-- keeps the inner order the index's own, so that no plan sorts all that is open. A search
-- leaves out the rows that cannot be the one; only the proxy can look into sealed values.
SELECT * FROM (
    SELECT claimed_at AS at, id, {state} AS state, route, claimed_at, attempt::text,
        CASE WHEN :text::bytea IS NOT NULL THEN remembered END AS remembered
    FROM idempotency_records AS r
    WHERE completed_at IS NULL AND claimed_at >= :at AND (claimed_at > :at OR id > :after_id)
        AND claimed_at <= :until
        AND (:attempt::uuid IS NULL OR attempt = :attempt)
        AND (:text IS NULL OR substr(remembered, 1, 1) <> '\x00'::bytea
            OR position(:text IN remembered) > 0)
    ORDER BY claimed_at
    FETCH FIRST :limit ROWS WITH TIES
) AS stretch
ORDER BY claimed_at, id
LIMIT :limit;

-- name: walk_expiring
-- The last to expire first, which among records of one ttl is the newest first. Beyond 4,000 years
-- there are only fences.
SELECT * FROM (
    SELECT expires_at AS at, id, {state} AS state, route, claimed_at
    FROM idempotency_records AS r
    WHERE expires_at > now() AND expires_at <= least(:at, now() + interval '4000 years')
        AND (expires_at < :at OR id > :after_id)
    ORDER BY expires_at DESC
    FETCH FIRST :limit ROWS WITH TIES
) AS stretch
ORDER BY at DESC, id
LIMIT :limit;

-- name: walk_key
-- An id starts with a digest of its key, so one key's records are neighbours in the primary key.
SELECT claimed_at AS at, id, {state} AS state, route, claimed_at, attempt::text, remembered
FROM idempotency_records AS r
WHERE id > greatest(:first::bytea, :after_id::bytea) AND id <= :last AND key = :key
ORDER BY id
LIMIT :limit;

-- name: read
SELECT id, attempt::text, attempts, {state} AS state,
    key, route, method, path, terms, remembered, status, answer IS NOT NULL AS has_answer,
    claimed_at, deadline_at, deadline_at <= {now} AS is_past_deadline,
    lease_until, completed_at, expires_at,
    doubt_reason, probes, probed_at, probe_result, reopened_at, late_status
FROM idempotency_records AS r
WHERE id = ANY (:ids) AND NOT {is_fence};

-- name: audit
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced
FROM idempotency_audit
WHERE (at, entry) < (:at, :entry)
ORDER BY at DESC, entry DESC
LIMIT :limit;

-- name: audit_of_key
-- In no order, which could tempt the planner to read the whole trail by its time.
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced
FROM idempotency_audit
WHERE record_id BETWEEN :first AND :last AND key = :key;

-- name: decisions_on
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced
FROM idempotency_audit
WHERE record_id = ANY (:ids) AND action IN ('release', 'complete', 'reopen');
