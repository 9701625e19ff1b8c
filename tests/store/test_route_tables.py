"""Joining the set of route tables, staying in it, and the fences that it calls for."""

import asyncio

import pytest
from msgspec.structs import replace

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event
from proxy.rules.route_tables import GRACE_S
from proxy.store import Unavailable, fences, route_tables
from tests.rig import Connection, sql
from tests.rig.production import settings_from
from tests.store.support import keys, new_claim, success

FENCE_ID = b"f" * 32
MAKE_DUE = """UPDATE idempotency_records SET expires_at = now() + interval '4999 years'
    WHERE terms = 'fence'"""


@pytest.fixture
def rules(tmp_path):
    def rules(scope):
        return settings_from(tmp_path, routes=[{"path": "/payments", "scope": scope}]).rules

    return rules


@pytest.fixture
async def win(store, rules):
    """Claims a key under a scheme that the database knows."""
    own = rules("header:A")
    await store.route_tables.join(own)

    async def win(key):
        claim = replace(new_claim(key), scheme_mark=own[0].scheme_mark)
        assert await store.records.claim(claim) is None
        return claim

    return win


async def age(url, hours):
    aging = "UPDATE idempotency_route_tables SET seen_at = seen_at - make_interval(hours => $1)"
    await sql(url, aging, hours)


def others(store):
    return store.route_tables.routing.route("POST", "/payments").others


async def run_with(store, rules):
    store.route_tables.adopt(rules, await store.route_tables.join(rules))


@pytest.mark.one_server
async def test_joining_reads_no_record(store, rules, database_url):
    await sql(database_url, "ALTER TABLE idempotency_records RENAME TO out_of_reach")
    for scope in ("header:A", "header:B", "header:C", "header:A"):
        await run_with(store, rules(scope))
    assert len(others(store)) == 2


async def test_the_day_counts_from_the_change_and_not_from_the_last_stop(
    store, rules, database_url
):
    await run_with(store, rules("header:A"))
    await age(database_url, 100)
    await run_with(store, rules("header:B"))
    await store.route_tables.refresh()
    assert [each.is_active for each in others(store)] == [True]


async def test_a_proxy_that_cannot_report_in_stops_claiming_until_it_has(
    store, rules, database_url, monkeypatch
):
    await run_with(store, rules("header:A"))
    store.route_tables.check_membership()
    now = route_tables.steady_time
    monkeypatch.setattr(route_tables, "steady_time", lambda: now() + GRACE_S + 1)
    with pytest.raises(Unavailable):
        store.route_tables.check_membership()

    await sql(database_url, "DELETE FROM idempotency_route_tables")  # Others have retired it.
    await store.route_tables.refresh()
    store.route_tables.check_membership()
    assert len(await store.route_tables.read()) == 1


async def test_a_running_proxy_keeps_its_table_active(store, rules, database_url):
    await run_with(store, rules("header:A"))
    await age(database_url, 20)
    await store.route_tables.refresh()
    [own] = await store.route_tables.read()
    assert own.idle_s < GRACE_S


async def test_a_table_that_is_joined_again_during_its_check_stays(
    store, rules, database_url, monkeypatch
):
    for scope in ("header:A", "header:B"):
        await run_with(store, rules(scope))
    await sql(
        database_url,
        "UPDATE idempotency_route_tables SET seen_at = now() - interval '2 days' WHERE joined = 1",
    )
    tables, scan = store.route_tables, store.route_tables._needs_of

    async def scan_and_rejoin(*arguments):
        needs = await scan(*arguments)
        await tables.join(rules("header:A"))
        rejoined.append(True)
        return needs

    rejoined = []
    monkeypatch.setattr(tables, "_needs_of", scan_and_rejoin)
    await tables.refresh()
    await tables.retire_unneeded()
    assert rejoined and len(await tables.read()) == 2


async def test_a_fence_never_takes_the_place_of_a_record(store, win):
    record, claim = await win("taken"), await win("key")
    assert not await store.fences.place(record.id, claim)
    assert not (await store.records.read(record.id)).is_fence


async def test_a_fence_goes_with_the_last_record_behind_it(store, win, database_url):
    freed, paid, doubtful = [await win(key) for key in ("freed", "paid", "doubtful")]
    assert all(await asyncio.gather(*(store.fences.place(FENCE_ID, c) for c in (freed, paid))))
    assert await store.fences.place(FENCE_ID, doubtful)
    await store.attempts.end(AttemptResult(freed, Event.NO_EFFECT))
    await store.attempts.end(success(paid))
    await store.attempts.end(AttemptResult(doubtful, Event.LOSE_TRACK, "reset"))

    for key in ("paid", "doubtful"):
        await sql(database_url, MAKE_DUE)
        await store.fences.sweep()
        assert (await store.records.read(FENCE_ID)).is_fence
        await sql(
            database_url, "UPDATE idempotency_records SET expires_at = now() WHERE key = $1", key
        )
    await store.fences.sweep()
    assert await store.records.read(FENCE_ID)  # It is not due yet.
    await sql(database_url, MAKE_DUE)
    await store.fences.sweep()
    assert await store.records.read(FENCE_ID) is None


async def test_a_fence_that_is_written_during_its_check_stays(store, win, monkeypatch):
    freed, later = await win("freed"), await win("later")
    await store.fences.place(FENCE_ID, freed)
    await store.attempts.end(AttemptResult(freed, Event.NO_EFFECT))
    read = store.route_tables.read

    async def read_while_another_claims():
        assert await store.fences.place(FENCE_ID, later)
        return await read()

    monkeypatch.setattr(store.route_tables, "read", read_while_another_claims)
    assert await store.fences.remove_unneeded([FENCE_ID]) == 0


async def test_a_fence_with_too_many_records_to_list_stays_small_and_stays(
    store, win, database_url
):
    claims = [await win(key) for key in keys("key", fences._MAX_LISTED + 2)]
    for claim in claims:
        await store.fences.place(FENCE_ID, claim)
    await asyncio.gather(
        *(store.attempts.end(AttemptResult(claim, Event.NO_EFFECT)) for claim in claims[:-1])
    )
    assert await store.fences.remove_unneeded([FENCE_ID]) == 0
    assert await sql(database_url, "SELECT FROM idempotency_records WHERE answer IS NOT NULL") == []


async def test_a_request_that_was_routed_before_its_proxy_joined_is_not_forwarded(
    start, backend, link
):
    headers, body = {"A": "a", "B": "b", "Idempotency-Key": "k"}, b"{}"
    old = await start(defaults={"scope": "header:A"})
    first = await old.pay("k", body, headers=headers)
    await link.cut()
    fields = {"database": {"url": link.url}, "limits": {"read_timeout": "1h"}}
    new = await start(defaults={"scope": "header:B"}, **fields, ready=False)
    await new.ready("/healthz")
    async with Connection(new.port) as slow:
        slow.send("POST", "/payments", {**headers, "Expect": "100-continue", "Content-Length": 2})
        assert (await slow.reply()).status == 100
        await link.mend()
        await new.ready()
        slow.writer.write(body)
        assert (await slow.reply()).code == "database_unavailable"
    assert (await new.pay("k", body, headers=headers)).body == first.body
    assert len(backend.ledger) == 1
