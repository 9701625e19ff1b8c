"""A real coordinator and its workers. `pytest tests/store --citus` runs the other files there."""

import asyncio
import collections
import contextlib
import itertools
import random

import pytest

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.errors import SetupError
from proxy.store import Unavailable
from proxy.store.decisions import Decision
from proxy.store.search import AuditQuery
from tests import rig
from tests.rig import citus as rig_citus
from tests.rig import eventually, sql
from tests.rig.citus import Citus
from tests.store.support import ANSWER, Store, keys, new_claim, patiently, running_jobs_of, states

needs_citus = pytest.mark.skipif(not rig_citus.is_installed(), reason=rig_citus.MISSING)

NEXT_RELEASE = """
SET LOCAL lock_timeout = '1s';
ALTER TABLE idempotency_records ADD note text;
CREATE TABLE idempotency_notes (record_id bytea PRIMARY KEY);
CALL idempotency_grant_like_records('idempotency_notes');
CREATE FUNCTION idempotency_note() RETURNS text LANGUAGE sql AS $$SELECT 'noted'$$"""


async def assert_operators_and_probes_reach_every_shard(store):
    doubts = [await store.win(key) for key in keys("doubt", 20)]
    await asyncio.gather(
        *(store.attempts.end(AttemptResult(each, Event.LOSE_TRACK, "reset")) for each in doubts)
    )
    ids = [each.id for each in doubts]
    assert (await store.doubts.count())[0] == 20
    assert {each.id async for each in store.search.open_records(None)} == set(ids)
    assert {each.id for each in await store.search.details(ids)} == set(ids)
    assert len(await store.doubts.take_doubts(ids, at_once=True, pause_s=0, reserve_s=60)) == 20
    decisions = [Decision(each.id, each.attempt, "ann", "checked") for each in doubts]
    completions = [store.decisions.complete(each, ANSWER, 3600) for each in decisions[:10]]
    assert all(await asyncio.gather(*completions, *map(store.decisions.release, decisions[10:])))
    assert len((await store.search.list_audit(AuditQuery(), limit=50))[0]) == 20


@pytest.mark.one_server
async def test_without_the_extension_it_says_so(store):
    with pytest.raises(SetupError, match="CREATE EXTENSION citus"):
        await store.schema.distribute()


@needs_citus
async def test_records_outlast_distribution_a_later_migration_and_a_crash(release):
    lazy = {"synchronous_commit": "off", "wal_writer_delay": "10s", "fsync": "off"}
    async with Citus(distributed=False, **lazy) as citus, Store(citus.url) as before:
        await before.pay_all(keys("old", 50))
        result = await rig.run("migrate", "--database-url", citus.url, "--distribute", "--shards=4")
        assert "Distributed idempotency_records" in result.stdout, result.stderr
        assert len(await citus.shards()) == 4

        # One that has not heard of it yet is right, or refuses.
        with contextlib.suppress(Unavailable):
            assert await before.pay("old-0")

        (release / "9000_note.sql").write_text(NEXT_RELEASE)
        async with Store(citus.url) as store:
            assert await store.schema.distribute() == []
            assert "idempotency_notes" in store.database._placement.tables
            assert await sql(citus.workers[0].url, "SELECT idempotency_note()")
            for record in await store.pay_all(keys("old", 50)):
                assert await store.records.response_of(record) == ANSWER

            await assert_operators_and_probes_reach_every_shard(store)

            for node in citus.nodes:
                await sql(node.url, "CHECKPOINT")
            await citus.coordinator.crash()  # so no payment passes it, or commits in two phases
            assert await store.pay_all(keys("new", 50)) == [None] * 50
            for worker in citus.workers:
                await worker.crash()
            for node in citus.nodes:
                await node.start()
            assert list((await states(citus.url)).values()) == ["completed"] * 110


@needs_citus
async def test_a_lost_worker_stops_only_its_own_keys():
    async with (
        Citus(shards=4, fsync="off") as citus,
        Store(citus.url, timeout_s=3, lease_s=2) as store,
    ):
        lost, numbers = citus.workers[0], itertools.count()
        [lost_node] = [
            node
            for node, worker in store.database.workers.items()
            if worker.pool.address.hosts == (lost.address,)
        ]

        def key(*, is_lost):
            names = (f"key-{number}" for number in numbers)
            node_of = store.database.node_of
            return next(n for n in names if (node_of(new_claim(n).id) == lost_node) == is_lost)

        async def lease_of(claim):
            return (await patiently(lambda: store.search.details([claim.id])))[0].lease_until

        async def assert_others_are_served():
            for _ in range(2):
                refused = asyncio.ensure_future(store.pay(key(is_lost=True)))
                assert await store.pay_all([key(is_lost=False) for _ in range(5)]) == [None] * 5
                with pytest.raises(Unavailable):
                    await refused
            assert await store.health.is_writable()
            await store.pay(key(is_lost=False), ttl_s=0.0)
            assert await store.retention.sweep(500) == 1
            assert (await store.doubts.count())[0] >= 1
            before = await lease_of(held)

            async def is_renewed():
                return await lease_of(held) > before

            await eventually(is_renewed)

        doubt, held, stranded = [
            await patiently(lambda is_lost=is_lost: store.win(key(is_lost=is_lost)))
            for is_lost in (False, False, True)
        ]
        await store.attempts.end(AttemptResult(doubt, Event.LOSE_TRACK, "reset"))
        store.attempts.hold(stranded)
        store.attempts.hold(held)
        async with running_jobs_of(store.attempts, store.database):
            with lost.frozen():
                await assert_others_are_served()
            await lost.crash()
            await assert_others_are_served()
            await lost.start()
            assert await store.attempts.end(
                AttemptResult(stranded, Event.SUCCEED, status=201, response=ANSWER)
            )
            assert (
                await patiently(lambda: store.records.read(stranded.id))
            ).state is State.COMPLETED


@needs_citus
async def test_no_key_is_won_twice_while_shards_move_under_a_stale_map():
    # The tables that a move leaves behind stay, and would take writes that nobody reads.
    lingering = {"citus.defer_shard_delete_interval": -1, "fsync": "off"}
    async with Citus(shards=4, **lingering) as citus, Store(citus.url) as one:
        wins, numbers, is_over = collections.Counter(), itertools.count(), False

        async def pay(store, key):
            with contextlib.suppress(Unavailable):
                if await store.pay(key) is None:
                    wins[key] += 1

        async def keep_paying():
            while not is_over:
                key = f"key-{next(numbers)}"
                await asyncio.gather(pay(one, key), pay(other, key))
                await asyncio.sleep(0.02)

        async with Store(citus.url) as other, Store(citus.url) as idle:
            await idle.pay("so that it has a map")
            async with asyncio.TaskGroup() as callers:
                for _ in range(8):
                    callers.create_task(keep_paying())
                chance = random.Random(1)
                await citus.move_shard(to=await citus.add_worker(), chance=chance)
                await citus.move_shard(mode="block_writes", chance=chance)
                before = len(wins)
                await eventually(lambda: len(wins) > before + 50)
                is_over = True
            assert set(wins.values()) == {1}
            for record in await idle.pay_all(list(wins)):
                assert await idle.records.response_of(record) == ANSWER
            assert (await states(citus.url)).keys() >= wins.keys()
