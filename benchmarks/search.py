"""How long the records API takes among a million rows: python -m benchmarks.search [ROWS]

It fills a database of its own, starts a proxy on it, and times whole HTTP requests one at a time.
"""

import asyncio
import random
import statistics
import sys
import time
import uuid

from benchmarks.harness.servers import execute
from tests import rig
from tests.admin import crowd

REQUESTS = 100


_INDEXES = """SELECT indexname, indexdef FROM pg_indexes
    WHERE tablename = 'idempotency_records' AND indexname NOT LIKE '%pkey'"""


async def _fill(url, rows):
    """The indexes are built afterwards, which is several times as fast."""
    indexes = await rig.sql(url, _INDEXES)
    drops = "".join(f"DROP INDEX {name};" for name, _ in indexes)
    await execute(
        url, drops + "ALTER TABLE idempotency_records DROP CONSTRAINT idempotency_records_pkey"
    )
    await crowd.fill(url, rows, one_in_doubt_of=100)
    builds = "".join(f"{definition};" for _, definition in indexes)
    await execute(url, builds + "ALTER TABLE idempotency_records ADD PRIMARY KEY (id); ANALYZE")


async def measure(server_url, rows):
    keys = random.Random(1)

    def any_key():
        return f"key-{keys.randint(1, rows)}"

    targets = {
        "a key": lambda: f"/api/records?key={any_key()}",
        "a remembered value": lambda: f"/api/records?remembered=order:A-{keys.randint(1, rows)}",
        "a value that nobody has": lambda: f"/api/records?remembered=*:B-{keys.randint(1, rows)}",
        "an attempt": lambda: f"/api/records?attempt={crowd.attempt_of(any_key())}",
        "an attempt that is gone": lambda: f"/api/records?attempt={uuid.uuid4()}",
        "in doubt, first page": lambda: "/api/records?state=in_doubt",
        "completed, first page": lambda: "/api/records?state=completed",
        "a route with no records": lambda: "/api/records?route=none",
        "the audit trail of a key": lambda: f"/api/audit?key=key-{keys.randrange(1, rows, 10)}",
    }
    async with (
        rig.fresh_database(server_url) as url,
        rig.Backend() as backend,
        rig.Proxy(backend.url, url) as proxy,
    ):
        await proxy.stop()  # it has made the tables
        await _fill(url, rows)
        await proxy.start()
        print(f"{rows:,} records, {rows // 100:,} in doubt; {REQUESTS} requests each, in ms")
        print(f"{'':26}{'found':>6}{'median':>8}{'slowest':>9}")
        for name, target in targets.items():
            times_ms = []
            for _ in range(REQUESTS):
                started = time.perf_counter()
                reply = await proxy.api("GET", target())
                times_ms.append((time.perf_counter() - started) * 1000)
                assert reply.status == 200, reply.body
            found = len(reply.json.get("records", reply.json.get("entries")))
            print(f"{name:26}{found:6}{statistics.median(times_ms):8.1f}{max(times_ms):9.1f}")
        for name in ("--csv", "--json"):
            started = time.perf_counter()
            export = await proxy.cli("records", "audit", "--all", name)
            assert export.stdout.count('"key-') == len(range(1, rows + 1, 10)), export.stderr
            print(f"records audit --all {name}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    with rig.database_server() as server_url:
        asyncio.run(measure(server_url, int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
