"""Citus's two operations that copy a whole table, under traffic.

They take no lock on the shards, so they lose what the proxies write during the copy. The new table
begins a new epoch, and the workers then put those claims back.
"""

import asyncio
import collections
import itertools

import pytest

from tests.rig import citus as rig_citus
from tests.rig import eventually, sql

pytestmark = pytest.mark.skipif(not rig_citus.is_installed(), reason=rig_citus.MISSING)

ALTER = """alter_distributed_table(
    'idempotency_records', shard_count => 6, cascade_to_colocated => {})"""


@pytest.mark.parametrize(
    "operation",
    [ALTER.format("true"), ALTER.format("false"), "undistribute_table('idempotency_records')"],
    ids=["alter", "alter the records alone", "undistribute"],
)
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
                await sql(citus.url, f"SELECT {operation}")
                await fifty_more()
            finally:
                is_over = True
        for key in paid:
            assert (await proxies[0].pay(key)).status in (201, 409)
        charges = collections.Counter(each.header("Idempotency-Key") for each in backend.ledger)
        assert set(charges.values()) == {1}
        for proxy in proxies:
            await proxy.stop()
