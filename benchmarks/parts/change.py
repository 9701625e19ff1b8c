"""first requests during a change of key scheme, against the same rules with no change"""

from benchmarks.harness import judge, load
from benchmarks.harness.stage import Stage


async def run(options):
    starts = (Stage.changing, Stage.proxy)
    return await load.duel(options, starts, ("first", "plain"), judge.AGAINST_ITSELF)
