"""Many proxies on one database share the background work, and do not repeat it."""

import asyncio
import base64
import contextlib

import pytest

from proxy.store.doubts import BATCH_SIZE, NEWEST
from tests.rig import Cluster, answer, eventually, reset, sql
from tests.rig import citus as rig_citus
from tests.store.bouncer import bouncer
from tests.store.support import Store

PROBED = {"probe": {"path": "/status/{key}", "control": False}}
COPY_A_DOUBT = """
INSERT INTO idempotency_records (
    id, key, attempt, state, route, method, path, terms, fingerprint, origin,
    claimed_at, deadline_at, lease_until
)
SELECT sha256(int4send(n)), 'old-' || n, gen_random_uuid(), state, route, method, path, terms,
    fingerprint, origin, claimed_at - interval '1h', deadline_at, lease_until
FROM idempotency_records, generate_series(1, $1) AS n"""


async def open_doubts(proxy, backend, database_url, count):
    backend.script(reset)
    assert (await proxy.pay("model")).code == "upstream_failed"
    await sql(database_url, COPY_A_DOUBT, count - 1)


@contextlib.asynccontextmanager
async def stores(count, url, **options):
    async with contextlib.AsyncExitStack() as cleanup:
        yield [await cleanup.enter_async_context(Store(url, **options)) for _ in range(count)]


@pytest.mark.parametrize("pooler", [False, True])
async def test_one_proxy_runs_each_scan_and_no_two_get_the_same_batch(pooler):
    runs = []

    async def scan():
        runs.append(1)
        return 4_000_000

    async with Cluster(fsync="off") as cluster:
        route = bouncer(cluster) if pooler else contextlib.nullcontext(cluster.url)
        async with route as url, stores(8, url, pooler=pooler) as fleet:
            for expected in (1, 2):
                for _ in range(3):
                    scans = [each.doubts.run_scan("scan", scan, 0.01) for each in fleet]
                    results = await asyncio.gather(*scans)
                assert len(runs) == expected
                assert {each.rows_read for each in results} == {4_000_000}
                # The pause follows from the rows read, and not from the period alone.
                hurry = "UPDATE idempotency_scans SET due_at = now() WHERE due_at > now() + '100s'"
                await sql(cluster.url, hurry)

            # The database's clock steps back.
            await sql(
                cluster.url,
                "UPDATE idempotency_scans SET set_at = now() + '1h', due_at = now() + '2h'",
            )
            await fleet[0].doubts.run_scan("scan", scan, 0.01)
            assert len(runs) == 3

            ids = [b"%d" % number for number in range(8 * BATCH_SIZE)]
            await fleet[0].doubts.replace_queues({"a": [b"stale"], "b": [b"other"]})
            await fleet[0].doubts.replace_queues({"a": ids})
            taken = await asyncio.gather(*(each.doubts.take_batches(["a"]) for each in fleet))
            assert sorted(each for batch in taken for each in batch["a"]) == sorted(ids)
            assert await fleet[0].doubts.take_batches(["a", "b"]) == {"b": [b"other"]}


async def test_the_proxy_that_ran_a_scan_keeps_it_though_its_timer_fires_early(database_url):
    async def scan():
        return 0

    async with Store(database_url) as store:
        wait_s = (await store.doubts.run_scan("scan", scan, 60)).wait_s
        # A busy event loop ends a sleep up to a millisecond early.
        [[due_in_s]] = await sql(
            database_url, "SELECT date_part('epoch', due_at - set_at) FROM idempotency_scans"
        )
        assert 60 <= due_in_s < wait_s - 0.001


async def test_no_full_scan_runs_while_the_probes_server_is_down(start, backend, database_url):
    proxy = await start()
    await open_doubts(proxy, backend, database_url, 2000)
    backend.on("/status", answer(404))
    await proxy.reconfigure(defaults=PROBED)
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_probe_queue LIMIT 1"))
    backend.on("/status", answer(500))

    async def full_scan_is_overdue():
        """By the last run of the frequent scan, so that a slow proxy does not pass by chance."""
        query = """
            SELECT FROM idempotency_scans AS whole, idempotency_scans AS newest
            WHERE whole.name LIKE 'probes: all%' AND newest.name LIKE 'probes: newest%'
                AND newest.set_at > whole.due_at + '2 s'"""
        return await sql(database_url, query)

    await eventually(full_scan_is_overdue)
    backend.on("/status", answer(200, {"id": 1}))

    async def full_scan_has_run():
        return not await full_scan_is_overdue()

    await eventually(full_scan_has_run)


async def test_a_large_backlog_is_counted_once_and_does_not_delay_a_new_doubt(
    start, backend, database_url
):
    proxy = await start()
    await open_doubts(proxy, backend, database_url, 25_000)
    async with stores(2, database_url) as (first, second):
        assert (await first.doubts.find_due(BATCH_SIZE, NEWEST))[1] == NEWEST
        assert await first.events.find_opened(NEWEST) == NEWEST
        for store in first, second, first:
            assert (await store.doubts.count())[0] == 25_000
        await sql(database_url, "UPDATE idempotency_scans SET due_at = now() + '30m'")
        await sql(database_url, "DELETE FROM idempotency_records WHERE key = 'model'")
        assert (await second.doubts.count())[0] == 25_000
        await sql(database_url, "UPDATE idempotency_scans SET due_at = now()")
        assert (await second.doubts.count())[0] == 24_999

    backend.on("/status/new", answer(200, {"id": 1}))
    backend.on("/status", answer(500))
    await proxy.reconfigure(defaults=PROBED)
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_probe_queue LIMIT 1"))
    backend.script(reset)
    await proxy.pay("new")
    await eventually(lambda: proxy.logged("probe settled", key="new"))


async def test_every_proxy_works_on_a_backlog_and_each_doubt_is_probed_once(
    start, backend, database_url
):
    def probing(name):
        return {"probe": {"path": f"/status/{name}/{{key}}", "rate": 50, "control": False}}

    proxies = await asyncio.gather(*(start() for _ in range(3)))
    await open_doubts(proxies[0], backend, database_url, 5000)
    backend.on("/status", answer(200, {"id": 1}))
    await asyncio.gather(*(p.reconfigure(defaults=probing(n)) for n, p in enumerate(proxies)))

    def asked():
        return [each.path.split("/")[2:] for each in backend.received(method="GET")]

    await eventually(lambda: all(len(p.logged("probe settled")) > 2 * BATCH_SIZE for p in proxies))
    settled = {each["key"] for p in proxies for each in p.logged("probe settled")}
    keys = [key for _, key in asked() if key in settled]
    assert len(keys) == len(settled)


@pytest.mark.skipif(not rig_citus.is_installed(), reason=rig_citus.MISSING)
async def test_scans_reach_every_shard_of_citus(start, backend):
    secret = "whsec_" + base64.b64encode(b"s" * 32).decode()
    async with rig_citus.Citus(shards=4, fsync="off") as citus:
        proxy = await start(database={"url": citus.url})
        # Only the oldest are due, so it takes the full scan and the shared queue to find them.
        await open_doubts(proxy, backend, citus.url, 1)
        await sql(citus.url, COPY_A_DOUBT, 2 * NEWEST)
        await sql(citus.url, "UPDATE idempotency_records SET probe_at = now() + '1h'")
        oldest = "probe_at = NULL, claimed_at = now() - interval '1 day' WHERE key LIKE 'old-1_'"
        await sql(citus.url, f"UPDATE idempotency_records SET {oldest}")

        backend.on("/status", answer(200, {"id": 1}))
        backend.on("/hooks", answer(200))
        notify = [{"url": f"{backend.url}/hooks", "secret": secret, "events": "doubt.settled"}]
        await proxy.reconfigure(defaults=PROBED, notify=notify)
        await eventually(lambda: sum(each.path == "/hooks" for each in backend.ledger) == 10)
        assert len(proxy.logged("probe settled")) == 10

        async def all_are_announced():
            return not await sql(
                citus.url, "SELECT FROM idempotency_records WHERE announced IS NULL"
            )

        await eventually(all_are_announced)
        await proxy.stop()
