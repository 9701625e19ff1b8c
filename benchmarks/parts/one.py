"""one contender under one workload, for profiling"""

import asyncio
import contextlib
import os

from benchmarks.harness import judge, load, report
from benchmarks.harness.processes import BenchError, started
from benchmarks.harness.stage import Stage

CONTENDERS = {
    "proxy": Stage.proxy,
    "jwt": Stage.with_jwt,
    "changing": Stage.changing,
    "release-2": Stage.release_2,
    "nginx": Stage.nginx,
    "bare": Stage.bare,
    "idemkit-postgres": Stage.idemkit_postgres,
    "idemkit-redis": Stage.idemkit_redis,
}
_LACKS = {
    "nginx": judge.REPLAYS,
    "bare": judge.REPLAYS,
    "idemkit-postgres": ("unguarded",),
    "idemkit-redis": ("unguarded",),
}
_PROFILER_GRACE_S = 60


async def run(options):
    workload = options.workload
    if workload in _LACKS.get(options.contender, ()):
        raise BenchError(f"{options.contender} has no {judge.WORKLOADS[workload]}")
    async with Stage(options) as stage:
        contender = await CONTENDERS[options.contender](stage)
        await load.prepare(stage, contender, workload)
        if options.warm_up:
            await load.measure(stage, contender, workload, options.warm_up, options.connections)
        names = {"PID": str(contender.pid), "DATABASE_URL": contender.database_url or ""}
        report.note(" ".join(f"{name}={value}" for name, value in names.items()))
        with started("sh", "-c", options.beside, env={**os.environ, **names}) as beside:
            runs = [
                await load.measure(stage, contender, workload, options.seconds, options.connections)
            ]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PROFILER_GRACE_S):
                    while beside.poll() is None:
                        await asyncio.sleep(0.1)
    report.medians(runs)
    return {"runs": runs}, [judge.soundness(runs)]
