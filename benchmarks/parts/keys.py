"""keys that are no UUIDs against release 2, also when many callers use the key 1"""

from benchmarks.harness import judge, load
from benchmarks.harness.stage import Stage


async def run(options):
    starts = (Stage.proxy, Stage.release_2)
    return await load.duel(options, starts, ("plain", "shared-key"), judge.AGAINST_RELEASE_2)
