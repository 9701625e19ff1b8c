"""Where large bodies are parsed, so that they hold up no other payment and no lease renewal.

A small body is parsed at once. A larger one queues in a lane, where tenants take turns, and is
parsed in that lane's own process. There are three lanes, by size, because parsing cannot be
interrupted: the worst body of 10 MiB takes seconds, and in a shared queue a payment of 40 KB would
wait for it however fair the order was.

Sending an ordinary body of 100 KB to a process costs about as much as parsing it. So the lane for
the smallest bodies works on the event loop, a few milliseconds at a time, while its jobs are brief.
"""

import asyncio
import gc
import math
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from proxy.admission import Backlog, QuotaKeys
from proxy.errors import Overloaded
from proxy.telemetry.logs import log

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_KIB, _MIB = 1024, 1024 * 1024
INLINE_BYTES = 8 * _KIB  # The worst body of this size takes a few milliseconds.
_BRIEF_S = 0.01  # The loop can spare this much in a turn. The value is arbitrary.
_TURN_S = 0.005  # Arbitrary. The requests that are parsed in one turn share their commits.


class _Job(NamedTuple):
    size: int
    work: Callable[[], Any]
    result: asyncio.Future[Any]


class ParsingPool:
    def __init__(self) -> None:
        # Each lane takes bodies about ten times as large as the last. The figures are arbitrary.
        self._lanes = {
            128 * _KIB: _Lane(max_wait_s=0.5, burst_bytes=8 * _MIB, may_use_loop=True),
            _MIB: _Lane(max_wait_s=1, burst_bytes=24 * _MIB),
            math.inf: _Lane(max_wait_s=10, burst_bytes=48 * _MIB),
        }

    def check_room(self, size: int, quota_keys: QuotaKeys) -> None:
        """Raises Overloaded if new work of this size would not have its turn in time."""
        if size > INLINE_BYTES and not self._lane_for(size).has_room(size, quota_keys):
            raise Overloaded("parsing")

    def expect(self, size: int, quota_keys: QuotaKeys) -> bool:
        """Holds room for a large body until the next turn of the loop. False if there is none.

        Work is counted only once its request's task runs. Without this, all the bodies that arrive
        in one turn would find room, and would stay in memory until then.
        """
        lane = self._lane_for(size)
        if not lane.has_room(size, quota_keys):
            return False
        lane.backlog.take(quota_keys, size)
        asyncio.get_running_loop().call_soon(lane.backlog.take, quota_keys, -size)
        return True

    async def run(
        self,
        size: int,
        quota_keys: QuotaKeys,
        work: Callable[[*Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        """Raises Overloaded only if the work itself fails for want of memory or a process."""
        if size <= INLINE_BYTES:
            return work(*arguments)
        return await self._lane_for(size).run(size, quota_keys, partial(work, *arguments))

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()

    def _lane_for(self, size: int) -> "_Lane":
        return next(lane for largest, lane in self._lanes.items() if size <= largest)


class _Lane:
    """Runs one job at a time, so a crash fails only one. Its process starts when first needed."""

    def __init__(self, max_wait_s: float, burst_bytes: int, *, may_use_loop: bool = False) -> None:
        """It admits what it can parse in `max_wait_s`, and always at least `burst_bytes`."""
        self.backlog = Backlog(max_wait_s, least=burst_bytes, first_guess=burst_bytes)
        self._queues: dict[QuotaKeys, deque[_Job]] = {}  # The tenant whose turn is next is first.
        self._worker: asyncio.Task[None] | None = None
        self._may_use_loop, self._was_brief = may_use_loop, True
        self._pool: ProcessPoolExecutor | None = None

    def has_room(self, size: int, quota_keys: QuotaKeys) -> bool:
        return not self.backlog.used or self.backlog.admits(quota_keys, size)

    async def run(self, size: int, quota_keys: QuotaKeys, work: Callable[[], Result]) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(quota_keys, deque()).append(_Job(size, work, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self.backlog.take(quota_keys, size)
        try:
            return await result
        finally:
            self.backlog.take(quota_keys, -size)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False)
            self._pool = None

    async def _work(self) -> None:
        turn_ends_at = time.monotonic() + _TURN_S
        while self._queues:
            tenant, queue = next(iter(self._queues.items()))
            job, began = queue.popleft(), time.monotonic()
            if not job.result.done():
                await self._do(job)
                if time.monotonic() > turn_ends_at:
                    await asyncio.sleep(0)
                    turn_ends_at = time.monotonic() + _TURN_S
                self.backlog.note_pace(job.size, time.monotonic() - began)
            del self._queues[tenant]
            if queue:
                self._queues[tenant] = queue

    async def _do(self, job: _Job) -> None:
        try:
            if self._may_use_loop and self._was_brief:
                result, self._was_brief = timed(job.work)
            else:
                self._pool = self._pool or ProcessPoolExecutor(
                    1, multiprocessing.get_context("spawn"), _follow_parent
                )
                running = self._pool.submit(timed, job.work)
                result, self._was_brief = await asyncio.wrap_future(running)
        except Exception as error:
            if isinstance(error, BrokenProcessPool | MemoryError | OSError):
                log.warning("a process for large bodies failed", error=type(error).__name__)
                self.close()
                error = Overloaded("parsing")
            if not job.result.done():
                job.result.set_exception(error)
        else:
            if not job.result.done():
                job.result.set_result(result)


def timed(work: Callable[[*Arguments], Result], *arguments: *Arguments) -> tuple[Result, bool]:
    """The result, and whether the work was brief."""
    began = time.thread_time()
    gc.disable()  # Parsing makes many containers and no cycles, so collecting would be wasted.
    try:
        return work(*arguments), time.thread_time() - began < _BRIEF_S
    finally:
        gc.enable()


def _follow_parent() -> None:
    """Keeps a process working while its parent drains, and ends it even if the parent is killed."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
