"""a reload that changes the key scheme, over a million records against over one"""

import statistics
import time
from datetime import datetime

from benchmarks.harness import judge, payment, records, report
from benchmarks.harness.servers import execute
from benchmarks.harness.stage import Stage

_NEW_ROUTES = 60


async def run(options):
    async with Stage(options, **records.WHILE_FILLING) as stage:
        full_url, empty_url = await records.with_model(stage), await records.with_model(stage)
        await records.fill(stage.postgres, full_url, options.records)
        await execute(full_url, "CHECKPOINT")
        full = await stage.proxy(f"{options.records:,} records", full_url)
        empty = await stage.proxy("one record", empty_url)
        times_ms = {full.name: [], empty.name: []}
        for number in range(options.rounds):
            for each in (full, empty) if number % 2 else (empty, full):
                times_ms[each.name].append(await _reload_ms(each, number))
    report.table(
        [
            {
                "a reload over": name,
                "median ms": f"{statistics.median(its):.0f}",
                "slowest ms": f"{max(its):.0f}",
            }
            for name, its in times_ms.items()
        ]
    )
    what = f"a reload: over {full.name} / over one"
    return {"times_ms": times_ms}, [judge.cost(what, *times_ms.values(), judge.MAX_RELOAD_COST)]


async def _reload_ms(contender, number):
    """Each reload brings a scheme and routes that the database has not seen."""
    paths = [payment.GUARDED_PATH, *(f"/{number}/{each}" for each in range(_NEW_ROUTES))]
    routes = [{"path": path, "namespace": f"header:X-Shop-{number}"} for path in paths]
    began = time.time()
    line = await contender.reload(routes=routes)
    return (datetime.fromisoformat(line["time"]).timestamp() - began) * 1000
