"""the peak of memory with 1,000 responses of 1 MB at once, and 5,000 unfinished heads of 240 KB"""

import asyncio
import contextlib
import re
from pathlib import Path

from benchmarks.harness import crowd, judge, report
from benchmarks.harness.stage import Stage
from tests import rig

_RESPONSES, _BODY = 1000, bytes(10**6)
_HEADS = 5000
_UNFINISHED = b"POST /payments HTTP/1.1\r\n" + b"X-Padding: %b\r\n" % (b"x" * 60_000) * 4
_MOST_MIB = 512


async def run(options):
    crowd.allow_connections(_HEADS)
    runs = []
    async with Stage(options) as stage, rig.Backend() as backend:
        for load in (_large_responses, _unfinished_heads):
            url = await stage.postgres.new_database()
            async with rig.Proxy(backend.url, url, routes=[{"path": "/payments"}]) as proxy:
                results = await load(proxy, backend)
                status = Path(f"/proc/{proxy.process.pid}/status").read_text()
            runs.append(
                {
                    "contender": judge.PROXY,
                    "load": load.__name__.replace("_", " ").strip(),
                    "memory_mib": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024,
                    "right": results.count(True),
                    "wrong": results.count(False),
                }
            )
    report.table([{"load": run["load"], "peak MiB": str(run["memory_mib"])} for run in runs])
    return {"runs": runs}, [judge.memory(runs, judge.PROXY, _MOST_MIB), judge.soundness(runs)]


async def _large_responses(proxy, backend):
    backend.default = gate = rig.Gate(rig.answer(201, _BODY))

    async def is_paid(number):
        return (await proxy.pay(f"key-{number}")).body == _BODY

    results = asyncio.gather(*map(is_paid, range(_RESPONSES)))
    await gate.reached(_RESPONSES)
    gate.open()
    return await results


async def _unfinished_heads(proxy, backend):
    """A payment must get through meanwhile."""
    backend.default = rig.charge
    async with contextlib.AsyncExitStack() as held:
        for _ in range(_HEADS):
            connection = await held.enter_async_context(rig.Connection(proxy.port))
            connection.writer.write(_UNFINISHED)
            await connection.writer.drain()
        return [(await proxy.pay("key")).status == 201]
