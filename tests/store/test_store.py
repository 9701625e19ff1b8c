"""Group commit, expiry and sweeping."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from proxy.core.digests import RequestDigest
from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.messages import Response
from proxy.store import batcher, retention
from tests.rig import Cluster, sql
from tests.store.support import (
    ANSWER,
    Store,
    keys,
    new_claim,
    open_transaction,
    reaches,
    running_jobs_of,
    states,
    success,
    waiting_for,
)

COMMITS = """SELECT count(*) FROM idempotency_records GROUP BY xmin::text ORDER BY 1 DESC"""
# Otherwise a batch is over before another can meet it.
SLOW_ROWS = (
    """CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.001); RETURN coalesce(NEW, OLD); END'""",
    """CREATE TRIGGER dawdle BEFORE INSERT OR UPDATE OR DELETE ON idempotency_records
    FOR EACH ROW EXECUTE FUNCTION dawdle()""",
)


async def rows_by_commit(url):
    return [count for (count,) in await sql(url, COMMITS)]


@pytest.mark.one_server
async def test_rows_that_arrive_together_share_a_commit_of_bounded_size(store, database_url):
    claims = await asyncio.gather(*map(store.win, keys("key", batcher.MAX_ROWS + 44)))
    assert await rows_by_commit(database_url) == [batcher.MAX_ROWS, 44]
    await asyncio.gather(*(store.attempts.end(success(claim)) for claim in claims))
    assert await rows_by_commit(database_url) == [batcher.MAX_ROWS, 44]
    assert set((await states(database_url)).values()) == {"completed"}


@pytest.mark.one_server
async def test_a_batch_is_bounded_in_bytes(store, database_url):
    claims = await asyncio.gather(*map(store.win, keys("key", 17)))
    answer = Response(201, [], bytes(batcher.MAX_BYTES // 8))
    endings = [AttemptResult(claim, Event.SUCCEED, status=201, response=answer) for claim in claims]
    await asyncio.gather(*map(store.attempts.end, endings))
    assert await rows_by_commit(database_url) == [8, 8, 1]
    assert await store.records.response_of(await store.records.read(claims[0].id)) == answer


async def test_one_key_many_times_in_a_batch_has_one_winner(store):
    await store.pay("expired", ttl_s=0.0)
    for key in ("new", "expired"):
        claims = [new_claim(key) for _ in range(5)]
        found = await asyncio.gather(*map(store.records.claim, claims))
        [winner] = [claim for claim, record in zip(claims, found, strict=True) if record is None]
        assert [record.attempt for record in found if record] == [winner.attempt] * 4


async def test_a_claim_whose_caller_left_is_given_back(link, database_url):
    async with Store(link.url) as store:
        trap = link.hold(b"abandoned")
        claiming = asyncio.create_task(store.win("abandoned"))
        await trap.sprung()
        claiming.cancel()
        await trap.deliver()
        await reaches(database_url, "abandoned", "in_flight")
        async with running_jobs_of(store.attempts):
            await reaches(database_url, "abandoned", None)


async def test_a_replay_writes_nothing():
    async with Cluster(autovacuum="off", wal_level="minimal", max_wal_senders=0) as cluster:
        position = "SELECT pg_current_wal_insert_lsn(), pg_snapshot_xmax(pg_current_snapshot())"
        async with Store(cluster.url) as store:
            await store.pay_all(keys("key", 50))
            await store.pay_all(keys("key", 50))
            # Any reader may prune the dead rows on a page, which writes WAL. This leaves it none.
            await sql(cluster.url, "VACUUM")
            await sql(cluster.url, position)
            before = await sql(cluster.url, position)
            for _ in range(5):
                for record in await store.pay_all(keys("key", 50)):
                    assert await store.records.response_of(record) == ANSWER
            assert await store.retention.sweep(500) == 0
            assert await sql(cluster.url, position) == before
            await store.pay("new")
            assert await sql(cluster.url, position) != before


async def test_two_stores_on_the_same_keys_neither_deadlock_nor_both_win():
    # A deadlock is found before the wait for a lock ends, so that none can hide behind a retry.
    async with Cluster(deadlock_timeout="5ms", fsync="off") as cluster:
        async with Store(cluster.url) as one, Store(cluster.url) as other:
            for statement in SLOW_ROWS:
                await sql(cluster.url, statement)
            shuffler = random.Random(1)
            for number in range(8):
                shared = keys(f"round {number}", 30)
                await one.pay_all(shared[:10], ttl_s=0.0)
                orders = [shuffler.sample(shared, len(shared)) for _ in range(2)]
                *found, _ = await asyncio.gather(
                    one.pay_all(orders[0]), other.pay_all(orders[1]), other.retention.sweep(500)
                )
                results = zip(orders[0] + orders[1], found[0] + found[1], strict=True)
                assert sorted(key for key, record in results if record is None) == sorted(shared)
        assert "deadlock detected" not in cluster.log


async def test_the_sweeper_takes_what_has_expired_and_nothing_else(store, database_url):
    await store.pay_all(keys("old", 2 * retention.BATCH_ROWS + 1), ttl_s=0.0)
    await store.pay("fresh")
    await store.win("live", ttl_s=0.0, on_doubt="expire")
    for on_doubt in ("hold", "retry", "expire"):
        claim = await store.win(on_doubt, ttl_s=0.0, on_doubt=on_doubt)
        await store.attempts.end(AttemptResult(claim, Event.LOSE_TRACK, "reset"))
    async with Store(database_url, lease_s=0.0) as dead:
        await dead.win("lapsed", ttl_s=0.0)

    assert (
        1 <= await store.retention.sweep(1) <= max(1, len(store.database.workers) * 2)
    )  # for each shard
    async with running_jobs_of(store.retention):
        await reaches(database_url, "expire", None)  # the last to have expired
    assert set(await states(database_url)) == {"fresh", "live", "hold", "retry", "lapsed"}


@pytest.mark.one_server
async def test_a_row_that_comes_alive_under_the_sweeper_is_spared(store, database_url):
    await store.pay("key", ttl_s=0.0)
    revive = """UPDATE idempotency_records SET state = 'in_flight', completed_at = NULL,
        expires_at = NULL, lease_until = now() + interval '1 hour'"""
    async with open_transaction(database_url, revive):
        sweep = asyncio.create_task(store.retention.sweep(500))
        await waiting_for(database_url, "Lock")
    assert await sweep == 0
    assert (await store.pay("key")).state is State.IN_FLIGHT


@pytest.mark.parametrize("found_by", ["digest", "fence"])
async def test_an_expired_claim_that_a_rival_has_passed_over_cannot_be_confirmed(
    store, database_url, found_by
):
    """It can seem live again, if its renewal was under way or the clock had just jumped ahead."""
    digest = RequestDigest(b"r" * 32)
    claim = replace(new_claim("k"), request_digest=digest, is_tentative=True)
    assert await store.records.claim(claim) is None
    assert await store.fences.place(fence_id := b"f" * 32, claim)
    expire = "UPDATE idempotency_records SET expires_at = now() + interval '{}' WHERE id = $1"
    await sql(database_url, expire.format("-5 s"), claim.id)
    if found_by == "digest":
        assert await store.records.find_by_digest([digest], b"the rival", "") is None
    else:
        assert await store.fences.remove_unneeded([fence_id]) == 1
    await sql(database_url, expire.format("1 h"), claim.id)
    assert not await store.attempts.confirm(claim)
