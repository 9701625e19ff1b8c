"""Citus with two workers and with four, against plain Postgres; it needs the Citus extension"""

import contextlib
import time

from benchmarks.harness import judge, load, records, report, servers
from benchmarks.harness.processes import BenchError, cpu_seconds
from benchmarks.harness.stage import Stage
from proxy.store import Store
from tests import rig
from tests.rig import citus

SHARDS, CROWD, COPIED = 32, 512, 250_000
PLAIN, TWO, FOUR = "plain Postgres", "Citus, 2 workers", "Citus, 4 workers"
CROWDED = f"first, {CROWD}"
MAX_CPU_RATIO, MAX_COORDINATOR_SHARE, MAX_SHARE_OF_FOUR = 4, 0.05, 0.6

# With no recovery, each distributed transaction leaves rows on the node that led it.
_SETTINGS = {"shared_buffers": "256MB", "citus.recover_2pc_interval": -1}
_DISTRIBUTED = "SELECT count(*) FROM pg_dist_transaction"


async def run(options):
    if not citus.is_installed():
        raise BenchError(citus.MISSING)
    async with contextlib.AsyncExitStack() as cleanup:
        stage = await cleanup.enter_async_context(Stage(options))
        clusters, proxies = {}, {PLAIN: await stage.proxy(PLAIN)}
        for name, workers in ((TWO, 2), (FOUR, 4)):
            cluster = citus.Citus(
                workers=workers, shards=SHARDS, node=servers.Postgres, **_SETTINGS
            )
            clusters[name] = await cleanup.enter_async_context(cluster)
        await cleanup.enter_async_context(stage.for_a_while())  # proxies end before their clusters
        for name, cluster in clusters.items():
            proxies[name] = await stage.proxy(name, cluster.url)
        before = await _distributed_transactions(clusters)
        runs = await _rounds(stage, proxies, clusters)
        distributed = await _distributed_transactions(clusters) - before
    report.table([_row(runs, *turn) for turn in _TURNS], text_columns=2)
    copy_s = await _time_distribution(options)
    print(f"\nDistributing {COPIED:,} records over two workers took {copy_s:.1f} s.")
    figures = {"runs": runs, "distributed": distributed, "copy_s": copy_s}
    return figures, _verdicts(runs, distributed)


async def _time_distribution(options):
    cluster = citus.Citus(distributed=False, node=servers.Postgres, **_SETTINGS)
    async with cluster:
        async with Stage(options) as stage:
            await stage.seed(await stage.proxy(TWO, cluster.url), 1)
        await records.keep_model(cluster.url)
        await records.reset(cluster.url, COPIED)
        with contextlib.closing(Store(cluster.url, timeout_s=rig.PATIENCE, lease_s=1)) as store:
            began = time.monotonic()
            await store.schema.distribute(SHARDS)
            return time.monotonic() - began


_TURNS = [
    *((name, workload) for workload in ("first", "replay") for name in (PLAIN, TWO)),
    *((name, CROWDED) for name in (PLAIN, TWO, FOUR)),
]


async def _rounds(stage, proxies, clusters):
    options, runs = stage.options, []
    for name in (PLAIN, TWO):
        await load.prepare(stage, proxies[name], "replay")
    for number in range(0 if options.warm_up else 1, options.rounds + 1):
        seconds = options.seconds if number else options.warm_up
        for name, workload in _TURNS if number % 2 else reversed(_TURNS):
            run = await _measure(stage, proxies[name], clusters.get(name), workload, seconds)
            report.progress(report.round_name(number, options.rounds), run)
            if number:
                runs.append(run)
    return runs


async def _measure(stage, proxy, cluster, workload, seconds):
    nodes = cluster.nodes if cluster else [stage.postgres]
    for node in nodes:
        await node.at_rest()
    kind, connections = ("first", CROWD) if workload == CROWDED else (workload, load.CONNECTIONS)
    before = [cpu_seconds(node.pid) for node in nodes]
    run = await load.measure(stage, proxy, kind, seconds, connections)
    used_us = [
        (cpu_seconds(node.pid) - earlier) * 1e6 / max(run["right"], 1)
        for node, earlier in zip(nodes, before, strict=True)
    ]
    coordinator_us, *workers_us = used_us if cluster else [0, *used_us]
    return run | {
        "workload": workload,
        "wal_bytes": None,
        "store_cpu_us": sum(used_us),
        "coordinator_share": coordinator_us / (sum(used_us) or 1),
        "busiest_us": max(workers_us),
    }


async def _distributed_transactions(clusters):
    urls = [node.url for cluster in clusters.values() for node in cluster.nodes]
    return sum([(await rig.sql(url, _DISTRIBUTED))[0][0] for url in urls])


def _row(runs, name, workload):
    own = judge.select(runs, name, workload)
    return {
        "workload": workload,
        "database": name,
        "a second": f"{judge.median(own, 'rate'):,.0f}",
        "range": report.spread(own),
        "proxy µs": f"{judge.median(own, 'cpu_us'):.0f}",
        "database µs": f"{judge.median(own, 'store_cpu_us'):.0f}",
        "busiest node µs": f"{judge.median(own, 'busiest_us'):.0f}",
        "coordinator": f"{judge.median(own, 'coordinator_share'):.1%}",
    }


def _verdicts(runs, distributed):
    def figure(name, which):
        return judge.median(judge.select(runs, name, CROWDED), which)

    def at_most(what, most, value, form):
        return judge.Verdict(what, f"at most {form(most)}", form(value), value <= most)

    times, percent = "{:.2f}x".format, "{:.1%}".format
    return [
        *judge.ratios(runs, [(workload, TWO, PLAIN, 0.35) for workload in ("first", "replay")]),
        at_most(
            f"the database's CPU for a first request, at {CROWD} connections: {TWO} / {PLAIN}",
            MAX_CPU_RATIO,
            figure(TWO, "store_cpu_us") / figure(PLAIN, "store_cpu_us"),
            times,
        ),
        at_most(
            "the coordinator's share of that CPU",
            MAX_COORDINATOR_SHARE,
            figure(TWO, "coordinator_share"),
            percent,
        ),
        at_most(
            f"the busiest worker's CPU for a first request: {FOUR} / {TWO}",
            MAX_SHARE_OF_FOUR,
            figure(FOUR, "busiest_us") / figure(TWO, "busiest_us"),
            times,
        ),
        judge.Verdict("distributed transactions", "none", str(distributed), distributed == 0),
        judge.soundness(runs),
    ]
