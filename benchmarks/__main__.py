"""Measures the proxy on loopback. Exits with 1 if a target is missed or an answer is wrong."""

import argparse
import asyncio
import json
import signal
import sys
import time
from pathlib import Path

import uvloop

from benchmarks.harness import judge, load, report
from benchmarks.harness.processes import BenchError
from benchmarks.harness.stage import RESULTS
from benchmarks.parts import (
    change,
    citus,
    compare,
    doubts,
    fleet,
    flood,
    keys,
    large,
    lone,
    malformed,
    memory,
    merge,
    one,
    overload,
    release,
    reload,
    startup,
    steady,
    store,
    trips,
    workers,
)

_BUSY_PERCENT = 10
_NOT_IN_ALL = ("one", "release", "citus")  # `compare` holds all of `release`

# Each part, with its rounds and the seconds of one run.
PARTS = {
    "compare": (compare, 5, 2),
    "release": (release, 7, 2),
    "keys": (keys, 5, 2),
    "change": (change, 5, 2),
    "reload": (reload, 9, None),
    "merge": (merge, 5, 2),
    "startup": (startup, 5, None),
    "flood": (flood, None, 12),
    "overload": (overload, None, 12),
    "memory": (memory, None, None),
    "malformed": (malformed, None, None),
    "fleet": (fleet, None, 15),
    "trips": (trips, None, None),
    "lone": (lone, 3, 2),
    "large": (large, 5, 4),
    "steady": (steady, None, None),
    "store": (store, 3, 3),
    "doubts": (doubts, None, 30),  # several scans of the backlog, and three of an event's timeouts
    "citus": (citus, 5, 3),
    "workers": (workers, 3, 4),
    "one": (one, None, 10),
}
# What --quick puts in place of the defaults.
_QUICK = {
    "rounds": 3,
    "seconds": 1,
    "callers": 5000,
    "records": 100_000,
    "peer_pool": 16,
    "steady_seconds": 45,
}
_QUICK_FOR = {
    "flood": {"seconds": 6},
    "overload": {"seconds": 2},
    "large": {"seconds": 2},
    "doubts": {"seconds": 15},
    "fleet": {"seconds": 5},
}
_RECORDS = {"large": 10_000_000, "reload": 1_000_000}
_CALLERS, _STEADY_SECONDS = 100_000, 270


def at_least(least):
    def whole_number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def summary(name):
    return PARTS[name][0].__doc__.splitlines()[0]


def parse():
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="parts:\n"
        + "".join(f"  {name:10}{summary(name)}\n" for name in PARTS)
        + "  all       every part but `one`, `release` and `citus`",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def number(group, flag, default, text, least=1):
        text += "; default: %(default)s" if default else ""
        group.add_argument(flag, type=at_least(least), default=default, metavar="N", help=text)

    text = "one or more of those below; default: compare"
    parser.add_argument("parts", nargs="*", default=["compare"], metavar="PART", help=text)
    text = "fewer and shorter runs, on less data; its figures are rough"
    parser.add_argument("--quick", action="store_true", help=text)
    number(parser, "--rounds", None, "runs of each contender; each part has its own default")
    number(parser, "--seconds", None, "of one run; each part has its own default")
    number(parser, "--warm-up", 1, "seconds of each run in a first round, not counted", least=0)
    text = "idemkit's connections to Postgres; if absent, compare finds the best by trial"
    number(parser, "--peer-pool", None, text, least=2)

    group = parser.add_argument_group("compare and overload")
    text = "default: .bench/throughput.svg and .bench/overload.svg"
    group.add_argument("--chart", type=Path, help=text)

    group = parser.add_argument_group("compare")
    text = "run only this workload, and draw no chart; may be repeated"
    group.add_argument("--only", action="append", choices=compare.WORKLOADS, help=text)

    group = parser.add_argument_group("keys")
    number(group, "--callers", None, f"who have used the key 1 before; default: {_CALLERS}")

    group = parser.add_argument_group("large and reload")
    text = "in the full table; default: {large} for large, {reload} for reload".format(**_RECORDS)
    number(group, "--records", None, text, least=load.REPLAYED_KEYS)
    number(group, "--expiring", 1000, "records a second for its sweeper")

    group = parser.add_argument_group("steady")
    number(group, "--steady-seconds", None, f"of load; default: {_STEADY_SECONDS}")
    number(group, "--ttl", 10, "of a record, in seconds")

    group = parser.add_argument_group("one")
    group.add_argument("--contender", choices=one.CONTENDERS, default="proxy")
    group.add_argument("--workload", choices=judge.WORKLOADS, default="first")
    number(group, "--connections", load.CONNECTIONS, "of wrk")
    text = "a shell command, such as a profiler, to run with the load; gets $PID and $DATABASE_URL"
    group.add_argument("--beside", default="", metavar="COMMAND", help=text)

    RESULTS.mkdir(exist_ok=True)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "all"}:
        parser.error(f"there is no part {min(unknown)}; --help lists them")
    if "all" in options.parts:
        options.parts = [name for name in PARTS if name not in _NOT_IN_ALL]
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {options.chart.parent}")
    return options


async def run_part(name, given, machine):
    part, rounds, seconds = PARTS[name]
    sizes = {"rounds": rounds, "seconds": seconds, "records": _RECORDS.get(name)}
    sizes |= {"callers": _CALLERS, "steady_seconds": _STEADY_SECONDS}
    if given.quick:
        sizes |= _QUICK | _QUICK_FOR.get(name, {})
    options = argparse.Namespace(**vars(given))
    vars(options).update({each: vars(given)[each] or size for each, size in sizes.items()})
    if len(given.parts) > 1 and name != "compare":
        options.chart = None
    print(f"\n## {name}: {summary(name)}", flush=True)
    began = time.monotonic()
    figures, verdicts = await part.run(options)
    if verdicts:
        report.verdicts(verdicts)
    result = {
        "options": vars(options),
        "machine": machine,
        "verdicts": [verdict._asdict() for verdict in verdicts],
        **figures,
    }
    path = RESULTS / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}.json"
    path.write_text(json.dumps(result, indent=1, default=str))
    print(f"\nIt took {time.monotonic() - began:.0f} s. The figures are in {path}")
    return verdicts


async def main(options):
    task = asyncio.current_task()

    def interrupt():
        if not task.cancelling():  # a second Ctrl-C must not cut the clean-up short
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    machine = report.machine()
    print("{cores} cores of {cpu}, Python {python}, Postgres {postgres}".format(**machine))
    if machine["busy_percent"] > _BUSY_PERCENT:
        print(f"Warning: the machine is {machine['busy_percent']:.0f}% busy with other work.")
    if machine["file_system"] == "tmpfs":
        print("Warning: /tmp is in memory, so Postgres's commits cost less than on a disk.")
    names = options.parts
    try:
        verdicts = [each for name in names for each in await run_part(name, options, machine)]
    except asyncio.CancelledError:
        return "Interrupted."
    except BenchError as error:
        return f"bench: {error}"
    if len(names) > 1:
        print("\n## All targets")
        report.verdicts(verdicts)
    return 0 if all(verdict.met for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(uvloop.run(main(parse())))
