"""Real steps of a real server's clock."""

import asyncio
from pathlib import Path

import asyncpg
import pytest

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.store import statements
from proxy.store.clock import MAX_MARGINS, Offset, StepHistory
from tests.rig import Cluster, Gate, eventually, sql
from tests.store.support import Store, new_claim, patiently, unpaused

HOUR = 3600


@pytest.fixture
async def cluster():
    async with Cluster(steppable_clock=True, fsync="off") as cluster:
        yield cluster


async def notice(*stores):
    for _ in range(2):  # one that loses the race to note a step takes it up at its next look
        await asyncio.gather(*(each.database.clock.look() for each in stores))


async def one_of_each(store, prefix):
    await store.pay(f"{prefix} paid", ttl_s=600.0)
    await store.win(f"{prefix} open", ttl_s=60.0, on_doubt="expire")
    lost = await store.win(f"{prefix} lost", ttl_s=600.0, on_doubt="expire")
    await store.attempts.end(AttemptResult(lost, Event.LOSE_TRACK, "reset"))


async def assert_untouched(store, prefix):
    assert await store.retention.sweep(500) == 0
    found = [await store.pay(f"{prefix} {key}") for key in ("paid", "open", "lost")]
    assert [each and each.state for each in found] == ["completed", "in_flight", "in_doubt"]
    assert all(each.age_s < 300 for each in found)
    [doubt] = await store.search.details([found[2].id])
    assert not doubt.is_past_deadline


async def lapses(store, key):
    async def has_lapsed():
        return await store.state_of(key) is State.LAPSED

    await eventually(has_lapsed)


async def test_a_step_forward_ends_nothing_early_and_delays_nothing_new(cluster):
    url = cluster.url
    async with Store(url) as one, Store(url) as other, Store(url, lease_s=1.0) as dying:
        await one_of_each(one, "before")
        await dying.win("dead before")
        await notice(other)
        cluster.step_clock(HOUR)
        await assert_untouched(other, "before")  # nobody has noticed yet
        await dying.win("dead meanwhile")

        await notice(one, other, dying)
        [[steps, total_s]] = await sql(url, "SELECT steps, total_s FROM idempotency_clocks")
        assert (steps, round(total_s / 60)) == (1, 60)
        await one_of_each(one, "between")
        await dying.win("dead between")
        cluster.step_clock(HOUR)
        await notice(one, other)

        async with Store(url) as newcomer:
            for store in (one, other, newcomer):
                await assert_untouched(store, "before")
                await assert_untouched(store, "between")
            for key in ("dead before", "dead meanwhile", "dead between"):
                await lapses(newcomer, key)
            await newcomer.pay("brief", ttl_s=0.0)
            assert await newcomer.retention.sweep(500) == 1


async def test_an_owner_that_outlives_a_step_and_then_dies_lapses(cluster):
    async with Store(cluster.url, lease_s=1.0) as store:
        claim = await store.win("key")
        cluster.step_clock(HOUR)
        await notice(store)
        assert await store.attempts.renew([claim]) == {claim.attempt}
        await lapses(store, "key")


async def test_so_does_one_that_renews_and_dies_before_anyone_notices_the_step(cluster):
    async with Store(cluster.url, lease_s=1.0) as store:
        claim = await store.win("key")
        cluster.step_clock(HOUR)
        assert await store.attempts.renew([claim]) == {claim.attempt}
        await sql(cluster.url, "SELECT pg_sleep(1)")
        await notice(store)
        await lapses(store, "key")


@pytest.mark.parametrize("is_noticed", [True, False])
async def test_a_step_back_and_its_correction(cluster, is_noticed):
    async with Store(cluster.url) as store:
        await one_of_each(store, "before")
        cluster.step_clock(-HOUR)
        if is_noticed:
            await notice(store)
        await one_of_each(store, "between")
        cluster.step_clock(HOUR)
        for _ in range(2):
            await assert_untouched(store, "before")
            await assert_untouched(store, "between")
            await notice(store)


async def test_a_failover_to_a_server_with_another_clock(cluster):
    standby = await cluster.standby(synchronous=True)
    standby.step_clock(HOUR, alone=True)
    async with Store(
        f"postgresql://postgres@{cluster.address},{standby.address}/postgres"
    ) as store:
        await one_of_each(store, "before")
        await cluster.crash()
        await standby.promote()
        await patiently(lambda: store.records.read(new_claim("any").id))
        await unpaused(store)
        await assert_untouched(store, "before")
        await notice(store)
        await assert_untouched(store, "before")


@pytest.mark.one_server
async def test_a_proxy_says_so_and_frees_no_live_payment(cluster, start, backend):
    proxy = await start(database={"url": cluster.url}, defaults={"on_doubt": "retry", "wait": "0s"})
    backend.script(gate := Gate())
    first = asyncio.create_task(proxy.pay("key"))
    await gate.reached()
    cluster.step_clock(HOUR)
    assert (await proxy.pay("key")).code == "in_progress"
    [line] = await eventually(lambda: proxy.logged("clock stepped", level="warning"))
    assert round(line["seconds"] / 60) == 60
    assert await proxy.metric("idempotency_clock_steps_total") == 1
    assert (await proxy.pay("key")).code == "in_progress"
    gate.open()
    assert (await first).body == (await proxy.pay("key")).body
    assert len(backend.received()) == 1


def test_neither_a_slow_answer_nor_drift_is_a_step():
    offset = Offset(-20, 0.01)  # the first answer was slow
    for later in (Offset(0, 0.01), Offset(-30, 30), *(Offset(n / 2, n / 2) for n in range(9))):
        assert offset.step_to(later) == 0
        offset = offset.narrowed_by(later)
    assert offset == (4, 4)
    assert offset.step_to(Offset(60, 64)) == 60
    assert offset.step_to(Offset(-60, -56)) == -60


def test_old_margins_are_merged_and_never_shrink():
    history = StepHistory()
    for number in range(100):
        history = history.with_step(10, number * 100, number * 100 + 10)
    assert len(history.margins) == MAX_MARGINS
    for number in range(100):
        margin = next(each for each in history.margins if each.before >= number * 100)
        assert margin.seconds >= 10 * (100 - number)
    assert history.margins[-1].seconds == 10
    assert history.with_step(-1000, 0, 0).margins == ()


@pytest.mark.one_server
async def test_every_statement_that_reads_the_clock_is_valid(store, database_url):
    files = [file.stem for file in (Path(statements.__file__).parent / "sql").glob("*.sql")]
    found = [
        each for name in files if name != "fragments" for each in statements.load(name).values()
    ]
    texts = {each.text for each in found if each.clock_names}
    assert len(texts) > 30
    connection = await asyncpg.connect(database_url)
    try:
        for text in texts:
            await connection.prepare(text)
    finally:
        await connection.close()
