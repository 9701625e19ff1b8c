"""The parts of the benchmark that judge. Nothing here is timed."""

import asyncio
from contextlib import closing, suppress
from xml.etree import ElementTree

import pytest

from benchmarks.harness import chart, crowd, judge, payment
from benchmarks.harness.judge import BARE, ON_REDIS, PROXY, Tally
from tests.rig import eventually, free_port


def runs_of(contender, *rates, workload="first", **figures):
    return [{"contender": contender, "workload": workload, "rate": r, **figures} for r in rates]


@pytest.mark.parametrize(
    ("workload", "tally", "backend_calls", "right_and_wrong"),
    [
        pytest.param("first", Tally(110, 100, 0, 0), 107, (100, 0), id="some are still open"),
        pytest.param("first", Tally(100, 70, 0, 30), 70, (70, 30), id="errors"),
        pytest.param("first", Tally(100, 60, 40, 0), 60, (60, 40), id="keys that were not new"),
        pytest.param("first", Tally(100, 100, 0, 0), 25, (25, 75), id="never forwarded"),
        pytest.param("first", Tally(100, 100, 0, 0), 110, (90, 10), id="forwarded twice"),
        pytest.param("unguarded", Tally(100, 100, 0, 0), 0, (0, 100), id="cached"),
        pytest.param("replay", Tally(110, 0, 100, 0), 0, (100, 0), id="replays"),
        pytest.param("replay", Tally(100, 20, 80, 0), 20, (80, 20), id="forgotten keys"),
        pytest.param("replay", Tally(100, 0, 100, 0), 30, (70, 30), id="marked but forwarded"),
        pytest.param("replay", Tally(100, 0, 100, 0), 200, (0, 200), id="never below zero"),
    ],
)
def test_only_right_answers_count(workload, tally, backend_calls, right_and_wrong):
    assert judge.score(workload, tally, backend_calls) == right_and_wrong


def test_a_wrong_answer_or_a_silent_contender_voids_the_run():
    sound = {"right": 100, "wrong": 0}
    assert judge.soundness([sound, sound]).met
    assert not judge.soundness([sound, {"right": 100, "wrong": 1}]).met
    assert not judge.soundness([sound, {"right": 0, "wrong": 0}]).met


def test_a_target_is_judged_by_the_medians_of_its_own_workload():
    runs = [
        *runs_of(PROXY, 600, 100, 9000),
        *runs_of(PROXY, 1, 1, 1, workload="replay"),
        *runs_of(ON_REDIS, 300, 200, 900),
        *runs_of(BARE, 924, 924, 924),
    ]
    targets = [("first", PROXY, ON_REDIS, 2.0), ("first", PROXY, BARE, 0.65)]
    exactly, just_under = judge.ratios(runs, targets)
    assert (exactly.measured, exactly.met) == ("2.00x (0.50 to 10.00)", True)
    assert not just_under.met  # 0.649 is not rounded up


def test_a_peer_that_answers_nothing_is_not_beaten():
    runs = [*runs_of(PROXY, 600), *runs_of(ON_REDIS, 0)]
    [verdict] = judge.ratios(runs, [("first", PROXY, ON_REDIS, 2.0)])
    assert not verdict.met


def test_memory_is_judged_by_the_contenders_own_peak():
    runs = [*runs_of(PROXY, 1, 1, memory_mib=80), *runs_of(BARE, 1, memory_mib=500)]
    assert judge.memory(runs, PROXY).met
    assert not judge.memory([*runs, *runs_of(PROXY, 1, memory_mib=120)], PROXY).met


@pytest.mark.parametrize(
    ("sizes", "has_stopped"),
    [
        ([100, 200, 300, 400, 500, 600], False),
        ([100, 200, 300, 300, 315, 330], False),
        ([100, 200, 300, 300, 301, 302], True),
        ([100, 200, 300, 150, 250, 300], True),
    ],
)
def test_a_table_that_still_grows_is_noticed(sizes, has_stopped):
    samples = [{"bytes": size, "right": 10} for size in sizes]
    assert judge.plateau(samples, bytes_per_record=10).met is has_stopped


def test_the_charts_bars_are_the_medians_to_one_scale():
    runs = [
        *runs_of(PROXY, 900, 1000, 4000),
        *runs_of(ON_REDIS, 500),
        *runs_of(PROXY, 2000, workload="replay"),
    ]
    svg = ElementTree.fromstring(chart.draw(runs, "R&D <laptop>"))
    widths = [float(bar.get("width")) for bar in svg.findall("{*}rect")]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 0.5, 2], rel=0.01)
    assert {"1,000", "500", "2,000", "R&D <laptop>"} <= set(svg.itertext())


def test_replays_of_a_payout_are_compared_with_forwarding_it():
    runs = [*runs_of(PROXY, 600, workload="payout-replay"), *runs_of(BARE, 1000, workload="payout")]
    [verdict] = judge.ratios(runs, [("payout-replay", PROXY, BARE, 0.5)])
    assert verdict.measured.startswith("0.60x") and verdict.met


def test_only_targets_whose_both_sides_ran_are_judged():
    runs = [*runs_of(PROXY, 1), *runs_of(BARE, 1), *runs_of(ON_REDIS, 1, workload="replay")]
    assert judge.among(runs, judge.AGAINST_PEERS) == [("first", PROXY, BARE, 1.0)]


def test_a_cost_is_judged_by_the_medians():
    assert judge.cost("", [1, 6, 90], [2, 2, 2], 3).met
    assert not judge.cost("", [1, 7, 7], [2, 2, 90], 3).met
    assert not judge.cost("", [0], [0], 3).met


@pytest.mark.parametrize(
    ("changed", "met"),
    [
        ({}, [True, True]),
        ({"answered": 69}, [False, True]),
        ({"untold": 10}, [True, False]),
        ({"reached": 1.5}, [False, False]),
    ],
)
def test_a_flood_must_be_offered_answered_and_told(changed, met):
    run = {"times": 2, "reached": 2, "capacity": 100, "answered": 70, "charged": 1000, "untold": 9}
    assert [verdict.met for verdict in judge.under_flood(run | changed)] == met


def steps_of(*answered):
    loads = ((0.5, 0.5), (1, 1), (3, 3), (10, 6))
    return [
        {"times": times, "reached": reached, "offered": 100 * reached, "answered": rate}
        for (times, reached), rate in zip(loads, answered, strict=True)
    ]


def test_overload_is_judged_against_the_peak_and_says_what_was_really_offered():
    after = {"times": 0.8, "offered": 80, "answered": 80}
    bends = judge.under_overload(steps_of(50, 100, 70, 50), after)
    assert [verdict.met for verdict in bends] == [True] * 4
    assert "6.0x, the most of 10x" in bends[2].what
    breaks = judge.under_overload(steps_of(47, 100, 69, 49), {**after, "answered": 75})
    assert [verdict.met for verdict in breaks] == [False] * 4


def test_the_overload_curve_falls_where_answers_do():
    svg = ElementTree.fromstring(chart.draw_overload({PROXY: steps_of(50, 100, 50, 0)}, ""))
    points = svg.find("{*}polyline").get("points").split()
    half, peak, half_again, none = (float(point.split(",")[1]) for point in points)
    assert peak < half == half_again == pytest.approx((peak + none) / 2, abs=0.1)


async def test_the_crowd_retries_with_the_same_bytes_and_counts_only_right_answers():
    tries, port = {}, free_port()

    async def refuse_then_stall_then_answer(reader, writer):
        with closing(writer), suppress(EOFError, OSError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            fields = dict(line.split(": ") for line in head.splitlines()[1:-1])
            key, body = (
                fields["Idempotency-Key"],
                await reader.readexactly(int(fields["Content-Length"])),
            )
            tries.setdefault(key, []).append(body)
            if len(tries[key]) == 2:
                await reader.read()
                return
            status, answer = (503, "") if len(tries[key]) == 1 else (201, payment.ANSWER % key)
            answer = answer.upper() if key.endswith("1") else answer
            framing = f"Content-Length: {len(answer)}\r\nConnection: close"
            writer.write(f"HTTP/1.1 {status} -\r\n{framing}\r\n\r\n{answer}".encode())

    callers = crowd.Crowd(port, patience_s=0.3, pause_s=0)

    def seen():
        return {how for second in list(callers.seconds.values()) for how in list(second)}

    async with await asyncio.start_server(refuse_then_stall_then_answer, "127.0.0.1", port):
        running = asyncio.create_task(asyncio.to_thread(callers.run, [20] * 30))
        try:
            await eventually(lambda: seen() >= {"answered", "wrong", "refused", "gave_up"})
        finally:
            callers.is_stopped = True
            await running
    assert all(len(bodies) <= 3 and len(set(bodies)) == 1 for bodies in tries.values())
    assert len({bodies[0] for bodies in tries.values()}) == len(tries)
