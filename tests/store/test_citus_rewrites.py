"""Citus's two operations that copy a whole table, under traffic.

They take no lock on the shards, so they lose what the proxies write during the copy. The new table
begins a new epoch, and the workers then put those claims back.
"""

import asyncio
import collections
import contextlib
import itertools

import asyncpg
import pytest

from proxy.store import Unavailable
from proxy.store.errors import Contended
from tests.rig import citus as rig_citus
from tests.rig import eventually
from tests.store.support import Store, new_claim

pytestmark = pytest.mark.skipif(not rig_citus.is_installed(), reason=rig_citus.MISSING)

OPERATIONS = {
    "alter": lambda citus: citus.reshard(6),
    "alter the records alone": lambda citus: citus.reshard(6, cascade=False),
    "undistribute": lambda citus: citus.rewrite("SELECT undistribute_table('idempotency_records')"),
}


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_nobody_is_charged_twice(start, backend, operation):
    async with rig_citus.Citus(shards=4, fsync="off") as citus:
        proxies = [await start(database={"url": citus.url}) for _ in "ab"]
        numbers, paid, is_over = itertools.count(), [], False

        async def keep_paying(first, second):
            while not is_over:
                key = f"key-{next(numbers)}"
                if (await first.pay(key)).status == 201:
                    paid.append(key)
                await asyncio.sleep(0.02)
                for earlier in paid[-30::10]:
                    await second.pay(earlier)

        async def fifty_more():
            before = len(paid)
            await eventually(lambda: len(paid) > before + 50)

        async with asyncio.TaskGroup() as callers:
            for _ in range(2):
                callers.create_task(keep_paying(*proxies))
                callers.create_task(keep_paying(*reversed(proxies)))
            try:
                await fifty_more()
                await OPERATIONS[operation](citus)
                await fifty_more()
            finally:
                is_over = True
        for key in paid:
            assert (await proxies[0].pay(key)).status in (201, 409)
        charges = collections.Counter(each.header("Idempotency-Key") for each in backend.ledger)
        assert set(charges.values()) == {1}
        for proxy in proxies:
            await proxy.stop()


async def test_a_statement_with_an_old_map_finds_that_it_now_goes_to_the_coordinator():
    """An unexpected error in a job would end the worker, and with it the memory of its claims."""
    async with (
        rig_citus.Citus(workers=1, shards=2, fsync="off") as citus,
        Store(citus.url) as store,
    ):
        claim = await store.win("key")
        await OPERATIONS["undistribute"](citus)
        assert [each.id for each in await store.search.details([claim.id])] == [claim.id]


async def test_the_map_of_the_shards_is_never_read_in_part():
    """For some milliseconds after the commit, the table's name still leads to the old table."""
    async with rig_citus.Citus(shards=4, fsync="off") as citus, Store(citus.url) as store:
        maps, tables = set(), frozenset(store.database._placement.tables)

        async def reshard_often():
            for shards in (6, 4) * 4:
                await citus.reshard(shards)

        resharding = asyncio.create_task(reshard_often())
        while not resharding.done():
            with contextlib.suppress(Unavailable):
                await store.database.learn()
            placement = store.database._placement
            maps.add(placement and (len(placement.shards), frozenset(placement.tables)))
        await resharding
        assert maps <= {(4, tables), (6, tables)}


async def test_a_statement_gives_way_when_a_shard_is_locked():
    async with rig_citus.Citus(shards=1, fsync="off") as citus, Store(citus.url) as store:
        await store.pay("paid")
        [(shard, node)] = (await citus.shards()).items()
        rewriter = await asyncpg.connect(node.url)
        await rewriter.execute("SET citus.enable_manual_changes_to_shards = on")
        await rewriter.execute(f"BEGIN; LOCK idempotency_records_{shard}")
        with pytest.raises(Contended):
            await store.records._read([new_claim("paid").id])
        await rewriter.close()


async def test_a_migration_leaves_undistributed_records_as_they_are(release):
    async with rig_citus.Citus(workers=1, shards=2, fsync="off") as citus:
        await OPERATIONS["undistribute"](citus)
        (release / "9000_note.sql").write_text("ALTER TABLE idempotency_records ADD note text;")
        async with Store(citus.url) as store:
            assert "9000_note" in await store.schema.applied_migrations()
        assert await citus.shards() == {}
