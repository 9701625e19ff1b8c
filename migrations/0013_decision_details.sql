-- Every payment would queue behind a change that waits for its lock. This gives way, to try again.
SET LOCAL lock_timeout = '1s';

-- The attempt whose doubt idempotency_doubts_opened_total has counted.
ALTER TABLE idempotency_records ADD COLUMN counted uuid;

-- Both are null in the entries of earlier releases.
ALTER TABLE idempotency_audit
    ADD COLUMN status smallint,          -- what a completion stored, or a late success returned
    ADD COLUMN reopened_at timestamptz;  -- the record's, before the decision
