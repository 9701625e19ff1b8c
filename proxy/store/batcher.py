"""Group commit: send at once when idle, and gather while a statement runs."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from proxy.admission import Backlog
from proxy.deadlines import Deadlines
from proxy.errors import Overloaded, Unavailable
from proxy.store.citus import Nodes
from proxy.store.failures import Contended, Rejected
from proxy.telemetry.logs import log

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_ROWS = 256
MAX_BYTES = 1024 * 1024
_PATIENCE = 1 / 3  # of the timeout: the longest that new work is let in to wait


# An item, its size and its result.
_Entry = tuple[Item, int, asyncio.Future[Result]]


class Batcher(Generic[Item, Result]):
    """Runs one batch at a time. An item's future has its result or raises within `timeout_s`.

    A batch that is rejected for one of its rows is set aside, and halved there until that row
    stands alone. So a bad, locked or outsized row neither fails its neighbours nor holds up others.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        timeout_s: float,
        unwanted: Callable[[Item, Result], None] | None = None,
    ) -> None:
        self._run = run
        self._timeout_s = timeout_s
        self._unwanted = unwanted  # told of a result that came after its caller gave up
        self._loop = asyncio.get_running_loop()
        # Of those that are queued, running or set aside.
        self._results: Deadlines[asyncio.Future[Result]] = Deadlines(_fail_overdue)
        self._queue: deque[_Entry[Item, Result]] = deque()
        self._aside: deque[list[_Entry[Item, Result]]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._side_worker: asyncio.Task[None] | None = None
        self._backlog = Backlog(timeout_s * _PATIENCE, least=2 * MAX_ROWS)

    def admit(self, is_lost: bool) -> None:
        """Before `submit`, for new work. What finishes old work is never refused."""
        if is_lost and self._results.due:  # one at a time finds out if its node is back
            raise Unavailable("its node does not answer")
        if len(self._results.due) >= self._backlog.capacity:
            raise Overloaded("database")

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Result]:
        result: asyncio.Future[Result] = self._loop.create_future()
        self._results.set(result, time.monotonic() + self._timeout_s)
        self._queue.append((item, size, result))
        if self._worker is None:
            self._worker = self._loop.create_task(self._work())
        return result

    async def _work(self) -> None:
        try:
            while self._queue:
                if not (batch := self._take()):
                    continue
                began = time.monotonic()
                await self._send(batch)
                # A full batch takes little longer than a small one.
                self._backlog.note_pace(MAX_ROWS, time.monotonic() - began)
                if self._aside and self._side_worker is None:
                    self._side_worker = self._loop.create_task(self._work_aside())
        finally:
            self._worker = None

    async def _work_aside(self) -> None:
        try:
            while self._aside:
                if batch := [each for each in self._aside.popleft() if not each[2].done()]:
                    await self._send(batch)
        finally:
            self._side_worker = None

    def _take(self) -> list[_Entry[Item, Result]]:
        batch: list[_Entry[Item, Result]] = []
        queue, total = self._queue, 0
        for _ in range(min(len(queue), MAX_ROWS)):
            _, size, result = entry = queue.popleft()
            if not result.done():
                batch.append(entry)
                if (total := total + size) >= MAX_BYTES:
                    break
        return batch

    async def _send(self, batch: list[_Entry[Item, Result]]) -> None:
        try:
            results = await self._run([item for item, _, _ in batch])
        except (Rejected, MemoryError) as error:
            if half := len(batch) // 2:
                self._aside.extendleft((batch[half:], batch[:half]))
            elif isinstance(error, Contended):
                self._aside.append(batch)  # it waits its turn again, until it is overdue
            else:
                why = str(error) or type(error).__name__
                log.error("the database rejected a record", cause=why)
                self._fail(batch, error if isinstance(error, Rejected) else Rejected(why))
        except Exception as error:
            self._fail(batch, error)
        else:
            due = self._results.due
            for (item, _, future), result in zip(batch, results, strict=True):
                due.pop(future, None)
                if not future.done():
                    future.set_result(result)
                elif self._unwanted:
                    self._unwanted(item, result)

    def _fail(self, entries: list[_Entry[Item, Result]], error: Exception) -> None:
        for _, _, future in entries:
            self._results.due.pop(future, None)
            if not future.done():
                future.set_exception(error)


def _fail_overdue(result: asyncio.Future[Result]) -> None:
    if not result.done():
        result.set_exception(Unavailable("no answer in time"))


class Batchers(Generic[Item, Result]):
    """A Batcher for each node, so that a batch is one commit, and a silent node delays no other."""

    def __init__(
        self,
        nodes: Nodes,
        run: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        unwanted: Callable[[Item, Result], None] | None = None,
    ) -> None:
        self._nodes = nodes
        self._by_node: dict[int, Batcher[Item, Result]] = defaultdict(
            lambda: Batcher(run, nodes.timeout_s, unwanted)
        )

    def of(self, record_id: bytes) -> Batcher[Item, Result]:
        return self._by_node[self._nodes.node_of(record_id)]

    def admit(self, record_id: bytes) -> Batcher[Item, Result]:
        """As `of`, for new work."""
        node = self._nodes.node_of(record_id)
        batcher = self._by_node[node]
        batcher.admit(self._nodes.is_lost(node))
        return batcher
