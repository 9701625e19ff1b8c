-- Deleting expired records, old audit entries and old events. This only frees space.

-- name: sweep_expired
-- The condition is repeated outside the subquery, since the key may be claimed again meanwhile.
WITH {durably},
swept AS (
    DELETE FROM idempotency_records AS r USING clock
    WHERE id = ANY (ARRAY(
            SELECT id FROM idempotency_records WHERE expires_at <= now()
            ORDER BY expires_at LIMIT :limit
        ))
        AND {state} = 'expired'
    RETURNING 1
)
SELECT count(*) FROM swept;

-- name: sweep_shadow_doubts
DELETE FROM idempotency_shadow_doubts
WHERE expires_at <= now() AND id = ANY (ARRAY(
    SELECT id FROM idempotency_shadow_doubts WHERE expires_at <= now()
    ORDER BY expires_at LIMIT :limit
));

-- name: may_drop_audit
SELECT has_table_privilege('idempotency_audit', 'DELETE');

-- name: drop_audit
WITH dropped AS (
    DELETE FROM idempotency_audit AS a
    WHERE a.record_id = ANY (ARRAY(
            SELECT record_id FROM idempotency_audit
            WHERE at < now() - make_interval(secs => :age_s) ORDER BY at LIMIT :limit
        ))
        AND now() - a.at > make_interval(secs => :age_s)
    RETURNING 1
)
SELECT count(*) FROM dropped;

-- name: drop_delivered
WITH dropped AS (
    DELETE FROM idempotency_events AS e
    WHERE e.record_id = ANY (ARRAY(
            SELECT record_id FROM idempotency_events
            WHERE delivered_at < now() - make_interval(secs => :age_s)
            ORDER BY delivered_at LIMIT :limit
        ))
        AND now() - e.delivered_at > make_interval(secs => :age_s)
    RETURNING 1
)
SELECT count(*) FROM dropped;

-- name: drop_undelivered
-- This also deletes settled doubts whose event was never queued, because `notify` was removed.
WITH dropped AS (
    DELETE FROM idempotency_events AS e
    WHERE e.record_id = ANY (ARRAY(
            SELECT record_id FROM idempotency_events
            WHERE delivered_at IS NULL AND queued_at < now() - make_interval(secs => :age_s)
            LIMIT :limit
        ))
        AND num_nulls(e.delivered_at) = 1 AND now() - e.queued_at > make_interval(secs => :age_s)
    RETURNING 1
),
unqueued AS (
    DELETE FROM idempotency_announced AS d
    WHERE d.action IS NOT NULL AND d.record_id = ANY (ARRAY(
        SELECT record_id FROM idempotency_announced
        WHERE settled_at < now() - make_interval(secs => :age_s) ORDER BY settled_at LIMIT :limit
    ))
)
SELECT count(*) FROM dropped;
