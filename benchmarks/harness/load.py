"""One run of wrk against one contender, and rounds of such runs."""

import asyncio
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import judge, payment, report
from benchmarks.harness.processes import BenchError, cpu_seconds, family, resident_mib, started
from benchmarks.harness.stage import Stage

CONNECTIONS = 64
REPLAYED_KEYS = 2000
_REPLAYED_PAYOUTS = 128
_KEYS = {"plain": payment.PLAIN_KEY, "shared-key": payment.SHARED_KEY}
_SCRIPT = Path(__file__).with_name("load.lua")


async def measure(stage, contender, workload, seconds, connections=CONNECTIONS):
    """The figures of one run. Costs are for each right answer."""
    connections = 1 if workload == "lone" else connections
    calls = await stage.backend.calls()
    wal_bytes = await stage.postgres.wal_bytes()
    cpu_s, store_cpu_s = cpu_seconds(contender.pid), cpu_seconds(contender.store_pid)

    wrk_cpu_s = os.times().children_user + os.times().children_system
    seen, memory_mib = await _wrk(contender, workload, seconds, connections)
    wrk_cpu_s = os.times().children_user + os.times().children_system - wrk_cpu_s

    calls = await stage.backend.calls(0.3 if workload in judge.PAYOUTS else 0.1) - calls
    cpu_s = cpu_seconds(contender.pid) - cpu_s
    store_cpu_s = cpu_seconds(contender.store_pid) - store_cpu_s
    wal_bytes = await stage.postgres.wal_bytes() - wal_bytes if contender.database_url else 0
    right, wrong = judge.score(workload, judge.Tally(**seen["tally"]), calls)
    return {
        "contender": contender.name,
        "workload": workload,
        "connections": connections,
        "seconds": seen["seconds"],
        **seen["tally"],
        "backend_calls": calls,
        "right": right,
        "wrong": wrong,
        "rate": right / seen["seconds"],
        **{f"{name}_ms": value for name, value in seen["latency_ms"].items()},
        "cpu_us": cpu_s * 1e6 / max(right, 1),
        "store_cpu_us": store_cpu_s * 1e6 / max(right, 1),
        "wrk_cpu_us": wrk_cpu_s * 1e6 / max(right, 1),
        "wal_bytes": wal_bytes / max(right, 1),
        "memory_mib": memory_mib,
    }


async def prepare(stage, contender, workload):
    if workload == "replay" and not contender.stored_keys:
        await stage.seed(contender, REPLAYED_KEYS)
    elif workload == "payout-replay":
        await stage.pay(
            contender, payment.STORED_PAYOUT_SERIES, _REPLAYED_PAYOUTS, payment.payouts()
        )
    elif workload == "shared-key":
        await _gather_callers(stage, contender)


async def _gather_callers(stage, contender):
    """Has many callers pay with the key 1, so that each contender stores its own records."""
    left, seconds = stage.options.callers, 1
    while left > 0:
        run = await measure(stage, contender, "shared-key", seconds)
        report.progress(f"{left:,} to go", run)
        if run["wrong"] or not run["right"]:
            raise BenchError(f"{contender.name} did not serve each caller who used the key 1")
        left -= run["right"]
        seconds = min(max(round(left / run["rate"]), 1), 10)


async def interleave(stage, turns, connections=CONNECTIONS, before_turn=None):
    """Runs every (contender, workload) once a round, after a round that only warms up.

    Every other round goes backwards, so that a drift in the machine's speed favours nobody.
    """
    options, runs = stage.options, []
    for contender, workload in turns:
        await prepare(stage, contender, workload)
    for number in range(0 if options.warm_up else 1, options.rounds + 1):
        seconds = options.seconds if number else options.warm_up
        for contender, workload in turns if number % 2 else reversed(turns):
            await stage.postgres.at_rest()
            if before_turn:
                await before_turn(contender, seconds)
            run = await measure(stage, contender, workload, seconds, connections)
            report.progress(report.round_name(number, options.rounds), run)
            if number:
                runs.append(run)
    return runs


async def duel(options, starts, workloads, targets):
    """A whole part: the figures and verdicts of a few contenders, each under every workload."""
    async with Stage(options) as stage:
        contenders = [await start(stage) for start in starts]
        runs = await interleave(stage, [(each, name) for name in workloads for each in contenders])
    report.medians(runs)
    return {"runs": runs}, [*judge.ratios(runs, judge.among(runs, targets)), judge.soundness(runs)]


async def _wrk(contender, workload, seconds, connections):
    """What wrk saw, and the most memory that the contender's processes held together."""
    path = payment.UNGUARDED_PATH if workload == "unguarded" else payment.GUARDED_PATH
    if workload == "replay":
        stored = contender.stored_keys
        keys = (payment.STORED_SERIES, stored, random.randrange(stored))
    elif workload == "payout-replay":
        keys = (payment.STORED_PAYOUT_SERIES, _REPLAYED_PAYOUTS, 0)
    else:
        keys = (payment.new_series(), 0, 0)
    with tempfile.TemporaryDirectory() as folder:
        callers, bodies = Path(folder, "callers"), Path(folder, "bodies")
        callers.write_text(
            payment.NEW_CALLER if workload == "shared-key" else "\n".join(contender.callers)
        )
        bodies.write_text(
            "\n".join(payment.payouts()) if workload in judge.PAYOUTS else payment.BODY
        )
        url = f"http://127.0.0.1:{contender.port}{path}"
        command = [
            *("wrk", "--threads", 1, "--connections", connections, "--duration", seconds),
            *("--timeout", 10, "--script", _SCRIPT, url, "--"),
            *(_KEYS.get(workload, payment.KEY), payment.ANSWER, payment.STATUS, *keys),
            *(callers, bodies, payment.KEY),
        ]
        return await _watch(contender, command)


async def _watch(contender, command):
    processes, memory_mib = family(contender.pid), 0
    with started(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as wrk:
        while wrk.poll() is None:
            await asyncio.sleep(0.1)
            memory_mib = max(memory_mib, resident_mib(processes))
        output, _ = wrk.communicate()
    last_line = output.rstrip().rpartition("\n")[2]
    if not last_line.startswith("{"):
        raise BenchError(f"wrk failed against {contender.name}:\n{output}")
    return json.loads(last_line), memory_mib
