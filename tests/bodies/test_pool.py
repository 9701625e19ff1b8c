"""Large bodies take turns: the loop, other tenants and old work go on."""

import asyncio
import gzip
import json
import math
import os
import signal
import time
from types import SimpleNamespace

import pytest
from aiohttp import EMPTY_PAYLOAD
from multidict import CIMultiDict

from proxy.admission import quota_keys
from proxy.bodies.fingerprint import examine
from proxy.bodies.pool import ParsingPool
from proxy.config import load
from proxy.core.transitions import Event
from proxy.engine.capacity import Capacity, Reservation
from proxy.engine.inspector import BodyInspector
from proxy.errors import Overloaded
from proxy.gateway.intake import Intake
from proxy.http.client import Client
from proxy.http.request import IncomingRequest
from proxy.messages import Body, Response
from proxy.rules.selectors import Sources
from tests.bodies.support import JSON, terms
from tests.rules.support import rule as usual_rule

NOISY, QUIET = quota_keys("payments", "noisy"), quota_keys("payments", "quiet")
KB, MB = 1000, 1000_000


def reservation_of(parties):
    return SimpleNamespace(quota_keys=parties)


@pytest.fixture
def pool():
    pool = ParsingPool()
    yield pool
    pool.close()


@pytest.fixture
def all_is_brief(monkeypatch):
    """For jobs that must run on the loop, however coarse the machine's clock of processor time."""
    monkeypatch.setattr("proxy.bodies.pool._BRIEF_S", math.inf)


@pytest.fixture
def inspector(pool):
    return BodyInspector(None, pool, MB)  # these tests read no record


def payout(number):
    return Body(json.dumps({"number": number, "note": "x" * 100 * KB}).encode(), JSON)


async def flood(pool, size, *work):
    """One tenant's jobs, until the pool refuses it."""
    jobs = []
    with pytest.raises(Overloaded):
        for _ in range(1000):
            pool.check_room(size, NOISY)
            jobs.append(asyncio.create_task(pool.run(size, NOISY, *work)))
            await asyncio.sleep(0)
    return jobs


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def burn():
    began = time.thread_time()
    while time.thread_time() - began < 0.02:
        pass
    return os.getpid()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def test_brief_work_stays_on_the_loop_and_lets_it_turn(pool, all_is_brief):
    def take_a_whole_turn():
        events.append("job")
        time.sleep(0.006)

    events = []
    jobs = asyncio.gather(*(pool.run(40 * KB, NOISY, take_a_whole_turn) for _ in range(20)))
    while not jobs.done():
        events.append("turn")
        await asyncio.sleep(0)
    assert events.count("job") == 20
    assert "job job" not in " ".join(events)


async def test_slow_work_leaves_the_loop_until_it_is_brief_again(pool):
    works = (burn, burn, os.getpid, os.getpid)
    places = [await pool.run(40 * KB, NOISY, work) for work in works]
    assert [pid == os.getpid() for pid in places] == [True, False, False, True]


async def test_bodies_that_arrive_in_one_turn_share_the_room_for_that_turn(pool):
    assert 60 < [pool.expect(100 * KB, NOISY) for _ in range(1000)].count(True) < 90
    assert pool.expect(100 * KB, QUIET)
    await asyncio.sleep(0)
    assert pool.expect(100 * KB, NOISY)


async def test_tenants_take_turns_in_a_lane(pool, all_is_brief):
    order = []
    senders = [NOISY] * 30 + [QUIET]
    await asyncio.gather(*(pool.run(40 * KB, each, order.append, each) for each in senders))
    assert order.index(QUIET) <= 1


@pytest.mark.parametrize("size", [900 * KB, 9 * MB])
async def test_a_flood_of_larger_bodies_does_not_hold_up_a_payment(pool, tmp_path, size):
    jobs = await flood(pool, size, wait_for, tmp_path / "go")
    try:
        pool.check_room(40 * KB, QUIET)
        assert await pool.run(40 * KB, QUIET, int, "7") == 7
        assert not any(job.done() for job in jobs)
    finally:
        (tmp_path / "go").touch()
    await asyncio.gather(*jobs)  # what was admitted is not dropped
    pool.check_room(size, NOISY)


async def test_a_slow_lane_still_takes_a_modest_burst(pool, inspector):
    for _ in range(3):
        await pool.run(10 * KB, NOISY, time.sleep, 0.05)
    await asyncio.gather(
        *(inspector.parse(payout(n), terms(), (), reservation_of(NOISY)) for n in range(64))
    )
    inspector.check_room(
        500 * MB, usual_rule(), reservation_of(NOISY)
    )  # an idle lane refuses nothing


async def test_a_full_lane_sheds_new_work_but_not_retries_answers_or_other_tenants(
    pool, inspector, tmp_path
):
    route = {"path": "/p", "outcomes": [{"body": {"number": 0}, "then": "free"}]}
    (tmp_path / "p.yaml").write_text(json.dumps({"routes": [route]}))
    rule = load(tmp_path / "p.yaml", needs_upstream=False).rules[0]
    call = SimpleNamespace(rule=rule, reservation=reservation_of(NOISY))
    first = await inspector.parse(payout(0), terms(), ("number",), reservation_of(NOISY))
    assert first == examine(payout(0), terms(), ("number",))

    await pool.run(10 * KB, NOISY, time.sleep, 0.05)  # a slow lane has little room

    async def admission(parties):
        inspector.check_room(100 * KB, rule, reservation_of(parties))

    # Each starts within one turn of the loop, before the lane has done anything.
    *burst, noisy, quiet, retry, event = await asyncio.gather(
        *(inspector.parse(payout(n), terms(), (), reservation_of(NOISY)) for n in range(1, 120)),
        admission(NOISY),
        admission(QUIET),
        inspector.parse(payout(0), terms(), ("number",), reservation_of(NOISY)),
        inspector.classify(call, Response(200, [], payout(0).content), is_whole=True),
        return_exceptions=True,
    )
    assert isinstance(burst[-1], Overloaded) and isinstance(noisy, Overloaded)
    assert (quiet, retry, event) == (None, first, Event.NO_EFFECT)


async def test_a_small_compressed_body_counts_as_what_it_inflates_to(pool, inspector, tmp_path):
    def packed(size):
        return Body(gzip.compress(b"[]".ljust(size)), JSON, "gzip")

    def parse(size):
        return inspector.parse(packed(size), terms(), (), reservation_of(NOISY))

    assert len(packed(2 * MB).content) < 8 * KB
    jobs = await flood(pool, 2 * MB, wait_for, tmp_path / "go")
    try:
        with pytest.raises(Overloaded):
            await parse(2 * MB)
        assert await parse(KB) == await parse(40 * KB) == examine(Body(b"[]", JSON), terms())
    finally:
        (tmp_path / "go").touch()
    await asyncio.gather(*jobs)
    assert await parse(2 * MB) == await parse(KB)


async def test_a_body_that_came_with_its_head_is_refused_before_it_is_examined(inspector, tmp_path):
    """Under overload most bodies do, and hashing each would crowd out those that were admitted."""
    (tmp_path / "p.yaml").write_text("routes: [{path: /p}]")
    settings, content = load(tmp_path / "p.yaml", needs_upstream=False), payout(0).content
    rule, headers = settings.rules[0], CIMultiDict({"Content-Length": str(len(content))})
    caller = IncomingRequest(
        SimpleNamespace(method="POST", path="/p", headers=headers),
        SimpleNamespace(
            requests=SimpleNamespace(
                whole_body=content, body=EMPTY_PAYLOAD, declared_length=len(content)
            )
        ),
        may_stream=True,
        assign=None,
    )
    intake = Intake(inspector, None, Client("http://127.0.0.1"), settings)
    reservation = Reservation(Capacity(100, 100 * MB), rule, Sources(headers, "", {}))
    *_, refusal = await asyncio.gather(
        *(inspector.parse(payout(n), terms(), (), reservation) for n in range(120)),
        intake.read(caller, rule, reservation),
        return_exceptions=True,
    )
    assert isinstance(refusal, Overloaded) and refusal.reason == "parsing"
    assert (await intake.read(caller, rule, reservation)).body.content == content


@pytest.mark.parametrize(
    ("size", "failure"),
    [(40 * KB, (bytearray, 2**62)), (MB, (bytearray, 2**62)), (MB, (die,))],
    ids=["no memory on the loop", "no memory in the process", "killed"],
)
async def test_a_failure_touches_one_job(pool, size, failure):
    works = [(int, "1"), failure, (int, "3")]
    jobs = [asyncio.create_task(pool.run(size, NOISY, *work)) for work in works]
    await asyncio.wait(jobs)
    assert isinstance(jobs[1].exception(), Overloaded)
    assert (jobs[0].result(), jobs[2].result()) == (1, 3)
