"""Payments through real proxies while things break. Exits with 1 on any violation."""

import argparse
import asyncio
import resource
import signal
import sys

import uvloop

from tests.drill import drill, report
from tests.rig import citus, release

_MIN_PAYMENTS_PER_FAULT = 100
_OPEN_FILES = 10_000


def parse():
    parser = argparse.ArgumentParser(prog="scripts/drill", description=__doc__)
    add = parser.add_argument
    add("--payments", type=int, default=100_000, help="default: %(default)s")
    add("--faults", type=int, default=300, help="default: %(default)s")
    add("--seed", type=int, default=1, help="of the faults and the callers; default: %(default)s")
    add("--workers", type=int, default=1, help="of each proxy; default: %(default)s")
    add("--rate", type=int, default=500, help="payments a second, at most; default: %(default)s")
    add("--burst", type=int, default=16, help="payments that start together; default: %(default)s")
    add("--citus", action="store_true", help="on a Citus cluster, with its own faults")
    add("--lossy", action="store_true", help="only failovers and restores that lose commits")
    add("--no-uuids", action="store_true", help="every key is like order-17, not one in five")
    add("--one-scheme", action="store_true", help="all start with one key scheme, which is faster")
    add("--release-2", action="store_true", help="a control: every proxy is release 2, and stays")
    add("--keep-logs", action="store_true", help="also when there is no violation")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--wrong-probe", action="store_true", help="a probe whose path finds no payment at all")
    add("--unfiltered-probe", action="store_true", help="a probe that always finds some payment")
    add("--no-probes", action="store_true", help="leave doubt unsettled, and report its share")
    add("--unprotected", action="store_true", help="a control: plain forwarding, which must fail")
    options = parser.parse_args()
    if min(options.payments, options.faults, options.workers, options.rate, options.burst) < 1:
        parser.error("--payments, --faults, --workers, --rate and --burst must be at least 1")
    if options.payments < options.faults * _MIN_PAYMENTS_PER_FAULT:
        parser.error(f"each fault needs {_MIN_PAYMENTS_PER_FAULT} payments to hit: lower --faults")
    if options.citus and options.lossy:
        parser.error("--lossy runs on plain Postgres: leave out --citus")
    if options.citus and not citus.is_installed():
        parser.error(citus.MISSING)
    options.one_scheme |= options.release_2  # which cannot change a key scheme in one step
    options.probes = not (options.no_probes or options.unprotected)
    options.has_bad_probe = options.wrong_probe or options.unfiltered_probe
    options.settles = options.probes and not options.has_bad_probe
    # Release 2 neither puts lost claims back nor asks about a decoy. One proxy of it would fail
    # those two modes, so there it runs only as their control.
    is_mixed = not (options.unprotected or options.lossy or options.unfiltered_probe)
    options.release_2_command = _release_2() if is_mixed or options.release_2 else None
    if options.release_2 and not options.release_2_command:
        parser.error("--release-2 needs the git history")
    return options


def _release_2():
    try:
        return release.command(2)
    except release.NoHistory as error:
        print(f"No proxy will run release 2: {error}")
        return None


async def main(options):
    # The proxies have process groups of their own, so only our clean-up ends them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    print(
        f"{options.payments:,} payments, {options.faults} faults, seed {options.seed}", flush=True
    )
    try:
        result = await drill.run(options)
    except asyncio.CancelledError:
        return "Interrupted."
    report.show(result, options)
    return 0 if result.passed else 1


if __name__ == "__main__":
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(_OPEN_FILES, most)), most))
    sys.exit(uvloop.run(main(parse())))
