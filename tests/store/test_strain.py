"""A database that is slow, full or strict, and rows that are outsized or unreadable."""

import asyncio
import contextlib
import math
import os

import pytest

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.errors import Overloaded
from proxy.messages import Response
from proxy.store import Unavailable, schema
from proxy.store.batcher import MAX_ROWS
from tests.rig import Cluster, Link, eventually, sql
from tests.store.support import (
    ANSWER,
    Store,
    keys,
    new_claim,
    open_transaction,
    patiently,
    states,
    success,
    unpaused,
    waiting_for,
)


async def before_each(url, what, body):
    await sql(url, f"CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $${body}$$")
    table, each = "idempotency_records", f"FOR EACH {what} EXECUTE FUNCTION meddle()"
    await sql(url, f"CREATE TRIGGER meddle BEFORE INSERT ON {table} {each}")


@pytest.mark.parametrize(
    ("given", "used"), [("off", "on"), ("remote_write", "on"), ("remote_apply", "remote_apply")]
)
@pytest.mark.one_server
async def test_durability_is_only_ever_raised(database_url, given, used):
    [[name]] = await sql(database_url, "SELECT current_database()")
    await sql(database_url, f"ALTER DATABASE {name} SET synchronous_commit = {given}")
    async with Store(database_url) as store:
        note = "BEGIN NEW.route = current_setting('synchronous_commit'); RETURN NEW; END"
        await before_each(database_url, "ROW", note)
        claim = await store.win("key")
        assert (await store.search.details([claim.id]))[0].route == used
        async with store.database.exclusive() as connection:
            assert await connection.fetch("SHOW synchronous_commit") == [(used,)]


@pytest.mark.one_server
async def test_a_migration_gives_way_to_a_lock_and_tries_again(
    store, database_url, release, monkeypatch
):
    change = "SET LOCAL lock_timeout = '50ms'; ALTER TABLE idempotency_records ADD note text"
    (release / "9000_note.sql").write_text(change)
    monkeypatch.setattr(schema, "LOCK_PAUSE_S", 0.05)
    async with open_transaction(database_url, "SELECT FROM idempotency_records"):
        with monkeypatch.context() as briefly:
            briefly.setattr(schema, "LOCK_PATIENCE_S", 0)
            with pytest.raises(Unavailable, match="long transaction"):
                await store.schema.migrate()
        migrating = asyncio.create_task(store.schema.migrate())
        [first_try] = await waiting_for(database_url, "Lock")
        assert await store.pay("meanwhile") is None

        async def tries_again():
            return first_try not in await waiting_for(database_url, "Lock")

        await eventually(tries_again)
    assert await migrating == ["9000_note"]


@pytest.mark.one_server
async def test_a_table_that_cannot_grow_is_not_writable(store, database_url):
    assert await store.health.is_writable()
    assert await states(database_url) == {}
    await before_each(database_url, "ROW", "BEGIN RAISE disk_full; END")
    assert not await store.health.is_writable()
    await sql(database_url, "DROP FUNCTION meddle CASCADE")
    assert await store.health.is_writable()


async def test_a_lost_standby_and_a_new_password():
    async with Cluster(password="first", fsync="off") as cluster:
        url = cluster.url
        async with Store(url) as store, Store(url, timeout_s=0.5) as hasty:
            await sql(url, "ALTER SYSTEM SET synchronous_standby_names = 'absent'")
            await cluster.restart()
            await unpaused(store, hasty)
            for _ in range(4):
                assert not await hasty.health.is_writable()
            assert len(await waiting_for(url, "SyncRep")) == 1
            await sql(url, "ALTER SYSTEM RESET synchronous_standby_names")
            await sql(url, "SELECT pg_reload_conf()")
            await eventually(hasty.health.is_writable)

            await sql(url, "ALTER ROLE postgres PASSWORD 'second'")
            store.close()
            assert not await store.health.is_writable()
            store.database.use(url.replace("first", "second"))
            assert await store.pay("key") is None


class NarrowLink(Link):
    """Of a long message, nothing more arrives while it `is_narrow`."""

    is_narrow = True

    async def _read(self, reader):
        data = await super()._read(reader)
        if len(data) > 30_000 and self.is_narrow:
            self.stalls = getattr(self, "stalls", 0) + 1
            await reader.read()
            return b""
        return data


@pytest.mark.parametrize("widens", [True, False])
@pytest.mark.one_server
async def test_an_answer_that_the_link_cannot_take_in_time(database_url, widens):
    answer, is_overdue = Response(201, [], os.urandom(2**20)), asyncio.Event()
    async with (
        NarrowLink.to_database(database_url) as link,
        Store(link.url, timeout_s=1.5) as store,
    ):
        large = await patiently(lambda: store.win(os.urandom(4).hex()))
        ending = asyncio.create_task(
            store.attempts.end(
                AttemptResult(large, Event.SUCCEED, status=201, response=answer), is_overdue.set
            )
        )
        await eventually(lambda: getattr(link, "stalls", 0))
        assert await store.pay_all(keys("neighbour", 5)) == [None] * 5
        await is_overdue.wait()
        link.is_narrow = not widens
        assert await ending
    async with Store(database_url) as store:
        record = await store.records.read(large.id)
        assert record.state is State.COMPLETED
        assert await store.records.response_of(record) == (answer if widens else None)


@pytest.mark.one_server
async def test_a_slow_database_serves_what_it_can_and_refuses_the_rest_at_once(database_url):
    outcomes = []

    async def offer(key):
        try:
            outcomes.append(await store.records.claim(new_claim(key)))
        except (Overloaded, Unavailable) as error:
            outcomes.append(type(error))

    async with Store(database_url, timeout_s=9) as store:
        slow = "BEGIN PERFORM pg_sleep(0.5); RETURN NULL; END"
        await before_each(database_url, "STATEMENT", slow)
        for key in keys("shows how slow it is", 4):
            await store.win(key)
        # It admits what it expects to write in 3 s: seven batches at most, on any machine.
        await asyncio.gather(*map(offer, keys("key", 12 * MAX_ROWS)))
    served = outcomes.count(None)
    assert 2 * MAX_ROWS <= served <= 7 * MAX_ROWS
    assert outcomes == [Overloaded] * (12 * MAX_ROWS - served) + [None] * served
    [[commits]] = await sql(
        database_url, "SELECT count(DISTINCT xmin::text) FROM idempotency_records"
    )
    assert commits == 4 + math.ceil(served / MAX_ROWS)


async def test_an_unreadable_row_harms_only_its_own_key(store, database_url):
    damage = {
        "terms": "terms = '{\"new\": 1'",
        "state": "state = 'of a later release'",
        "remembered": "remembered = '\\x07'",
        "answer": "answer = '\\x00ff'",
        "time": "completed_at = '-infinity'",
    }
    await store.pay_all([*damage, "sound"])
    await sql(
        database_url,
        "ALTER TABLE idempotency_records DROP CONSTRAINT idempotency_records_state_check",
    )
    for key, change in damage.items():
        await sql(database_url, f"UPDATE idempotency_records SET {change} WHERE key = $1", key)
    batch = [*damage, "sound", *keys("new", 10)]
    results = await asyncio.gather(*map(store.pay, batch), return_exceptions=True)
    found = dict(zip(batch, results, strict=True))
    assert results[-10:] == [None] * 10
    assert await store.records.response_of(found["sound"]) == ANSWER
    assert found["terms"].policy is None and not found["state"].may_be_retried
    assert await store.records.response_of(found["answer"]) is None
    assert found["remembered"] and found["time"]
    assert await store.retention.sweep(500) == 0
    assert (await states(database_url)).keys() == set(batch)


async def test_memory_that_runs_out_for_one_answer_leaves_nobody_in_doubt(store, monkeypatch):
    claims = await asyncio.gather(*map(store.win, keys("key", 9)))
    seal = store._vault.seal_response

    def seal_or_fail(record_id, *rest):
        if record_id == claims[4].id:
            raise MemoryError
        return seal(record_id, *rest)

    monkeypatch.setattr(store._vault, "seal_response", seal_or_fail)
    assert all(await asyncio.gather(*(store.attempts.end(success(each)) for each in claims)))
    answers = [
        await store.records.response_of(await store.records.read(each.id)) for each in claims
    ]
    assert answers == [ANSWER] * 4 + [None] + [ANSWER] * 4


async def test_memory_that_runs_out_after_a_batch_of_claims_was_committed(store, monkeypatch):
    fetch, failures = store.database.fetch_at_once, [MemoryError]

    async def fetch_and_fail(*statement):
        rows = await fetch(*statement)
        with contextlib.suppress(IndexError):
            raise failures.pop()
        return rows

    monkeypatch.setattr(store.database, "fetch_at_once", fetch_and_fail)
    assert await store.pay_all(keys("key", 9)) == [None] * 9
    assert not failures
