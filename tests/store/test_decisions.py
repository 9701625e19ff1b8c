"""Reopening, erasing, and the events that each way into and out of doubt leaves in the queue."""

import asyncio
from types import SimpleNamespace

import pytest

from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.engine.attempts import report_if_released
from proxy.messages import Response
from proxy.store.decisions import Decision
from proxy.telemetry import metrics
from tests.rig import eventually, sql
from tests.store.support import ANSWER, new_claim, success

URL = "http://receiver.invalid"


def by(claim, actor="ada", **fields):
    return Decision(claim.id, claim.attempt, actor, "why", **fields)


async def in_doubt(store, key, **terms):
    claim = await store.win(key, **terms)
    assert await store.attempts.end(AttemptResult(claim, Event.LOSE_TRACK, "lost"))
    return claim


async def lapsed(store, url, key, **terms):
    claim = await store.win(key, **terms)
    await sql(url, "UPDATE idempotency_records SET lease_until = now() WHERE key = $1", key)
    return claim


async def audited(url):
    return [
        action for (action,) in await sql(url, "SELECT action FROM idempotency_audit ORDER BY at")
    ]


@pytest.fixture
def told(store):
    """Gives the events since the last call, oldest first."""
    types = ("doubt.opened", "doubt.settled", "late_success")
    store.events.address_events(SimpleNamespace(notify=[SimpleNamespace(url=URL, events=types)]))

    async def told():
        await store.events.find_opened()
        await store.events.find_settled()
        notices = sorted(await store.events.take_events(URL, 100, 60), key=lambda each: each.at)
        return [tuple(filter(None, (n.type, n.action, n.status, n.actor))) for n in notices]

    return told


@pytest.mark.parametrize("on_doubt", ["retry", "expire"])
async def test_a_reopened_record_holds_and_is_left_to_a_person(store, database_url, on_doubt):
    claim = await in_doubt(store, "k", on_doubt=on_doubt)
    assert await store.decisions.complete(by(claim), ANSWER, 60)
    assert (await store.search.details([claim.id]))[0].can_reopen
    assert (at := await store.decisions.reopen(by(claim)))
    assert not await store.decisions.reopen(by(claim, reopened_at=at))

    record = await store.records.read(claim.id)
    assert (record.state, record.policy.on_doubt, record.status) == (State.IN_DOUBT, "hold", None)
    assert await sql(database_url, "SELECT FROM idempotency_records WHERE expires_at IS NULL")
    assert not await store.decisions.release(by(claim))
    assert not await store.decisions.complete(by(claim), ANSWER, 60)
    assert await store.decisions.release(by(claim, reopened_at=at))
    assert await audited(database_url) == ["complete", "reopen", "release"]


async def test_no_statement_applies_a_decision_from_before_the_last_reopening(store):
    claim, decisions = await in_doubt(store, "k"), store.decisions
    stale = []
    current = by(claim)
    for _ in range(3):
        for each in stale:
            assert not await decisions.release(each, force=True)
            assert not await decisions.complete(each, ANSWER, 60)
        assert await decisions.complete(current, ANSWER, 60)
        for each in stale:
            assert not await decisions.erase(each)
            assert not await decisions.reopen(each)
        assert (await store.search.details([claim.id]))[0].has_answer
        stale.append(current)
        current = by(claim, reopened_at=await decisions.reopen(current))


async def test_the_backends_own_answer_is_never_reopened(store):
    claim = await store.win("k")
    await store.attempts.end(success(claim))
    assert not (await store.search.details([claim.id]))[0].can_reopen
    assert not await store.decisions.reopen(by(claim))


async def test_reopening_frees_no_key_that_its_owner_may_pay_or_has_paid(store, database_url):
    claim = await lapsed(store, database_url, "k")
    await store.decisions.complete(by(claim), ANSWER, 60)
    at = await store.decisions.reopen(by(claim))
    assert not await store.decisions.release(by(claim, reopened_at=at))

    assert await store.decisions.complete(by(claim, reopened_at=at), ANSWER, 60)
    assert not await store.attempts.end(success(claim))
    await report_if_released(store, success(claim))
    at = await store.decisions.reopen(by(claim, reopened_at=at))
    await sql(database_url, "UPDATE idempotency_records SET deadline_at = now()")
    assert not await store.decisions.release(by(claim, reopened_at=at))
    assert await store.decisions.release(by(claim, reopened_at=at), force=True)


async def test_of_decisions_that_travel_together_one_wins(store, database_url):
    claim = await in_doubt(store, "k")
    results = await asyncio.gather(
        *(store.decisions.complete(by(claim, name), ANSWER, 60) for name in "ab")
    )
    [[actor]] = await sql(database_url, "SELECT actor FROM idempotency_audit")
    assert results == [actor == "a", actor == "b"]


async def test_a_second_erase_adds_no_entry(store, database_url):
    claim = await store.win("k")
    await store.attempts.end(success(claim))
    both = await asyncio.gather(store.decisions.erase(by(claim)), store.decisions.erase(by(claim)))
    assert sorted(both) == [False, True]
    await sql(database_url, "UPDATE idempotency_audit SET entry = attempt")
    assert not await store.decisions.erase(by(claim))
    assert await audited(database_url) == ["erase"]


async def test_nothing_is_queued_with_no_receiver(store, database_url):
    claim = await in_doubt(store, "k")
    await store.events.announce(claim.id)
    await store.decisions.release(by(claim))
    await report_if_released(store, success(claim))
    both = "SELECT key FROM idempotency_events UNION SELECT key FROM idempotency_announced"
    assert await sql(database_url, both) == []


@pytest.mark.parametrize("has_receiver", [False, True])
async def test_each_doubt_is_counted_once(store, database_url, has_receiver):
    receivers = [SimpleNamespace(url=URL, events=["doubt.opened"])] * has_receiver
    store.events.address_events(SimpleNamespace(notify=receivers))
    counter = metrics.DOUBTS_OPENED.labels("payments")._value
    before = counter.get()
    await store.pay("paid")
    await store.win("running")
    lost, _ = await in_doubt(store, "lost"), await lapsed(store, database_url, "silent")
    await store.decisions.release(by(await in_doubt(store, "settled before any scan")))
    await asyncio.gather(store.events.announce(lost.id), store.events.find_opened())
    await store.events.find_opened()
    assert counter.get() - before == 3

    await store.decisions.complete(by(lost), ANSWER, 60)
    await store.decisions.reopen(by(lost))
    await store.events.find_opened()
    assert counter.get() - before == 4


async def test_a_proxy_with_no_receiver_counts_the_doubt_of_a_dead_one(start, store, database_url):
    proxy = await start(workers=2)
    await lapsed(store, database_url, "silent")

    async def is_counted():
        return await proxy.metric("idempotency_doubts_opened_total", route="payments") == 1

    await eventually(is_counted)


async def test_a_doubt_that_no_watcher_saw_gets_both_events(store, told):
    await store.pay("never in doubt")
    claim = await in_doubt(store, "k")
    await store.decisions.complete(by(claim), Response(402, [], b""), 60)
    at = await store.decisions.reopen(by(claim))
    await store.decisions.release(by(claim, "bob", reopened_at=at))
    await report_if_released(store, success(claim))
    assert await told() == [
        ("doubt.opened",),
        ("doubt.settled", "complete", 402, "ada"),
        ("doubt.opened",),
        ("doubt.settled", "release", "bob"),
        ("late_success", 201),
    ]
    assert await told() == []


async def test_every_way_out_of_doubt_is_told(store, told, database_url):
    async def after(key, way_out, **terms):
        claim = await lapsed(store, database_url, key, **terms)
        await asyncio.gather(store.events.announce(claim.id), store.events.find_opened())
        assert await told() == [("doubt.opened",)]
        await way_out(claim)
        [(kind, *details)] = await told()
        assert kind == "doubt.settled"
        return details

    async def take_over(claim):
        assert await store.records.take_over(
            await store.records.read(claim.id), new_claim(claim.key)
        )

    def expire(claim):
        change = "UPDATE idempotency_records SET expires_at = now() WHERE id = $1"
        return sql(database_url, change, claim.id)

    def release_unaware_of_the_announcement(claim):
        statement = """WITH gone AS (DELETE FROM idempotency_records WHERE id = $1 RETURNING *)
            INSERT INTO idempotency_audit
            SELECT id, attempt, now(), attempt, 'eve', 'release', key, route, '' FROM gone"""
        return sql(database_url, statement, claim.id)

    def refuse(claim):
        return store.attempts.end(AttemptResult(claim, Event.NO_EFFECT))

    assert await after("paid", lambda claim: store.attempts.end(success(claim))) == [
        "complete",
        201,
        "proxy",
    ]
    assert await after("refused", refuse) == ["release", "proxy"]
    assert await after("retried", take_over, on_doubt="retry") == ["retry", "proxy"]
    assert await after("expired", expire) == ["expire", "proxy"]
    assert await after("raced", release_unaware_of_the_announcement) == ["release", "eve"]
    assert await after("renewed", lambda claim: store.attempts.renew([claim])) == [
        "resume",
        "proxy",
    ]

    again = "UPDATE idempotency_records SET lease_until = now() WHERE key = 'renewed'"
    await sql(database_url, again)
    assert await told() == [("doubt.opened",)]


async def test_a_completion_outlives_its_audit_entry(store, database_url):
    claim = await in_doubt(store, "k")
    await store.decisions.complete(by(claim), ANSWER, 3600)
    await sql(database_url, "UPDATE idempotency_audit SET at = now() - interval '2h'")
    await store.decisions.erase(by(claim))
    assert await store.retention.drop("audit", 3600) == 1
    assert await audited(database_url) == ["erase"]
    assert await store.decisions.reopen(by(claim))


async def test_only_events_that_have_waited_too_long_are_given_up(store, told, database_url):
    for key in "old", "new":
        await store.events.announce((await in_doubt(store, key)).id)
    age = "UPDATE idempotency_events SET queued_at = now() - interval '2h' WHERE key = 'old'"
    await sql(database_url, age)
    assert (
        await store.retention.drop("delivered", 0),
        await store.retention.drop("undelivered", 3600),
    ) == (0, 1)
    assert [each.key for each in await store.events.take_events(URL, 10, 60)] == ["new"]
