"""a table of millions of records, with the sweeper at work, against an empty one"""

import shutil
import time

from benchmarks.harness import judge, load, records, report
from benchmarks.harness.processes import BenchError
from benchmarks.harness.servers import execute
from benchmarks.harness.stage import Stage

_DISK_BYTES_PER_RECORD = 1000  # with room to sort the indexes
_DISK_BYTES_FOR_WAL = 4 * 10**9


async def run(options):
    needed = options.records * _DISK_BYTES_PER_RECORD + _DISK_BYTES_FOR_WAL
    if (free := shutil.disk_usage("/tmp").free) < needed:
        raise BenchError(
            f"{options.records:,} records need {needed / 1e9:.0f} GB in /tmp, which has "
            f"{free / 1e9:.0f} GB free. Make room, or lower --records."
        )
    async with Stage(options, **records.WHILE_FILLING) as stage:
        full_url, empty_url = await records.with_model(stage), await records.with_model(stage)
        filled = await _fill(stage, full_url, options.records)
        full = await stage.proxy(judge.FULL, full_url, **records.FIELDS)
        empty = await stage.proxy(judge.EMPTY, empty_url, **records.FIELDS)
        full.stored_keys, empty.stored_keys = options.records, load.REPLAYED_KEYS

        async def before_turn(contender, seconds):
            if contender is empty:
                await records.reset(empty_url, load.REPLAYED_KEYS)
            else:  # all due before its turn ends, or its sweeper would slow the other down
                await records.add_expiring(full_url, options.expiring * seconds, seconds - 1)

        turns = [(each, workload) for workload in ("first", "replay") for each in (full, empty)]
        runs = await load.interleave(stage, turns, before_turn=before_turn)
        await records.reset(empty_url, 1)
        await load.measure(stage, empty, "first", options.seconds)
        written = await records.weigh(empty_url)
        swept = (await records.activity(full_url))["swept"]

    report.medians(runs)
    weights = {"filled by SQL, no dead rows": filled, "just written by the proxy": written}
    report.table([_bytes_each(name, weight) for name, weight in weights.items()])
    verdicts = [
        *judge.ratios(runs, judge.AGAINST_EMPTY),
        judge.memory(runs, judge.FULL),
        judge.Verdict("records swept meanwhile", "some", f"{swept:,}", swept > 0),
        judge.soundness(runs),
    ]
    return {"runs": runs, "filled": filled, "written": written, "swept": swept}, verdicts


async def _fill(stage, url, count):
    """Leaves Postgres with its usual settings and nothing left to write."""
    began, postgres = time.monotonic(), stage.postgres
    await records.fill(postgres, url, count)
    weight = await records.weigh(url)
    for name in records.WHILE_FILLING:
        del postgres.settings[name]
    await execute(url, "CHECKPOINT")
    await postgres.restart()
    # A server that has been up for a day has its busiest index in memory.
    await execute(url, f"CREATE EXTENSION pg_prewarm; SELECT pg_prewarm('{records.TABLE}_pkey')")
    report.note(f"  {weight['records']:,} records in {time.monotonic() - began:.0f} s")
    return weight


def _bytes_each(name, weight):
    count = max(weight["records"], 1)
    return {
        "bytes for each record": name,
        "records": f"{weight['records']:,}",
        "table": f"{weight['table_bytes'] / count:.0f}",
        "indexes": f"{weight['index_bytes'] / count:.0f}",
        "in all": f"{weight['bytes'] / count:.0f}",
    }
