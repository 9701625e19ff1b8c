-- A build that was interrupted leaves an invalid index behind.
DROP INDEX CONCURRENTLY IF EXISTS idempotency_records_search;

-- A route with no `remember` adds no entry. With fastupdate, a payment would now and then have to
-- wait while it merged the pending entries of thousands of others.
CREATE INDEX CONCURRENTLY idempotency_records_search ON idempotency_records
    USING gin (string_to_array(search_tokens, ' ')) WITH (fastupdate = off)
    WHERE search_tokens IS NOT NULL;

DROP INDEX CONCURRENTLY IF EXISTS idempotency_records_without_tokens;

-- The open records of earlier releases, which a search must read one by one. No new record enters.
CREATE INDEX CONCURRENTLY idempotency_records_without_tokens ON idempotency_records (claimed_at)
    WHERE search_tokens IS NULL AND remembered IS NOT NULL AND state <> 'completed';
