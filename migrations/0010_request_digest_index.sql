-- A build that was interrupted leaves an invalid index behind.
DROP INDEX CONCURRENTLY IF EXISTS idempotency_records_request;

CREATE INDEX CONCURRENTLY idempotency_records_request ON idempotency_records (request_digest)
    WHERE request_digest IS NOT NULL;
