"""Making millions of records by SQL, and weighing the table.

Each is a copy of a record that the proxy really wrote, with a key, id, attempt, answer and times
of its own. The proxy replays them, which shows that they are what it would have written.
"""

import asyncio
import os

from benchmarks.harness import payment, report
from benchmarks.harness.servers import execute
from proxy.core import digests
from tests.rig import sql

TABLE = "idempotency_records"
# The copies share one fingerprint, so their proxy must ignore the member in which bodies differ.
FIELDS = {"defaults": {"ignore": ["reference"]}}
WHILE_FILLING = {"wal_level": "minimal", "max_wal_senders": 0, "autovacuum": "off"}
_SCOPE = digests.scope_digest([("header:authorization", payment.CALLER)])
_UNIQUE = b"unique" + digests.scope_digest([])  # a UUID names one record for all callers
_MODEL_KEY = payment.KEY % (payment.STORED_SERIES, 0)

# Keys arrive in random order, which leaves the pages of a primary key about this full.
_GROWN_FILL_PERCENT = 70

_INDEXES = f"""
SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid), indisprimary
FROM pg_index WHERE indrelid = '{TABLE}'::regclass"""
_COLUMNS = f"""
SELECT attname FROM pg_attribute
WHERE attrelid = '{TABLE}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_WEIGHT = f"""
SELECT count(*) AS records, count(*) FILTER (WHERE expires_at <= now()) AS expired,
    pg_table_size('{TABLE}') AS table_bytes, pg_indexes_size('{TABLE}') AS index_bytes,
    pg_total_relation_size('{TABLE}') AS bytes
FROM {TABLE}"""
_ACTIVITY = f"""
SELECT n_tup_del AS swept, autovacuum_count AS vacuums
FROM pg_stat_user_tables WHERE relname = '{TABLE}'"""


async def weigh(url):
    [weight] = await sql(url, _WEIGHT)
    return dict(weight)


async def activity(url):
    [counts] = await sql(url, _ACTIVITY)
    return dict(counts)


async def with_model(stage):
    """The URL of a database that has its tables and a record to copy, and no proxy."""
    async with stage.for_a_while():
        proxy = await stage.proxy(**FIELDS)
        await stage.seed(proxy, 1)
    await keep_model(proxy.database_url)
    return proxy.database_url


async def keep_model(url):
    """Call it when the proxy has stored the first key of the stored series."""
    await execute(url, f"CREATE TABLE model AS SELECT * FROM {TABLE} WHERE key = '{_MODEL_KEY}'")


async def reset(url, count):
    """Leaves only `count` records to replay."""
    await execute(url, f"TRUNCATE {TABLE}; INSERT INTO {TABLE} {await _stored(url, count)}")


async def add_expiring(url, count, seconds):
    """Records that expire evenly over the next seconds, as work for the sweeper."""
    claimed = f"now() - interval '24 h' + n * interval '{seconds} s' / {count}"
    copies = await _copies(url, payment.new_series(), count, claimed)
    await execute(url, f"INSERT INTO {TABLE} {copies}")


async def fill(postgres, url, count):
    """Replaces the table's records. Quickest with `wal_level` minimal.

    One connection makes the rows and another loads them, through a pipe, because only COPY can
    write them frozen. Otherwise a vacuum would have to write the whole table a second time.
    """
    indexes, copies = await sql(url, _INDEXES), await _stored(url, count)
    for name, _, is_primary in indexes:
        drop = f"ALTER TABLE {TABLE} DROP CONSTRAINT" if is_primary else "DROP INDEX"
        await execute(url, f"{drop} {name}")
    pipe = postgres.folder / "rows"
    os.mkfifo(pipe)
    os.chown(pipe, postgres.folder.stat().st_uid, -1)
    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(_show_progress(url, count))
        tasks.create_task(execute(url, f"COPY ({copies}) TO '{pipe}' (FORMAT binary)"))
        await execute(url, f"TRUNCATE {TABLE}; COPY {TABLE} FROM '{pipe}' (FORMAT binary, FREEZE)")
        watching.cancel()
    for name, create, is_primary in indexes:
        report.note(f"  building {name}")
        if is_primary:
            create += f""" WITH (fillfactor = {_GROWN_FILL_PERCENT});
                ALTER INDEX {name} RESET (fillfactor);
                ALTER TABLE {TABLE} ADD PRIMARY KEY USING INDEX {name}"""
        await execute(url, f"SET maintenance_work_mem = '1GB'; {create}")
    await execute(url, f"VACUUM (ANALYZE) {TABLE}")


async def _stored(url, count):
    """Claimed over the last 23 hours, so that none expires during the run."""
    claimed = f"now() - interval '23 h' + n * (interval '23 h' / {count})"
    return await _copies(url, payment.STORED_SERIES, count, claimed)


async def _copies(url, series, count, claimed):
    prefix, split = (payment.KEY % (series, 0))[:-12], digests.KEY_PREFIX_BYTES
    own = {
        "id": f"""substr(sha256(made.key::bytea), 1, {split})
            || substr(sha256('\\x{_UNIQUE.hex()}'::bytea || made.key::bytea), {split + 1})""",
        "owner": f"""substr(sha256('owner'::bytea || '\\x{_SCOPE.hex()}'::bytea || made.key::bytea),
            1, length(model.owner))""",
        "key": "made.key",
        "attempt": "gen_random_uuid()",
        "answer": """overlay(answer PLACING made.key::bytea
            FROM (SELECT position(key::bytea IN answer) FROM model))""",
    }
    for time in ("claimed_at", "deadline_at", "lease_until", "completed_at", "expires_at"):
        own[time] = f"made.at + (SELECT {time} - claimed_at FROM model)"
    columns = [own.get(name, f"model.{name}") for (name,) in await sql(url, _COLUMNS)]
    return f"""
        SELECT {", ".join(columns)} FROM model, (
            SELECT '{prefix}' || lpad(to_hex(n), 12, '0') AS key, {claimed} AS at
            FROM (SELECT generate_series(0, {count - 1}) AS n) AS numbers OFFSET 0
        ) AS made"""


async def _show_progress(url, count):
    while True:
        await asyncio.sleep(5)
        [[done]] = await sql(url, "SELECT min(tuples_processed) FROM pg_stat_progress_copy")
        report.note(f"  filling: {done or 0:,} of {count:,}")
