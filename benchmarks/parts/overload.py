"""100 KB payouts at 0.5x to 10x capacity, from callers that give up and retry

The load rises in steps with no rest between them, and the second half of each step is counted.
"""

import asyncio
import os
import statistics

from benchmarks.harness import chart, crowd, judge, load, payment, report
from benchmarks.harness.processes import family, resident_mib
from benchmarks.harness.stage import RESULTS, Stage

STEPS = (0.5, 1, 2, 3, 5, 10)
_AFTER, _RECOVERY_S, _AFTER_S = 0.8, 5, 4
_CAPACITY_S = 4


async def run(options):
    crowd.allow_connections(crowd.MAX_CONNECTIONS)
    runs = []
    async with Stage(options) as stage:
        for start in (stage.proxy, stage.release_2, stage.idemkit_postgres):
            async with stage.for_a_while():
                runs.append(await _climb(stage, await start()))
    report.table([row for run in runs for row in _rows(run)], text_columns=2)
    report.table([_totals(run) for run in runs])
    caption = (
        f"100 KB bodies, one process each, {os.cpu_count()} shared cores. "
        f"Callers give up after {crowd.PATIENCE_S} s and retry."
    )
    path = options.chart or RESULTS / "overload.svg"
    path.write_text(chart.draw_overload({run["contender"]: run["steps"] for run in runs}, caption))
    print(f"\nThe chart is in {path}")
    verdicts = [
        *judge.under_overload(runs[0]["steps"], runs[0]["after"]),
        judge.memory(runs, judge.PROXY, judge.MAX_OVERLOADED_MEMORY_MIB),
        judge.soundness(runs),
    ]
    return {"runs": runs}, verdicts


async def _climb(stage, contender):
    seconds = stage.options.seconds
    await stage.pay(contender, payment.new_series(), 16, payment.payouts())  # starts any helper
    if stage.options.warm_up:
        await load.measure(stage, contender, "payout", stage.options.warm_up)
    closed_loop = await load.measure(stage, contender, "payout", _CAPACITY_S)
    report.progress("capacity", closed_loop)
    capacity, calls = max(closed_loop["rate"], 1), await stage.backend.calls()
    loads = [times for times in STEPS for _ in range(seconds)]
    loads += [_AFTER] * (_RECOVERY_S + _AFTER_S)
    callers, memory_mib = crowd.Crowd(contender.port), 0
    running = asyncio.create_task(asyncio.to_thread(callers.run, [capacity * x for x in loads]))
    try:
        while not (await asyncio.wait([running], timeout=0.5))[0]:
            memory_mib = max(memory_mib, resident_mib(family(contender.pid)))
    finally:
        callers.is_stopped = True
        await running

    def step(times, start, end):
        counted = range(start, end)
        rates = {
            name: statistics.fmean(callers.seconds[second][name] for second in counted)
            for name in ("offered", "answered", "refused", "gave_up", "broken")
        }
        waits = [wait for second in counted for wait in callers.latencies[second]]
        p50_ms = statistics.median(waits) * 1000 if waits else None
        return {"times": times, "reached": rates["offered"] / capacity, **rates, "p50_ms": p50_ms}

    return {
        "contender": contender.name,
        "capacity": capacity,
        "steps": [
            step(times, at * seconds + seconds // 2, (at + 1) * seconds)
            for at, times in enumerate(STEPS)
        ],
        "after": step(_AFTER, len(loads) - _AFTER_S, len(loads)),
        "charged": await stage.backend.count() - calls,
        "right": sum(each["answered"] for each in callers.seconds.values()),
        "wrong": sum(each["wrong"] for each in callers.seconds.values()),
        "memory_mib": memory_mib,
    }


def _rows(run):
    for step in (*run["steps"], run["after"]):
        yield {
            "contender": run["contender"],
            "load": f"{step['reached']:.1f}x" + (", afterwards" if step is run["after"] else ""),
            "offered": f"{step['offered']:,.0f}",
            "answered": f"{step['answered']:,.0f}",
            "refused": f"{step['refused']:,.0f}",
            "no answer": f"{step['gave_up'] + step['broken']:,.0f}",
            "p50 ms": "" if step["p50_ms"] is None else f"{step['p50_ms']:,.0f}",
        }


def _totals(run):
    return {
        "contender": run["contender"],
        "capacity, a second": f"{run['capacity']:,.0f}",
        "charged": f"{run['charged']:,}",
        "told so": f"{run['right']:,}",
        "MiB": f"{run['memory_mib']:,.0f}",
    }
