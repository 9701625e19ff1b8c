"""the slowest payment while malformed bodies of 8 MiB are sent to /api/decisions"""

import asyncio
import time
import uuid

from benchmarks.harness import judge, payment, report
from benchmarks.harness.stage import Stage
from tests.admin import huge

_MOST_MS = 100


async def run(options):
    async with Stage(options) as stage:
        proxy, times_ms, results = (await stage.proxy()).proxy, [], []
        for body in huge.of_many_values() + huge.of_long_texts():
            refusal = asyncio.create_task(proxy.api("POST", "/api/decisions", body))
            while not refusal.done():
                began = time.monotonic()
                results.append((await proxy.pay(str(uuid.uuid4()))).status == payment.STATUS)
                times_ms.append((time.monotonic() - began) * 1000)
            results.append(refusal.result().status == 400)
    slowest = max(times_ms)
    report.table([{"payments": str(len(times_ms)), "slowest ms": f"{slowest:.0f}"}])
    runs = [{"slowest_ms": slowest, "right": results.count(True), "wrong": results.count(False)}]
    verdict = judge.Verdict(
        "the slowest payment", f"under {_MOST_MS} ms", f"{slowest:.0f} ms", slowest < _MOST_MS
    )
    return {"runs": runs}, [verdict, judge.soundness(runs)]
