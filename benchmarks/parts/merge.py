"""the CPU time of a 1 MB replay with `replay_merge`, against one without"""

import itertools
import json
import statistics
import time

from benchmarks.harness import judge, payment, report
from benchmarks.harness.processes import BenchError, cpu_seconds
from benchmarks.harness.stage import Stage
from tests import rig

_KEYS = [payment.KEY % (payment.STORED_SERIES, number) for number in range(8)]
_PAYOUTS_IN_AN_ANSWER = 10
_MERGED = {"duplicate": True}


async def run(options):
    async with Stage(options) as stage, rig.Backend() as backend:
        backend.default, upstream = _answer, {"url": backend.url}
        merging = await stage.proxy(
            judge.MERGING, upstream=upstream, defaults={"replay_merge": _MERGED}
        )
        plain = await stage.proxy(upstream=upstream)
        replays = {
            merging.name: await _store(merging, _MERGED),
            plain.name: await _store(plain, {}),
        }
        cpu_ms = {name: [] for name in replays}
        for number in range(options.rounds):
            for each in (merging, plain) if number % 2 else (plain, merging):
                cpu_ms[each.name].append(await _cpu_ms(each, replays[each.name], options.seconds))
    report.table(
        [
            {"a 1 MB replay": name, "CPU ms": f"{statistics.median(its):.2f}"}
            for name, its in cpu_ms.items()
        ]
    )
    what = "CPU for a 1 MB replay: with replay_merge / without"
    return {"cpu_ms": cpu_ms}, [judge.cost(what, *cpu_ms.values(), judge.MAX_MERGE_COST)]


async def _answer(exchange):
    payouts = ",".join(payment.payouts()[:_PAYOUTS_IN_AN_ANSWER])
    body = f'{{"id":"pay_{exchange.number}","payouts":[{payouts}]}}'
    exchange.answer(payment.STATUS, body.encode(), {"Content-Type": "application/json"})


def _pay(contender, key):
    return contender.proxy.pay(key, {"reference": key})


async def _store(contender, merged):
    """By key, the bytes of a replay that has been checked against the first answer."""
    replays = {}
    for key in _KEYS:
        first, replay = await _pay(contender, key), await _pay(contender, key)
        if not replay.replayed or json.loads(replay.body) != json.loads(first.body) | merged:
            raise BenchError(f"{contender.name} gave a wrong replay, with status {replay.status}")
        replays[key] = replay.body
    return replays


async def _cpu_ms(contender, replays, seconds):
    """For each replay, in all the proxy's processes."""
    keys, count = itertools.cycle(replays), 0
    cpu_s, end = cpu_seconds(contender.pid), time.monotonic() + seconds
    while time.monotonic() < end:
        if (await _pay(contender, key := next(keys))).body != replays[key]:
            raise BenchError(f"{contender.name} gave a wrong replay")
        count += 1
    return (cpu_seconds(contender.pid) - cpu_s) * 1000 / count
