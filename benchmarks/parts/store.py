"""the store alone, with no HTTP: a claim and a completion for each payment"""

import asyncio
import itertools
import time

from benchmarks.harness import judge, payment, records, report
from benchmarks.harness.processes import cpu_seconds
from benchmarks.harness.servers import Postgres
from proxy import background
from proxy.config import load
from proxy.core import digests
from proxy.core.records import AttemptResult, Claim, new_attempt
from proxy.core.transitions import Event
from proxy.messages import Response
from proxy.store import Store
from tests.rig import sql

AT_ONCE = (1, 8, 64, 512)  # the more payments are open, the larger the batches
_DIGEST = digests.scope_digest([])  # any 32 bytes do as a scope and as a fingerprint
_HEADERS = [
    (b"Server", b"nginx/1.22.1"),
    (b"Date", b"Thu, 01 Jan 2026 00:00:00 GMT"),
    (b"Content-Type", b"application/json"),
]
_COMPLETED = f"SELECT count(*) FROM {records.TABLE} WHERE state = 'completed'"


async def run(options):
    settings, runs = load(None, needs_upstream=False), []
    async with Postgres() as postgres, asyncio.TaskGroup() as tasks:
        store = Store.connect(postgres.url, settings)
        await store.schema.migrate()
        jobs = tasks.create_task(background.run([*store.attempts.jobs(), *store.retention.jobs()]))
        for number in range(0 if options.warm_up else 1, options.rounds + 1):
            for at_once in AT_ONCE:
                await postgres.at_rest()
                seconds = options.seconds if number else options.warm_up
                run = await _measure(postgres, store, settings.rules[0].policy, at_once, seconds)
                report.progress(report.round_name(number, options.rounds), run)
                if number:
                    runs.append(run)
        jobs.cancel()
        store.close()
    report.table([_row(judge.select(runs, f"{n} at once", "store")) for n in AT_ONCE])
    return {"runs": runs}, [judge.soundness(runs)]


async def _measure(postgres, store, policy, at_once, seconds):
    series, numbers = payment.new_series(), itertools.count()

    async def keep_paying():
        while time.monotonic() < began + seconds:
            await _pay(store, policy, payment.KEY % (series, next(numbers)))

    [[completed_before]] = await sql(postgres.url, _COMPLETED)
    wal_bytes, store_cpu_s = await postgres.wal_bytes(), cpu_seconds(postgres.pid)
    cpu_s, began = time.process_time(), time.monotonic()
    await asyncio.gather(*(keep_paying() for _ in range(at_once)))
    cpu_s, took_s = time.process_time() - cpu_s, time.monotonic() - began
    store_cpu_s = cpu_seconds(postgres.pid) - store_cpu_s
    wal_bytes = await postgres.wal_bytes() - wal_bytes
    [[completed]] = await sql(postgres.url, _COMPLETED)
    right = completed - completed_before
    return {
        "contender": f"{at_once} at once",
        "workload": "store",
        "right": right,
        "wrong": next(numbers) - right,
        "rate": right / took_s,
        "cpu_us": cpu_s * 1e6 / max(right, 1),
        "store_cpu_us": store_cpu_s * 1e6 / max(right, 1),
        "wal_bytes": wal_bytes / max(right, 1),
    }


async def _pay(store, policy, key):
    record_id = digests.record_id(_DIGEST, key)
    claim = Claim(
        record_id, new_attempt(), key, "payments", "POST", payment.GUARDED_PATH, policy, _DIGEST
    )
    if await store.records.claim(claim) is None:
        store.attempts.hold(claim)
        response = Response(payment.STATUS, _HEADERS, (payment.ANSWER % key).encode())
        await store.attempts.end(
            AttemptResult(claim, Event.SUCCEED, status=response.status, response=response)
        )


def _row(runs):
    return {
        "payments": runs[0]["contender"],
        "a second": f"{judge.median(runs, 'rate'):,.0f}",
        "range": report.spread(runs),
        "Python µs": f"{judge.median(runs, 'cpu_us'):.0f}",
        "Postgres µs": f"{judge.median(runs, 'store_cpu_us'):.0f}",
        "WAL B": f"{judge.median(runs, 'wal_bytes'):,.0f}",
    }
