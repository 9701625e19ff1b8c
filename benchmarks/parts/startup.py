"""the CPU time that short commands take, against release 2"""

import resource
import statistics

from benchmarks.harness import judge, payment, report
from benchmarks.harness.processes import BenchError
from benchmarks.harness.stage import Stage
from tests import rig

_COMMANDS = ("--version", "--help", "records list")
_ENV = {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package is compiled, so these must be too.


async def run(options):
    rows, figures, verdicts = [], {}, []
    async with Stage(options) as stage:
        contenders = [await stage.proxy(), await stage.release_2()]
        for each in contenders:
            await stage.pay(each, payment.new_series(), 1)
        for command in _COMMANDS:
            rounds = [
                [await _cpu_s(each.proxy, command) for each in contenders]
                for _ in range(1 + options.rounds)
            ]
            ours, theirs = figures[command] = list(zip(*rounds[1:], strict=True))  # once compiled
            rows.append(
                {
                    "CPU seconds": command,
                    judge.PROXY: f"{statistics.median(ours):.2f}",
                    judge.RELEASE_2: f"{statistics.median(theirs):.2f}",
                }
            )
            what = f"CPU for {command}: {judge.PROXY} / {judge.RELEASE_2}"
            verdicts.append(judge.cost(what, ours, theirs, judge.MAX_START_COST))
    report.table(rows)
    return {"cpu_s": figures}, verdicts


async def _cpu_s(proxy, command):
    config = () if command.startswith("--") else ("--config", proxy.config_path)
    before = _children_cpu_s()
    ran = await rig.run(*command.split(), *config, command=proxy.command, env=_ENV)
    if ran.returncode:
        raise BenchError(f"`{command}` failed:\n{ran.stderr}")
    return _children_cpu_s() - before


def _children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
