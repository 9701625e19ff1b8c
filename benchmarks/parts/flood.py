"""small payments at 2x and 3x capacity, at a proxy with one core; callers give up after 2 s

The load is an open loop, and nobody retries. Each load meets a new proxy. The rates are those of
the second half of a run, and the count of callers who were charged but not told is of all of it.
"""

import asyncio
import contextlib
import statistics

import psutil

from benchmarks.harness import crowd, judge, load, payment, report
from benchmarks.harness.processes import BenchError, family
from benchmarks.harness.stage import Stage

_PATIENCE_S, _CAPACITY_S = 2, 2
_MAX_CONNECTIONS = 18_000  # A stalled proxy holds two seconds of the load, one connection each.


async def run(options):
    crowd.allow_connections(_MAX_CONNECTIONS)
    runs = []
    with _one_core_aside() as core:
        async with Stage(options) as stage:
            for start in (stage.proxy,) if options.quick else (stage.proxy, stage.release_2):
                for times in judge.FLOOD_SHARES:
                    async with stage.for_a_while():
                        contender = await start()
                        for process in family(contender.pid):
                            for thread in process.threads():
                                psutil.Process(thread.id).cpu_affinity([core])
                        runs.append(await _flood(stage, contender, times))
    report.table([_row(each) for each in runs], text_columns=2)
    ours = [each for each in runs if each["contender"] == judge.PROXY]
    verdicts = [verdict for each in ours for verdict in judge.under_flood(each)]
    return {"runs": runs}, [*verdicts, judge.soundness(ours)]


@contextlib.contextmanager
def _one_core_aside():
    """This process, and so the load, the backend and Postgres, keep off the core that it gives."""
    this = psutil.Process()
    cores = this.cpu_affinity() if hasattr(this, "cpu_affinity") else []
    if len(cores) < 2:
        raise BenchError("`flood` needs Linux and two cores, to give the proxy one of its own")
    this.cpu_affinity(cores[:-1])
    try:
        yield cores[-1]
    finally:
        this.cpu_affinity(cores)


async def _flood(stage, contender, times):
    seconds = stage.options.seconds
    if stage.options.warm_up:
        await load.measure(stage, contender, "first", stage.options.warm_up)
    closed_loop = await load.measure(stage, contender, "first", _CAPACITY_S)
    report.progress("capacity", closed_loop)
    capacity, calls = max(closed_loop["rate"], 1), await stage.backend.calls()
    callers = crowd.Crowd(
        contender.port,
        _PATIENCE_S,
        tries=1,
        bodies=[payment.BODY],
        max_connections=_MAX_CONNECTIONS,
    )
    rates = [capacity * times] * seconds + [0] * (
        _PATIENCE_S + 1
    )  # The last callers get their time.
    try:
        await asyncio.to_thread(callers.run, rates)
    finally:
        callers.is_stopped = True

    def rate(name):
        return statistics.fmean(
            callers.seconds[each][name] for each in range(seconds // 2, seconds)
        )

    charged = await stage.backend.calls(quiet_s=1) - calls
    told = sum(each["answered"] for each in callers.seconds.values())
    return {
        "contender": contender.name,
        "times": times,
        "capacity": capacity,
        "reached": rate("offered") / capacity,
        "answered": rate("answered"),
        "refused": rate("refused"),
        "charged": charged,
        "untold": charged - told,
        "right": told,
        "wrong": sum(each["wrong"] for each in callers.seconds.values()),
    }


def _row(run):
    return {
        "contender": run["contender"],
        "load": f"{run['reached']:.1f}x",
        "capacity": f"{run['capacity']:,.0f}",
        "answered in time": f"{run['answered']:,.0f}",
        "refused": f"{run['refused']:,.0f}",
        "charged": f"{run['charged']:,}",
        "not told": f"{run['untold']:,}",
    }
