-- What operators read. Postgres plans each statement once for all values, so each index has its own
-- statement. Those that scan an index return at most :limit rows that follow the position
-- (:at, :after_id). Each row's own position is (at, id).

-- name: scan_open
-- Oldest first. The index has only the time, and all claims of one batch share theirs. So the inner
-- query takes whole groups of equal times in the index's order (WITH TIES), and only those are sorted
-- by id. A search for a remembered value skips the rows whose tokens show that they lack it.
SELECT * FROM (
    SELECT claimed_at AS at, id, {state} AS state, route, claimed_at, doubt_reason, reopened_at,
        CASE WHEN :tokens::text[] IS NOT NULL THEN remembered END AS remembered
    FROM idempotency_records AS r
    WHERE completed_at IS NULL AND claimed_at >= :at AND (claimed_at > :at OR id > :after_id)
        AND claimed_at <= :until
        AND (:tokens IS NULL OR remembered IS NOT NULL
            AND (string_to_array(search_tokens, ' ') && :tokens) IS NOT FALSE)
    ORDER BY claimed_at
    FETCH FIRST :limit ROWS WITH TIES
) AS chunk
ORDER BY claimed_at, id
LIMIT :limit;

-- name: scan_tokens
-- The records, in any state, that remember a value. Oldest first. The sessions discourage bitmap
-- scans, which a GIN index needs, but no more than the only other plan, a scan of the whole table.
-- The two then cost nearly the same, and under a LIMIT Postgres takes the one that starts sooner.
-- MATERIALIZED hides the LIMIT from that choice.
WITH found AS MATERIALIZED (
    SELECT claimed_at AS at, id, {state} AS state, route, claimed_at, remembered
    FROM idempotency_records AS r
    WHERE search_tokens IS NOT NULL AND string_to_array(search_tokens, ' ') && :tokens::text[]
        AND (claimed_at, id) > (:at, :after_id) AND claimed_at <= :until
)
SELECT * FROM found ORDER BY at, id LIMIT :limit;

-- name: scan_without_tokens
-- The open records that remember values and have no tokens, because an earlier release claimed them.
SELECT * FROM (
    SELECT claimed_at AS at, id, {state} AS state, route, claimed_at, remembered
    FROM idempotency_records AS r
    WHERE search_tokens IS NULL AND remembered IS NOT NULL AND r.state <> 'completed'
        AND claimed_at >= :at AND (claimed_at > :at OR id > :after_id) AND claimed_at <= :until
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
-- They are in the order of their ids alone, so the time in their position never changes.
SELECT :at::timestamptz AS at, id, {state} AS state, route, claimed_at, doubt_reason, reopened_at,
    remembered
FROM idempotency_records AS r
WHERE id > greatest(:first::bytea, :after_id::bytea) AND id <= :last AND key = :key
ORDER BY id
LIMIT :limit;

-- name: find_by_tokens
SELECT id FROM idempotency_records
WHERE search_tokens IS NOT NULL AND string_to_array(search_tokens, ' ') && :tokens::text[];

-- name: find_by_id_ranges
-- In each range of the primary key, the records that have the value as their key or their attempt.
-- OFFSET 0 makes Postgres look each range up, and not read the whole index to join it.
SELECT found.id, wanted.value
FROM unnest(:value::text[], :first::bytea[], :last::bytea[]) AS wanted (value, first, last),
    LATERAL (
        SELECT id FROM idempotency_records
        WHERE id BETWEEN wanted.first AND wanted.last AND wanted.value IN (key, attempt::text)
        OFFSET 0
    ) AS found;

-- name: find_open_by_attempts
SELECT id FROM idempotency_records WHERE completed_at IS NULL AND attempt = ANY (:attempts::uuid[]);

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
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced, status,
    reopened_at
FROM idempotency_audit
WHERE (at, entry) < (:at, :entry) AND at >= :since
ORDER BY at DESC, entry DESC
LIMIT :limit;

-- name: audit_of_key
-- There is no ORDER BY, because it could lead the planner to read the whole trail by its time index.
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced, status,
    reopened_at
FROM idempotency_audit
WHERE record_id BETWEEN :first AND :last AND key = :key;

-- name: audit_of_records
SELECT at, entry, record_id, attempt::text, actor, action, key, route, reason, forced, status,
    reopened_at
FROM idempotency_audit
WHERE record_id = ANY (:ids);

-- name: count_late_successes
SELECT count(*) FROM idempotency_audit
WHERE action = 'late_success' AND at > now() - make_interval(secs => :within_s);
