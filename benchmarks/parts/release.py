"""first requests and replays against release 2 alone, which is quicker than `compare`"""

from benchmarks.harness import judge, load
from benchmarks.harness.stage import Stage


async def run(options):
    starts = (Stage.proxy, Stage.release_2)
    return await load.duel(options, starts, ("first", "replay"), judge.AGAINST_RELEASE_2)
