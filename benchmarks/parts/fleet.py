"""the connections and the database's CPU that 50 idle proxies take"""

import asyncio

from benchmarks.harness import report
from benchmarks.harness.processes import cpu_seconds
from benchmarks.harness.stage import Stage
from tests import rig

_SIZES = (1, 10, 50)
_SETTLING_S = 5
_CONNECTIONS = """SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()"""


async def run(options):
    rows, proxies = [], []
    async with Stage(options, max_connections=500) as stage:
        url = await stage.postgres.new_database()
        for size in _SIZES[: 2 if options.quick else None]:
            while len(proxies) < size:
                proxies.append(await stage.proxy(database_url=url))
            await asyncio.sleep(_SETTLING_S)
            pids = (stage.postgres.pid, proxies[0].pid)
            before = [cpu_seconds(pid) for pid in pids]
            await asyncio.sleep(options.seconds)
            database, proxy = (
                (cpu_seconds(pid) - was) / options.seconds
                for pid, was in zip(pids, before, strict=True)
            )
            [[connections]] = await rig.sql(url, _CONNECTIONS)
            rows.append(
                {
                    "idle proxies": str(size),
                    "connections": str(connections),
                    "database, of one core": f"{database:.1%}",
                    "one proxy, of one core": f"{proxy:.1%}",
                }
            )
    report.table(rows)
    return {"runs": rows}, []
