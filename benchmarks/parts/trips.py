"""round trips to the database for one payment, also behind PgBouncer and during a change"""

import asyncio
import statistics

from benchmarks.harness import judge, payment, report
from benchmarks.harness.servers import execute
from benchmarks.harness.stage import Stage
from tests.rig import Link
from tests.rig.support import write
from tests.store.bouncer import bouncer

_PAYMENTS, _DELAY_S = 21, 0.01
_STARTS = {
    judge.PROXY: Stage.proxy,
    judge.CHANGING: Stage.changing,
    judge.RELEASE_2: Stage.release_2,
}


async def run(options):
    rows, verdicts = [], []
    async with Stage(options) as stage, bouncer(stage.postgres) as pooler_url:
        for name, start in _STARTS.items():
            direct = await _count(stage, start, stage.postgres.url, pooler=False)
            pooled = await _count(stage, start, pooler_url, pooler=True)
            rows.append(
                {"round trips": name, "direct": str(direct), "behind PgBouncer": str(pooled)}
            )
            if name == judge.PROXY:
                verdicts.append(judge.round_trips(name, direct))
                verdicts.append(judge.round_trips(f"{name}, behind PgBouncer", pooled))
    report.table(rows)
    return {"round_trips": rows}, verdicts


async def _count(stage, start, url, *, pooler):
    """The median leaves the proxy's background work out."""
    await execute(stage.postgres.url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    counts = []
    async with _CountingLink.to_database(url) as link, stage.for_a_while():
        proxy = await start(stage, database_url=link.url, database={"pooler": pooler})
        for _ in range(_PAYMENTS):
            before = link.trips
            await stage.pay(proxy, payment.new_series(), 1)
            counts.append(link.trips - before)
    return statistics.median(counts)


class _CountingLink(Link):
    """It holds each answer back a little, so that whatever is sent without waiting is one trip."""

    trips = 0

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(*self.target)
        is_answered = True

        async def relay_answers():
            nonlocal is_answered
            while data := await from_server.read(2**20):
                await asyncio.sleep(_DELAY_S)
                is_answered = True
                write(to_client, data)

        answers = asyncio.create_task(relay_answers())
        try:
            while data := await from_client.read(2**20):
                self.trips += is_answered
                is_answered = False
                write(to_server, data)
        finally:
            answers.cancel()
            to_server.close()
