"""Migrations go forward only, each once, however many proxies start together."""

import asyncio
import contextlib
import hashlib
from pathlib import Path

import asyncpg
import pytest

from proxy.store import Store, schema
from proxy.store.database import Unavailable
from tests.rig import PATIENCE, eventually, sql

pytestmark = pytest.mark.one_server  # they need an empty database

# A database that has applied a file never reads it again. To change the schema, add a file.
RELEASED = {
    "0001_records.sql": "595e999c1a920fbbda79600b1e50fab688087f38252060c0a362ad7dd6435098",
    "0002_callers.sql": "0bdd89ea88a48464f8e0d4ef5d641c9e0e67b8fd43100728ba1ff96bf698745c",
    "0003_keyings.sql": "c679ef70766a789702c47ceef11e08d62c4d1ae17ccd44567ddc378162635257",
    "0004_doubts.sql": "09e0f197fe742b44df5899e111b90a70777a86f505c66096a2167507ca096fd1",
    "0005_clock.sql": "7e8e73c543c2c98489d8365085f1ce93e9d7a5e52202e20910a4910ae2495b87",
}

SCHEMA = Path(schema.__file__).parent / "sql" / "schema.sql"
DESCRIBE = """
WITH tables AS (
    SELECT * FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'
)
SELECT concat_ws(' ', relname, relpersistence, reloptions) FROM tables
UNION ALL
SELECT concat_ws(' ', table_name, column_name, udt_name, 'nullable:', is_nullable, column_default)
FROM information_schema.columns WHERE table_schema = 'public'
UNION ALL
SELECT relname || ' ' || pg_get_constraintdef(c.oid)
FROM pg_constraint AS c JOIN tables ON tables.oid = conrelid
UNION ALL
SELECT pg_get_triggerdef(t.oid) FROM pg_trigger AS t JOIN tables ON tables.oid = tgrelid
UNION ALL
SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
UNION ALL
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace"""


@pytest.fixture
async def database(database_url):
    with contextlib.closing(Store(database_url, timeout_s=PATIENCE, lease_s=1)) as database:
        yield database


def test_a_released_migration_never_changes():
    texts = {file.name: file.read_text(encoding="utf-8") for file in schema.shipped()}
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
    assert digests.items() >= RELEASED.items()


async def test_schema_sql_is_what_the_migrations_make(database, database_url):
    await database.schema.migrate()
    migrated = {line for (line,) in await sql(database_url, DESCRIBE)}
    connection = await asyncpg.connect(database_url)
    try:
        await connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        await connection.execute(SCHEMA.read_text(encoding="utf-8"))
    finally:
        await connection.close()
    described = {line for (line,) in await sql(database_url, DESCRIBE)}
    assert "idempotency_records PRIMARY KEY (id)" in migrated
    assert described == migrated, (
        f"After adding a migration, make the same change by hand in {SCHEMA}.\n"
        f"Add: {sorted(migrated - described)}\nRemove: {sorted(described - migrated)}"
    )


async def test_of_many_at_once_one_migrates(database_url):
    databases = [Store(database_url, timeout_s=PATIENCE, lease_s=1) for _ in range(8)]
    applied = await asyncio.gather(*(each.schema.migrate() for each in databases))
    for database in databases:
        database.close()
    assert sorted(name for names in applied for name in names) == [f.stem for f in schema.shipped()]


async def test_waiting_for_a_migration_keeps_no_transaction_open(database, database_url):
    """An index that is built concurrently waits for open transactions, and so would never end."""
    between_tries = """SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND state = 'idle' AND query = 'ROLLBACK'"""

    async def take_the_lock():
        async with database._database.exclusive():
            pass

    async with database._database.exclusive():
        waiting = asyncio.create_task(take_the_lock())
        await eventually(lambda: sql(database_url, between_tries))
        assert not waiting.done()
    await waiting


async def test_an_upgrade_applies_what_is_new_and_the_older_release_still_starts(database, release):
    await database.schema.migrate()
    newer = release / "9000_note.sql"
    newer.write_text("ALTER TABLE idempotency_records ADD note text")
    assert await database.schema.migrate() == ["9000_note"]
    newer.unlink()
    assert await database.schema.migrate() == []


async def test_a_migration_that_fails_leaves_nothing(database, database_url, release):
    (release / "9000_broken.sql").write_text("CREATE TABLE half (n int); SELECT 1 / 0")
    with pytest.raises(Unavailable, match="division by zero"):
        await database.schema.migrate()
    assert await sql(database_url, "SELECT FROM pg_tables WHERE schemaname = 'public'") == []


async def test_a_proxy_that_may_not_migrate_says_what_to_run(start):
    proxy = await start(database={"migrate": False}, ready=False)
    assert await proxy.ended() == 1
    assert "idempotency-proxy migrate" in proxy.log
    assert (await proxy.cli("migrate")).returncode == 0
    await proxy.start()
    assert (await proxy.pay("key")).status == 201
