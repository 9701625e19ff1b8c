"""A table full of records and an audit trail to match, for the plan tests and the benchmark."""

from proxy.core.records import RecordPolicy
from tests.rig import sql

# Keys are key-1, key-2 and so on. Claims come in batches of 32 that share a time, over 12 hours.
_RECORDS = """
INSERT INTO idempotency_records (
    id, attempt, state, key, route, method, path, terms, fingerprint, status, answer,
    claimed_at, deadline_at, lease_until, completed_at, expires_at
)
SELECT substr(sha256(key::bytea), 1, 8) || substr(sha256(('scope' || key)::bytea), 9),
    gen_random_uuid(), CASE WHEN paid THEN 'completed' ELSE 'in_doubt' END, key,
    'payments', 'POST', '/payments', $3, sha256(''), CASE WHEN paid THEN 201 END,
    CASE WHEN paid THEN repeat('x', 200)::bytea END, at, at, at,
    CASE WHEN paid THEN at END, CASE WHEN paid THEN at + interval '1 day' END
FROM generate_series(1, $1::int) AS n, LATERAL (
    SELECT 'key-' || n, n % $2::int <> 0, now() - ($1 - n) / 32 * 32 * interval '12 h' / $1
) AS made (key, paid, at)
"""
_AUDIT = """
INSERT INTO idempotency_audit
SELECT id, gen_random_uuid(), claimed_at, attempt, 'probe', 'complete', key, route, 'found'
FROM idempotency_records WHERE key LIKE '%1'
"""


async def fill(database_url, records, *, one_in_doubt_of):
    """A tenth of the records get an audit entry."""
    terms = RecordPolicy("canonical", (), 86400, 300, "hold").stored
    await sql(database_url, _RECORDS, records, one_in_doubt_of, terms)
    await sql(database_url, _AUDIT)
