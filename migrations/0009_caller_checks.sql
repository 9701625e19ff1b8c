-- Every payment would queue behind a change that waits for its lock. This gives way, to try again.
SET LOCAL lock_timeout = '1s';

-- Both are null in the records of earlier releases.
ALTER TABLE idempotency_records
    ADD COLUMN caller text,           -- digests of the headers that a retry must repeat
    ADD COLUMN request_digest bytea;  -- of the key, the request and the account
