"""Release 1 said only in the audit trail who had completed a record. A migration copies that."""

from contextlib import closing

import asyncpg
import pytest

from proxy.store import Store, schema
from tests.rig import PATIENCE, citus, sql
from tests.rig.production import migrate
from tests.store.test_plans import GROW, ROWS

MIGRATION = schema.MIGRATIONS / "0006_completed_by.sql"
# Only the first of these was completed by its decision.
DECIDE = """
INSERT INTO idempotency_audit (record_id, entry, at, attempt, actor, action, key, route, reason)
SELECT id, attempt, now(), CASE WHEN key = '2' THEN md5(key)::uuid ELSE attempt END, 'ada',
    CASE WHEN key = '3' THEN 'erase' ELSE 'complete' END, key, route, ''
FROM idempotency_records WHERE key IN ('1', '2', '3', '4')"""
REOPEN = "UPDATE idempotency_records SET reopened_at = now() WHERE key = '4'"
DECIDED = "SELECT key, completed_by FROM idempotency_records WHERE completed_by IS NOT NULL"
ROWS_READ = """
SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
WHERE relname = 'idempotency_records'"""


async def add_records(url, count):
    await sql(url, GROW, count)
    for statement in (DECIDE, REOPEN, "ANALYZE"):
        await sql(url, statement)


async def test_it_fills_in_the_decided_records_and_reads_no_others(database_url):
    await migrate(database_url)
    await add_records(database_url, ROWS)
    connection = await asyncpg.connect(database_url)
    async with connection.transaction():
        await connection.execute(MIGRATION.read_text())
        assert 0 < await connection.fetchval(ROWS_READ) < 20
    await connection.close()
    assert list(map(tuple, await sql(database_url, DECIDED))) == [("1", "ada")]


async def test_it_runs_on_citus():
    if not citus.is_installed():
        pytest.skip(citus.MISSING)
    async with citus.Citus(workers=2, shards=4) as cluster:
        await add_records(cluster.url, 50)
        await sql(cluster.url, "DELETE FROM idempotency_migrations WHERE name = $1", MIGRATION.stem)
        with closing(Store(cluster.url, timeout_s=PATIENCE, lease_s=30)) as store:
            assert await store.schema.migrate() == [MIGRATION.stem]
        assert list(map(tuple, await sql(cluster.url, DECIDED))) == [("1", "ada")]
