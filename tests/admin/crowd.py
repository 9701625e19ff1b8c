"""A table full of records and an audit trail to match, for the plan tests and the benchmark."""

from hashlib import md5
from uuid import UUID

from proxy.core.digests import key_prefix
from proxy.core.records import RecordPolicy
from tests.rig import sql

# Keys are key-1, key-2 and so on, and key-7 remembers the order A-7. Claims come in batches of 32
# that share a time, over 12 hours. The token is Vault's with no key, an HMAC written out by hand.
_RECORDS = r"""
INSERT INTO idempotency_records (
    id, attempt, state, key, route, method, path, terms, fingerprint, status, answer,
    claimed_at, deadline_at, lease_until, completed_at, expires_at, remembered, search_tokens
)
SELECT substr(sha256(key::bytea), 1, 8) || substr(sha256(('scope' || key)::bytea), 9),
    (left(md5(key), 24) || encode(substr(sha256(key::bytea), 1, 4), 'hex'))::uuid,
    CASE WHEN paid THEN 'completed' ELSE 'in_doubt' END, key,
    'payments', 'POST', '/payments', $3, sha256(''), CASE WHEN paid THEN 201 END,
    CASE WHEN paid THEN repeat('x', 200)::bytea END, at, at, at,
    CASE WHEN paid THEN at END, CASE WHEN paid THEN at + interval '1 day' END,
    '\x00'::bytea || format('{"order": "A-%s"}', n)::bytea,
    left(encode(sha256(
        decode(repeat('5c', 64), 'hex')
        || sha256(decode(repeat('36', 64), 'hex') || ('searchA-' || n)::bytea)
    ), 'hex'), 16)
FROM generate_series(1, $1::int) AS n, LATERAL (
    SELECT 'key-' || n, n % $2::int <> 0, now() - ($1 - n) / 32 * 32 * interval '12 h' / $1
) AS made (key, paid, at)
"""
_AUDIT = """
INSERT INTO idempotency_audit
SELECT id, gen_random_uuid(), claimed_at, attempt, 'probe', 'complete', key, route, 'found'
FROM idempotency_records WHERE key LIKE '%1'
"""


def attempt_of(key):
    return str(UUID(bytes=md5(key.encode()).digest()[:12] + key_prefix(key)[:4]))


async def fill(database_url, records, *, one_in_doubt_of):
    """A tenth of the records get an audit entry."""
    terms = RecordPolicy("canonical", (), 86400, 300, "hold").stored
    await sql(database_url, _RECORDS, records, one_in_doubt_of, terms)
    await sql(database_url, _AUDIT)
