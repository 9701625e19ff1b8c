"""The store, under faults that need exact timing."""

import asyncio
import uuid

import pytest

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.store import attempts, pool
from proxy.store.database import Rejected, Unavailable
from proxy.store.pool import Session
from tests.rig import PATIENCE, Link, eventually, sql
from tests.store.support import (
    Store,
    keys,
    new_claim,
    open_transaction,
    patiently,
    reaches,
    running_jobs_of,
    states,
    success,
    waiting_for,
)

SESSIONS = """FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'idempotency-proxy'"""
# An uncommitted change stops a claim of that key too, which FOR UPDATE would not.
TOUCH = "UPDATE idempotency_records SET route = route WHERE key = 'held'"


async def test_a_claim_that_lands_after_the_first_clean_up_is_freed(link, database_url):
    async with Store(link.url, timeout_s=1) as store:
        trap = link.hold(b"late-key")
        while not trap.caught:
            with pytest.raises(Unavailable):
                await store.records.claim(new_claim("late-key"))
        await patiently(lambda: store.records.read(b"any"))
        await store.attempts.free_uncertain()

        await trap.deliver()
        await reaches(database_url, "late-key", "in_flight")
        async with running_jobs_of(store.attempts):
            await reaches(database_url, "late-key", None)


async def test_giving_back_spares_the_claim_that_won_instead(store):
    store.attempts.free_later(new_claim("key"))
    winner = await store.win("key")
    await store.attempts.free_uncertain()
    assert await store.attempts.end(success(winner))


async def test_a_takeover_whose_acknowledgement_is_lost_returns_to_doubt(link, database_url):
    async with Store(link.url) as store:
        first = await store.win("key", on_doubt="retry")
        await store.attempts.end(AttemptResult(first, Event.LOSE_TRACK, "reset"))
        second = new_claim("key")
        link.lose_answer(uuid.UUID(second.attempt).bytes)
        with pytest.raises(Unavailable):
            await store.records.take_over(await store.records.read(first.id), second)
        assert await states(database_url) == {"key": "in_flight"}
        await store.attempts.free_uncertain()
        assert await states(database_url) == {"key": "in_doubt"}


async def test_uncertain_claims_are_bounded_and_the_oldest_stays_taken(
    store, database_url, monkeypatch
):
    monkeypatch.setattr(attempts, "_MAX_UNCERTAIN", 2)
    for key in ("oldest", "middle", "newest"):
        store.attempts.free_later(await store.win(key))
    await store.attempts.free_uncertain()
    assert await states(database_url) == {"oldest": "in_flight"}


@pytest.mark.one_server
async def test_connections_that_were_ended_while_idle_cost_no_request(store, database_url):
    await asyncio.gather(*(store.database.fetch("SELECT pg_sleep(0.05)") for _ in range(4)))
    assert len(await sql(database_url, f"SELECT pg_terminate_backend(pid) {SESSIONS}")) == 4

    async def are_gone():
        return not await sql(database_url, f"SELECT {SESSIONS}")

    await eventually(are_gone)
    assert await store.pay("key") is None


async def test_a_connection_that_is_busy_when_the_settings_change_is_not_used_again(store):
    busy = asyncio.create_task(store.database.fetch("SELECT pg_sleep(0.05)"))
    await asyncio.sleep(0)
    store.database.pool.add_settings({"work_mem": "5MB"})
    await busy
    assert await store.database.fetch("SHOW work_mem") == [("5MB",)]


class SlowToCloseLink(Link):
    """Passes on a server's last words, but not the end of its connection."""

    closed = 0

    async def _relay_answers(self, *streams):
        await super()._relay_answers(*streams)
        self.closed += 1
        await asyncio.Event().wait()


@pytest.mark.one_server
async def test_an_idle_connection_that_has_had_a_fatal_error_is_not_used(database_url):
    async with SlowToCloseLink.to_database(database_url) as link, Store(link.url) as store:
        assert await store.pay("first") is None
        closed_before = link.closed  # A migration builds an index on a connection of its own.
        ended = await sql(database_url, f"SELECT pg_terminate_backend(pid) {SESSIONS}")
        await eventually(lambda: link.closed == closed_before + len(ended))
        await sql(database_url, "SELECT")  # Meanwhile the driver reads the error.
        assert await store.pay("second") is None


@pytest.mark.one_server
async def test_a_connection_that_dies_while_the_driver_learns_its_types(store, monkeypatch):
    introspect = Session._introspect_types

    async def introspect_and_die(session, *arguments):
        types = await introspect(session, *arguments)
        session.terminate()
        return types

    store.close()
    monkeypatch.setattr(Session, "_introspect_types", introspect_and_die)
    with pytest.raises(Unavailable) as failure:
        await store.database.fetch("SELECT $1::point[]", [])
    assert failure.value.maybe_committed


@pytest.mark.one_server
async def test_a_late_statement_costs_a_server_that_still_answers_only_its_own_connection(link):
    async with Store(link.url) as store:
        fetch = store.database.fetch
        await asyncio.gather(*(fetch("SELECT pg_sleep(0.1)") for _ in range(3)))
        before = link.connections
        with pytest.raises(Unavailable, match="no answer in time"):
            await store.database.fetch_at_once("SELECT pg_sleep(30)", timeout_s=0.1)
        await fetch("SELECT 1")
        assert link.connections == before


async def test_a_connection_that_was_quiet_for_long_is_not_trusted(link, monkeypatch):
    async with Store(link.url) as store:
        before = link.connections
        await store.win("soon")
        assert link.connections == before
        monkeypatch.setattr(pool, "MAX_IDLE_S", 0)
        await store.win("much later")
        assert link.connections == before + 1


@pytest.mark.one_server
async def test_too_many_connections(store, database_url):
    role = f"role_{uuid.uuid4().hex}"
    await sql(database_url, f"CREATE ROLE {role} LOGIN PASSWORD 'x' CONNECTION LIMIT 1")
    await sql(database_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    try:
        async with Link.to_database(database_url) as link:
            url = f"postgresql://{role}:x@" + link.url.rpartition("@")[2]
            async with Store(url) as limited:
                async with limited.database.exclusive():
                    with pytest.raises(Unavailable, match="too many connections") as refusal:
                        await limited.win("key")
                assert refusal.value.cure is None and not refusal.value.maybe_committed
                assert await limited.pay("key") is None
    finally:
        await sql(database_url, f"DROP OWNED BY {role}")
        await sql(database_url, f"DROP ROLE {role}")


async def test_a_held_row_delays_only_its_own_key(store, database_url):
    held, *others = [await store.win(key) for key in ("held", *keys("neighbour", 7))]
    async with open_transaction(database_url, TOUCH):
        duplicate = asyncio.create_task(store.records.claim(new_claim("held")))
        ending = asyncio.create_task(store.attempts.end(success(held)))
        endings = asyncio.gather(*(store.attempts.end(success(each)) for each in others))
        assert await store.pay_all(keys("same batch", 7)) == [None] * 7
        assert await endings == [True] * 7
        assert await store.pay_all(keys("later batch", 7)) == [None] * 7
        neighbour = await store.win("renewed")
        assert await store.attempts.renew([held, neighbour]) == {neighbour.attempt}
        assert not duplicate.done() and not ending.done()
    assert await ending
    assert (await duplicate).attempt == held.attempt


@pytest.mark.one_server
async def test_later_batches_overtake_the_search_for_held_rows(store, database_url):
    held = await asyncio.gather(*(store.win(key) for key in keys("held", 64)))
    async with open_transaction(database_url, "UPDATE idempotency_records SET route = route"):
        free, last = await store.win("free"), await store.win("last in its batch")
        endings = [asyncio.create_task(store.attempts.end(success(each))) for each in (*held, last)]
        await waiting_for(database_url, "Lock")
        assert await asyncio.wait_for(store.attempts.end(success(free)), PATIENCE)
        assert not any(each.done() for each in endings)  # the search has not reached the last yet
    assert all(await asyncio.gather(*endings))


async def test_a_row_that_stays_held_fails_closed(store, database_url):
    await store.pay("held")
    async with Store(database_url, timeout_s=0.5) as hasty, open_transaction(database_url, TOUCH):
        with pytest.raises(Unavailable):
            await hasty.records.claim(new_claim("held"))


@pytest.mark.one_server
async def test_a_single_statement_outwaits_a_short_hold(store, database_url):
    first = await store.win("held", on_doubt="retry")
    await store.attempts.end(AttemptResult(first, Event.LOSE_TRACK, "reset"))
    record = await store.records.read(first.id)
    async with open_transaction(database_url, TOUCH) as holder:
        takeover = asyncio.create_task(store.records.take_over(record, new_claim("held")))
        await waiting_for(database_url, "Lock")
        await holder.execute("SELECT pg_sleep(0.7)")  # longer than one wait for a lock
    assert await takeover


@pytest.mark.parametrize("key", ["refused by the server \0", "not Unicode \ud800"])
async def test_a_bad_claim_fails_no_neighbour(store, key):
    claims = [new_claim(each) for each in keys("key", 9)]
    claims[4].key = key
    results = await asyncio.gather(*map(store.records.claim, claims), return_exceptions=True)
    assert isinstance(results.pop(4), Rejected)
    assert results == [None] * 8


async def test_an_ending_that_can_never_be_written_leaves_its_key_in_doubt(database_url):
    async with Store(database_url, lease_s=0.3) as store:
        bad, good = await store.win("bad"), await store.win("good")
        store.attempts.hold(bad)
        endings = (
            AttemptResult(bad, Event.LOSE_TRACK, "\0"),
            AttemptResult(good, Event.LOSE_TRACK, "reset"),
        )

        async def has_lapsed():
            return (await store.records.read(bad.id)).state is State.LAPSED

        async with running_jobs_of(store.attempts), asyncio.timeout(PATIENCE):
            assert await asyncio.gather(*map(store.attempts.end, endings)) == [False, True]
            await eventually(has_lapsed)
