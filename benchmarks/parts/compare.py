"""the proxy against nginx, a bare forwarder, idemkit, release 2 and its own other set-ups"""

import os

from benchmarks.harness import chart, judge, load, report
from benchmarks.harness.stage import RESULTS, Stage

WORKLOADS = ("first", "plain", "replay", "payout", "payout-replay", "lone", "unguarded")
_POOL_SIZES = (4, 8, 16, 32, 64)
_TRIAL_S = 1


async def run(options):
    workloads = options.only or WORKLOADS
    async with Stage(options) as stage:
        pools = await _best_pool_sizes(stage)
        proxy, bare, on_redis = await stage.proxy(), await stage.bare(), await stage.idemkit_redis()
        on_postgres = {size: await stage.idemkit_postgres(size) for size in set(pools.values())}
        nginx, release, peer = (
            await stage.nginx(),
            await stage.release_2(),
            on_postgres[pools["first"]],
        )
        ours = (await stage.with_jwt(), release, proxy)
        # Large bodies leave a heap scattered, which would slow only some of the contenders.
        large, release_large = await stage.proxy(), await stage.release_2()
        contenders = {
            "first": (*ours, bare, peer, on_redis, nginx),
            "plain": (release, proxy, peer),
            "replay": (*ours, on_redis, on_postgres[pools["replay"]]),
            "payout": (release_large, peer, large, nginx, bare),
            "payout-replay": (large, release_large),
            "lone": (release, proxy, peer, nginx),
            "unguarded": (proxy, bare),
        }
        turns = [(each, name) for name in workloads for each in contenders[name]]
        runs = await load.interleave(stage, turns)
    report.medians(runs)
    targets = judge.AGAINST_PEERS + judge.AGAINST_RELEASE_2 + judge.AGAINST_ITSELF
    verdicts = [*judge.ratios(runs, judge.among(runs, targets)), judge.memory(runs, judge.PROXY)]
    caption = (
        f"One process each, {load.CONNECTIONS} connections, {os.cpu_count()} shared cores. "
        f"Medians and ranges of {options.rounds} runs. Postgres is durable; Redis is not."
    )
    print("\nidemkit's pool: {first} for first requests, {replay} for replays".format(**pools))
    if not options.only:
        path = options.chart or RESULTS / "throughput.svg"
        path.write_text(chart.draw(runs, caption))
        print(f"The chart is in {path}")
    return {"runs": runs, "peer_pools": pools}, [*verdicts, judge.soundness(runs)]


async def _best_pool_sizes(stage):
    """For each workload, the pool with which idemkit is quickest on this machine's Postgres."""
    rates = {"first": {}, "replay": {}}
    if stage.options.peer_pool:
        return dict.fromkeys(rates, stage.options.peer_pool)
    for size in _POOL_SIZES:
        async with stage.for_a_while():
            peer = await stage.idemkit_postgres(size)
            await stage.seed(peer, load.REPLAYED_KEYS)  # which also warms it up
            for workload, by_size in rates.items():
                trial = await load.measure(stage, peer, workload, _TRIAL_S)
                report.progress(f"a pool of {size}", trial)
                by_size[size] = trial["rate"]
    return {workload: max(by_size, key=by_size.get) for workload, by_size in rates.items()}
