"""The engine on real Postgres, with no listener and no HTTP: it is handed a way to send."""

import asyncio
from contextlib import closing

import pytest

from proxy.bodies.fingerprint import examine, fingerprint
from proxy.bodies.pool import ParsingPool
from proxy.engine.attempts import RunningAttempts
from proxy.engine.capacity import Capacity, Reservation
from proxy.engine.guard import Guard
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import GuardedRequest
from proxy.errors import NotSent, Overloaded, ResponseLost
from proxy.messages import Body, Request, Response
from proxy.store import Store
from proxy.telemetry.traces import NO_TRACE
from tests.rig import PATIENCE, eventually, sql
from tests.rules.support import UUID, identity, key_scheme, rule, sources


class Forwarder:
    """To a backend that is a list."""

    def __init__(self, engine):
        self.engine, self.has_replied = engine, False

    @property
    def has_caller_left(self):
        return self.engine.has_caller_left

    async def forward(self, attempt, _not_after):
        engine = self.engine
        mishap = engine.mishaps.pop(0) if engine.mishaps else None
        self.was_sent = not isinstance(mishap, NotSent)
        if self.was_sent:
            engine.ledger.append(attempt)
            await engine.is_open.wait()
        if mishap:
            raise mishap
        return Response(201, [], attempt.encode())

    def reply(self, reply):
        if not self.has_replied:
            self.has_replied, self.first_reply = True, reply


class Engine:
    def __init__(self, store):
        inspector = BodyInspector(store, ParsingPool(), 10**6)
        self.attempts, self.capacity = RunningAttempts(store, inspector), Capacity(1000, 10**6)
        self.guard = Guard(store, inspector, self.attempts, probe=None)
        self.ledger, self.mishaps = [], []
        self.has_caller_left = False
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def pay(self, key, its_rule=None, body=b"1", **headers):
        its_rule = its_rule or rule()
        request = Request("POST", "/", "", sources(key).headers, Body(body), "shop.example")
        digest = fingerprint("POST", "/", "", examine(request.body, its_rule.policy).digest)
        reservation = Reservation(self.capacity, its_rule, sources(key, **headers))
        who = identity(its_rule, key, **headers)
        try:
            reservation.reserve_slot()
            call = GuardedRequest(its_rule, request, who, digest, {}, reservation, NO_TRACE, {})
            await self.guard.handle(call, forwarder := Forwarder(self), corrections=0)
            return forwarder.first_reply
        finally:
            reservation.release()


@pytest.fixture
async def store(database_url):
    with closing(Store(database_url, timeout_s=PATIENCE, lease_s=300)) as store:
        await store.schema.migrate()
        yield store


@pytest.fixture
async def engine(store):
    return Engine(store)


async def test_a_payment_a_replay_and_a_doubt(engine):
    first, again = await engine.pay("paid"), await engine.pay("paid")
    assert (first.outcome, again.outcome) == ("forwarded", "replayed")
    assert first.response.body == again.response.body
    assert (await engine.pay("paid", body=b"2")).outcome == "key_reused"

    engine.mishaps = [NotSent("refused"), ResponseLost("reset")]
    outcomes = [(await engine.pay("lost")).outcome for _ in range(3)]
    assert outcomes == ["upstream_unreachable", "upstream_failed", "outcome_unknown"]
    assert len(engine.ledger) == 2
    assert (engine.capacity.slots.used, engine.attempts.running) == (0, set())


async def test_having_claimed_a_key_is_only_a_hint(engine, database_url):
    await engine.pay("k")
    await sql(database_url, "DELETE FROM idempotency_records")
    assert [(await engine.pay("k")).outcome for _ in range(2)] == ["forwarded", "replayed"]


async def test_of_two_credentials_racing_on_a_unique_key_one_pays(engine):
    unique = rule(scheme=key_scheme(unique_keys="uuids"))
    racers = (engine.pay(UUID, unique, authorization=each) for each in "ab")
    paid, refused = await asyncio.gather(*racers, return_exceptions=True)
    assert (paid.outcome, refused.code) == ("forwarded", "caller_changed")


async def test_a_caller_who_leaves_during_the_claim_is_not_forwarded(engine, store, database_url):
    paying = asyncio.create_task(engine.pay("k"))
    await asyncio.sleep(0)  # it has sent its claim
    engine.has_caller_left = True
    with pytest.raises(Overloaded):
        await paying
    assert await sql(database_url, "SELECT FROM idempotency_records")
    await store.attempts.free_uncertain()
    assert not engine.ledger and not await sql(database_url, "SELECT FROM idempotency_records")


async def test_a_tenant_that_hangs_is_shed_but_gets_its_replays_and_others_pay(engine):
    engine.capacity = Capacity(40, 10**6)
    await engine.pay("paid", authorization="hog")
    engine.is_open.clear()
    flood = [asyncio.create_task(engine.pay(f"k{n}", authorization="hog")) for n in range(100)]
    await eventually(lambda: sum(each.done() for each in flood) + len(engine.ledger) - 1 == 100)
    assert {type(each.exception()) for each in flood if each.done()} == {Overloaded}
    assert 34 <= len(engine.ledger) - 1 < 40

    assert (await engine.pay("paid", authorization="hog")).outcome == "replayed"
    waiting = await engine.pay("k0", rule(wait="10m"), authorization="hog")
    assert waiting.outcome == "in_progress"
    sent, other = len(engine.ledger), asyncio.create_task(engine.pay("k", authorization="other"))
    await eventually(lambda: len(engine.ledger) > sent)
    engine.is_open.set()
    assert (await other).outcome == "forwarded"
    await asyncio.wait(flood)


async def test_a_record_that_cannot_be_read_is_refused_alone_and_stays(engine, database_url):
    engine.mishaps = [ResponseLost("reset")]
    for key in ("odd doubt", "odd"):
        await engine.pay(key)
    await sql(database_url, """UPDATE idempotency_records SET terms = '{"from": "later"}'""")
    replies = await asyncio.gather(*map(engine.pay, ("a", "odd", "b", "odd doubt")))
    assert [reply.outcome for reply in replies] == [
        *("forwarded", "response_unavailable"),
        *("forwarded", "outcome_unknown"),
    ]
