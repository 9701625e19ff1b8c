-- What operators read. Postgres plans each statement once for all values, so each index has its own
-- statement. Those that scan an index return at most :limit rows, with each position as `at`.

-- name: scan_open
-- Oldest first. The index has only the time, and all claims of one batch share theirs. So the inner
-- query takes whole groups of equal times in the index's order (WITH TIES), and only those are sorted
-- by id. A search for a remembered value skips the unencrypted rows (first byte 0) that lack the
-- text. Encrypted rows are all returned, because only the proxy can read them.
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
) AS chunk
ORDER BY claimed_at, id
LIMIT :limit;

-- name: scan_expiring
-- The last to expire first, which among records of one ttl is the newest first. Rows that expire more
-- than 4,000 years from now are fences, which are not records.
SELECT * FROM (
    SELECT expires_at AS at, id, {state} AS state, route, claimed_at
    FROM idempotency_records AS r
    WHERE expires_at > now() AND expires_at <= least(:at, now() + interval '4000 years')
        AND (expires_at < :at OR id > :after_id)
    ORDER BY expires_at DESC
    FETCH FIRST :limit ROWS WITH TIES
) AS chunk
ORDER BY at DESC, id
LIMIT :limit;

-- name: scan_key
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
    doubt_reason, probes, probed_at, probe_result, reopened_at, late_status,
    {state} = 'completed' AND completed_by IS NOT NULL AS can_reopen
FROM idempotency_records AS r
WHERE id = ANY (:ids) AND NOT {is_fence};

-- name: audit
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced
FROM idempotency_audit
WHERE (at, entry) < (:at, :entry)
ORDER BY at DESC, entry DESC
LIMIT :limit;

-- name: audit_of_key
-- There is no ORDER BY, because it could lead the planner to read the whole trail by its time index.
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced
FROM idempotency_audit
WHERE record_id BETWEEN :first AND :last AND key = :key;

-- name: decisions_on
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced
FROM idempotency_audit
WHERE record_id = ANY (:ids) AND action IN ('release', 'complete', 'reopen');
