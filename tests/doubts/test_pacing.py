"""How fast probes are sent, by an injected clock."""

import asyncio
from types import SimpleNamespace

import pytest

from proxy.bodies.pool import ParsingPool
from proxy.doubts.events import retry_in_s
from proxy.doubts.probes import endpoints
from proxy.doubts.probes.queries import Context, Lookup
from proxy.messages import Response
from proxy.rules.probe import Probe


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, Lock=asyncio.Lock)
    clock.monotonic = lambda: clock.now

    async def sleep(seconds):
        clock.now += seconds

    clock.sleep = sleep
    for module, name in (endpoints, "time"), (endpoints, "asyncio"):
        monkeypatch.setattr(module, name, clock)
    return clock


def begun_in_a_second(pace, clock, is_well):
    begun = 0
    for _ in range(20):
        clock.now += 0.05
        pace.spend(count := pace.available())
        for _ in range(count):
            begun += 1
            pace.adjust(is_error=not is_well(begun))
    return begun


def test_errors_slow_the_pace_until_the_endpoint_responds_again_and_a_few_do_not(clock):
    pace = endpoints.Pace()
    assert begun_in_a_second(pace, clock, lambda number: number % 20) > 0.9 * endpoints.FULL_PACE
    failing = [begun_in_a_second(pace, clock, lambda _: False) for _ in range(5)]
    assert failing[-1] <= 1
    mended = [begun_in_a_second(pace, clock, lambda _: True) for _ in range(5)]
    assert mended[-1] > 0.9 * endpoints.FULL_PACE


async def test_rate_spaces_the_questions(clock):
    asked_at = []

    async def fetch(_):
        asked_at.append(clock.now - 1000)
        return Response(404, [], b"")

    endpoint = endpoints.Endpoint(Probe(path="/{key}", rate=4), fetch, ParsingPool())
    lookup = Lookup(({"key": "K"}, {"key": "k"}), Context(None), None)
    await asyncio.gather(endpoint.ask(lookup), endpoint.ask(lookup))
    assert asked_at == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("status", "asked", "pause_s"),
    [
        (429, b"7", 7),
        (429, b"", 1),
        (429, b"soon", 1),
        (429, b"9" * 400, 300),
        (503, b"Fri, 31 Dec 2999 23:59:59 GMT", 300),
        (503, b"", None),
        (500, b"7", None),
    ],
)
def test_retry_after(status, asked, pause_s):
    assert endpoints.requested_pause_s(Response(status, [(b"Retry-After", asked)], b"")) == pause_s


def test_an_event_is_retried_often_at_first_and_never_left_for_over_an_hour():
    assert max(map(retry_in_s, range(600))) <= 30
    assert retry_in_s(600) < retry_in_s(7 * 86400) == 3600
