"""The one runner for all background work.

A part of the program that has periodic work describes it as a `Job`: one short step, and how often
to take it. The runner supplies the loop, the pacing and the handling of a database outage, so that
no part needs its own. A worker collects its parts' jobs in app/worker.py.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from proxy.errors import Unavailable

_LOOK_FOR_NEW_KEYS_S = 0.1  # Arbitrary. It only compares two small sets in memory.
# Jobs that all began at once would each open a connection to the database. The value is arbitrary.
_SPREAD_S = 0.5


@dataclass(frozen=True)
class Job:
    """`step` returns True if it left work undone, or a number of seconds to wait, or else None."""

    step: Callable[..., Awaitable[bool | float | None]]
    every_s: float
    # How long to rest for each second that a step took. With 4, a backlog or a slow database gets
    # a fifth of the time, and payments get the rest.
    rest: float = 4
    # For work that is done apart for each Citus node or each receiver, so that one that hangs holds
    # up no other. `step` is then called with each key for as long as this returns it.
    for_each: Callable[[], Collection[Hashable]] | None = None


async def run(jobs: Iterable[Job]) -> None:
    """Runs the jobs until cancelled. An unexpected error in one ends them all, and is raised."""
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            tasks.create_task(_run_for_each(job, job.for_each) if job.for_each else _repeat(job))


async def _run_for_each(job: Job, keys: Callable[[], Collection[Hashable]]) -> None:
    running: dict[Hashable, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            wanted = keys()
            for key in running.keys() - wanted:
                running.pop(key).cancel()
            for key in wanted - running.keys():
                running[key] = tasks.create_task(_repeat(job, key))
            await asyncio.sleep(_LOOK_FOR_NEW_KEYS_S)


async def _repeat(job: Job, *arguments: Any) -> None:
    await asyncio.sleep(random.uniform(0, min(job.every_s, _SPREAD_S)))
    while True:
        began = time.monotonic()
        try:
            result = await job.step(*arguments)
        except Unavailable:
            # The store has logged the outage. The time was spent waiting, so it earns no rest.
            result = job.every_s
        rest_s = (time.monotonic() - began) * job.rest
        if result is True:
            await asyncio.sleep(rest_s)
        elif result:
            await asyncio.sleep(result)
        else:
            # The jitter keeps proxies that started together from asking at the same moments.
            await asyncio.sleep(max(job.every_s * random.uniform(0.8, 1.2), rest_s))
