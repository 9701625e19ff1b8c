-- Release 1 noted only in the audit trail that a probe or an operator had completed a record.
-- Such a record can be reopened, so it now says so itself, as those of later releases do.

-- Do not hold some rows for long while waiting for others. This gives way, to try again.
SET LOCAL lock_timeout = '1s';

-- The array makes Postgres find the records by their primary key, and not read them all. The join
-- is on the column that both tables are distributed by, so Citus runs it on each shard.
UPDATE idempotency_records AS r SET completed_by = a.actor
FROM idempotency_audit AS a
WHERE r.id = ANY (ARRAY(SELECT record_id FROM idempotency_audit WHERE action = 'complete'))
    AND a.record_id = r.id AND a.attempt = r.attempt AND a.action = 'complete'
    AND r.state = 'completed' AND r.completed_by IS NULL
    AND (r.reopened_at IS NULL OR a.at > r.reopened_at);
