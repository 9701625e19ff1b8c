"""Group commit: many requests share one statement, and so one round trip and one flush to disk.

An item is sent at once if the batcher is idle. Items that arrive while a statement runs make up the
next batch. So batches grow with the load, and no timer delays a lone request.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from proxy.admission import Backlog
from proxy.deadlines import Deadlines
from proxy.errors import Overloaded, Unavailable
from proxy.store.citus import Nodes
from proxy.store.errors import Contended, Rejected
from proxy.telemetry.logs import log

Item = TypeVar("Item")
Result = TypeVar("Result")

# All three are arbitrary. The first two keep a statement short, since its rows wait for each other.
MAX_ROWS = 256
MAX_BYTES = 1024 * 1024
_MAX_WAIT_SHARE = 1 / 3  # New work is refused if it would queue for more of the timeout than this.

# An item, its size in bytes and its result.
_Entry = tuple[Item, int, asyncio.Future[Result]]


class Batcher(Generic[Item, Result]):
    """Runs one batch at a time. An item's future has its result or raises within `timeout_s`.

    A batch that is rejected for one of its rows is set aside, and halved there until that row
    is alone. So a bad, locked or huge row neither fails the rest of its batch nor delays new ones.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        timeout_s: float,
        unwanted: Callable[[Item, Result], None] | None = None,
    ) -> None:
        self._run = run
        self._timeout_s = timeout_s
        self._unwanted = unwanted  # It is told of a result that nobody waits for any more.
        self._loop = asyncio.get_running_loop()
        # The results of all the items that are queued, running or set aside.
        self.pending: Deadlines[asyncio.Future[Result]] = Deadlines(_fail_overdue)
        self._queue: deque[_Entry[Item, Result]] = deque()
        self._aside: deque[list[_Entry[Item, Result]]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._side_worker: asyncio.Task[None] | None = None
        self.backlog = Backlog(timeout_s * _MAX_WAIT_SHARE, least=2 * MAX_ROWS)

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Result]:
        result: asyncio.Future[Result] = self._loop.create_future()
        self.pending.set(result, time.monotonic() + self._timeout_s)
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
                self.backlog.note_pace(MAX_ROWS, time.monotonic() - began)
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
                self._aside.append(batch)  # A locked row is tried again until it is overdue.
            else:
                why = str(error) or type(error).__name__
                log.error("the database rejected a record", cause=why)
                self._fail(batch, error if isinstance(error, Rejected) else Rejected(why))
        except Exception as error:
            self._fail(batch, error)
        else:
            due = self.pending.due
            for (item, _, future), result in zip(batch, results, strict=True):
                due.pop(future, None)
                if not future.done():
                    future.set_result(result)
                elif self._unwanted:
                    self._unwanted(item, result)

    def _fail(self, entries: list[_Entry[Item, Result]], error: Exception) -> None:
        for _, _, future in entries:
            self.pending.due.pop(future, None)
            if not future.done():
                future.set_exception(error)


def _fail_overdue(result: asyncio.Future[Result]) -> None:
    if not result.done():
        result.set_exception(Unavailable("no answer in time"))


class Batchers(Generic[Item, Result]):
    """A Batcher for each node, so that a batch is one commit and a failing node delays no other."""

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
        """For work that finishes a request, which is never refused."""
        return self._by_node[self._nodes.node_of(record_id)]

    def admit(self, record_id: bytes) -> Batcher[Item, Result]:
        """Like `of`, for new work. Raises if the work could not be done in time."""
        node = self._nodes.node_of(record_id)
        batcher = self._by_node[node]
        waiting = len(batcher.pending.due)
        # While a node is down, one request at a time finds out whether it is back.
        if waiting and self._nodes.is_lost(node):
            raise Unavailable("its node does not answer")
        if waiting >= batcher.backlog.capacity:
            raise Overloaded("database")
        return batcher
