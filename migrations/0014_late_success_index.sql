-- A build that was interrupted leaves an invalid index behind.
DROP INDEX CONCURRENTLY IF EXISTS idempotency_audit_late_successes;

-- Every open console counts the recent late successes each time that it refreshes.
CREATE INDEX CONCURRENTLY idempotency_audit_late_successes ON idempotency_audit (at)
    WHERE action = 'late_success';
