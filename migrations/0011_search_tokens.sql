-- Every payment would queue behind a change that waits for its lock. This gives way, to try again.
SET LOCAL lock_timeout = '1s';

-- A digest of each remembered value, with spaces between. Null in the records of earlier releases.
ALTER TABLE idempotency_records ADD COLUMN search_tokens text;
