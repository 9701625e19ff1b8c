"""Statements that first ran on an empty table read only their own rows once it has grown."""

import contextlib

import pytest

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event
from tests.rig import Cluster, eventually, sql
from tests.store.bouncer import bouncer
from tests.store.support import Store, keys, new_claim, success

ROWS = 40_000
GROW = """
INSERT INTO idempotency_records (
    id, attempt, state, key, route, method, path, terms, fingerprint,
    claimed_at, deadline_at, lease_until, completed_at, expires_at
)
SELECT sha256(int4send(n)), gen_random_uuid(), 'completed', n, 'payments', 'POST', '/', '{}', '',
    now(), now(), now(), now(), now() + interval '1 day'
FROM generate_series(1, $1) AS n"""
ROWS_READ = """
SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid),
    n_tup_del
FROM pg_stat_user_tables AS t WHERE relname = 'idempotency_records'"""
SESSIONS = "SELECT FROM pg_stat_activity WHERE application_name = 'idempotency-proxy'"


async def run_every_statement(store, prefix):
    await store.pay_all(keys(prefix, 20))
    [record, *_] = await store.pay_all(keys(prefix, 20))
    await store.records.response_of(await store.records.read(record.id))
    await store.pay(f"{prefix} expired", ttl_s=0.0)
    await store.pay(f"{prefix} expired", ttl_s=0.0)
    assert await store.retention.sweep(500) == 1
    await store.shadow.add_completed(success(new_claim(f"{prefix} shadow")))
    freed, lost = await store.win(f"{prefix} freed"), await store.win(f"{prefix} lost")
    await store.attempts.renew([freed, lost])
    await store.attempts.end(AttemptResult(freed, Event.NO_EFFECT))
    await store.attempts.end(AttemptResult(lost, Event.LOSE_TRACK, "reset"))
    await store.doubts.count(30)
    assert await store.records.take_over(await store.records.read(lost.id), new_claim(lost.key))


@pytest.mark.parametrize("pooler", [False, True])
async def test_no_statement_scans_a_grown_table(pooler):
    async with Cluster(autovacuum="off", fsync="off") as cluster:
        route = bouncer(cluster) if pooler else contextlib.nullcontext(cluster.url)
        async with route as url, Store(url, pooler=pooler) as store:
            await sql(cluster.url, "VACUUM ANALYZE")  # the planner now knows it to be empty
            for number in range(6):  # Postgres may settle on a plan after five runs
                await run_every_statement(store, f"empty {number}")
            await sql(cluster.url, GROW, ROWS)
            await run_every_statement(store, "grown")
            await sql(cluster.url, "ANALYZE")
            await run_every_statement(store, "analysed")

        async def have_reported():  # a session reports its counts at the latest when it ends
            return not await sql(cluster.url, SESSIONS)

        await eventually(have_reported)
        [[read, deleted]] = await sql(cluster.url, ROWS_READ)
        assert deleted == 8 * 3
        assert 0 < read < ROWS
