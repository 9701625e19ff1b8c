"""Work on large bodies waits its turn in a lane, so that it stalls no payment and no lease."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from proxy.admission import Backlog, QuotaKeys
from proxy.errors import Overloaded
from proxy.telemetry.logs import log

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_KIB, _MIB = 1024, 1024 * 1024
INLINE_BYTES = 8 * _KIB
_MEDIUM_BYTES, _LARGE_BYTES = 128 * _KIB, _MIB
_BRIEF_S = 0.01  # the loop can spare this much in a turn, and a process would save little of it


class ParsingPool:
    """Each size has a lane of its own, so that no body waits behind much larger ones."""

    def __init__(self) -> None:
        self._medium = _Lane(0.5, 8 * _MIB, may_use_loop=True)
        self._large, self._huge = _Lane(1, 24 * _MIB), _Lane(10, 48 * _MIB)

    def check_room(self, size: int, parties: QuotaKeys) -> None:
        """Raises Overloaded if new work of this size would not have its turn in time."""
        if size > INLINE_BYTES:
            self._lane_for(size).check_room(size, parties)

    async def run(
        self,
        size: int,
        parties: QuotaKeys,
        work: Callable[[*Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        """Raises Overloaded only if the work itself fails for want of memory or a process."""
        if size <= INLINE_BYTES:
            return work(*arguments)
        return await self._lane_for(size).run(size, parties, work, *arguments)

    def close(self) -> None:
        for lane in (self._medium, self._large, self._huge):
            lane.close()

    def _lane_for(self, size: int) -> "_Lane":
        if size <= _MEDIUM_BYTES:
            return self._medium
        return self._large if size <= _LARGE_BYTES else self._huge


class _Lane:
    """One job at a time, so a failure ends one. Its process starts when it is first needed."""

    def __init__(self, patience_s: float, burst_bytes: int, *, may_use_loop: bool = False) -> None:
        """`burst_bytes` may wait however slow the lane has been."""
        self._backlog = Backlog(patience_s, least=burst_bytes, first_guess=burst_bytes)
        self._turn = asyncio.Lock()
        self._own_turns: WeakValueDictionary[QuotaKeys, asyncio.Lock] = WeakValueDictionary()
        self._may_use_loop, self._was_brief = may_use_loop, True
        self._pool: ProcessPoolExecutor | None = None

    def check_room(self, size: int, parties: QuotaKeys) -> None:
        backlog = self._backlog
        if backlog.used and not (backlog.has_room(size) and backlog.is_fair(parties, size)):
            raise Overloaded("parsing")

    async def run(
        self,
        size: int,
        parties: QuotaKeys,
        work: Callable[[*Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        self._backlog.take(parties, size)
        try:
            # A tenant's jobs queue for the lane one by one, so that tenants take turns in it.
            async with self._own_turns.setdefault(parties, asyncio.Lock()), self._turn:
                began = time.monotonic()
                if self._may_use_loop and self._was_brief:
                    await asyncio.sleep(0)  # all else that is ready goes first
                    result, self._was_brief = timed(work, *arguments)
                else:
                    result, self._was_brief = await self._in_process(work, *arguments)
                self._backlog.note_pace(size, time.monotonic() - began)
                return result
        except (BrokenProcessPool, MemoryError, OSError) as error:
            log.warning("a process for large bodies failed", error=type(error).__name__)
            self.close()
            raise Overloaded("parsing") from None
        finally:
            self._backlog.take(parties, -size)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False)
            self._pool = None

    async def _in_process(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> tuple[Result, bool]:
        self._pool = self._pool or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _follow_parent
        )
        return await asyncio.wrap_future(self._pool.submit(partial(timed, work, *arguments)))


def timed(work: Callable[[*Arguments], Result], *arguments: *Arguments) -> tuple[Result, bool]:
    """The result, and whether the work was brief."""
    began = time.thread_time()
    gc.disable()  # parsing makes many containers and no cycles, so looking for any is wasted
    try:
        return work(*arguments), time.thread_time() - began < _BRIEF_S
    finally:
        gc.enable()


def _follow_parent() -> None:
    """Live through the parent's drain, and end with it even if it is killed."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
