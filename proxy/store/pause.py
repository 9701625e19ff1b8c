"""The pause that follows a restart, a promotion or a restore of the database.

Any of them may have lost the latest commits, and a worker that lost nothing cannot know whether
another did. So they are all treated alike. Each changes the server's epoch, and the first proxy to
notice starts a pause in idempotency_epochs. A worker prolongs it for as long as it is checking its
claims against the database, which history.py does.

Behind a pooler the server can change without any connection breaking. So every statement that could
take a key for free compares the epoch itself, with the one that this worker last saw unpaused. That
is the fragment `is_paused`. On Citus each node has its own epoch, and a change in one pauses all.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from proxy.background import Job
from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.errors import Overdue
from proxy.telemetry.logs import log

SQL = statements.load("history")

# Every worker must reach the new server within the pause. That takes one wait between two looks,
# and one timeout if the old server has gone silent.
PAUSE_S = 3.0
_LOOK_EVERY_S, _LOOK_TIMEOUT_S = 0.5, 1.5
_UNCHECKED = "unchecked"  # It stands for an epoch, and equals none.


async def _nothing(*_: object) -> None:
    pass


class Pause:
    def __init__(self, database: Nodes) -> None:
        self._database = database
        database.clock.look_for_pause = partial(self.look, unless_open=True)
        self.seconds = PAUSE_S
        self.pauses_seen = 0  # How often a statement has met a pause. See `require_none_since`.
        self.changes = 0  # How often an epoch has changed.
        # By node, the epoch in which this worker's claims were last known to be in the database.
        self.checked: dict[int, str] = {}
        # History sets these three.
        self.has_claims: Callable[[], bool] = lambda: False
        self.check: Callable[[int], Awaitable[None]] = _nothing
        self.before_opening: Callable[[], Awaitable[None]] = _nothing
        self._moves_at_last_check = 0
        self._seen: dict[int, str] = {}
        self._checks: dict[int, asyncio.Task[None]] = {}
        self._locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def is_checking(self) -> bool:
        """Whether claims have yet to be checked, also between two tries of a check that failed."""
        nodes = self._database.node_numbers()
        return self.has_claims() and any(self.checked.get(n) != self._seen.get(n) for n in nodes)

    def sift(self, rows: list[Row]) -> list[Row]:
        """Removes the row with a null first column, by which a statement reports a pause."""
        found = [row for row in rows if row[0] is not None]
        if len(found) < len(rows):
            self.pauses_seen += 1
            for node in self._database.node_numbers():
                self._database.server(node).clock.epoch = None
        return found

    def require_none_since(self, pauses_seen: int) -> None:
        """Call this before acting on the absence of a record, which in a pause proves nothing."""
        if pauses_seen != self.pauses_seen:
            raise Unavailable("payments are paused, since the database may have lost commits")

    async def look(self, node: int = 0, *, unless_open: bool = False, **limits: Any) -> bool:
        """Asks the database now. True if the pause is on. `limits` are for `Database.run`."""
        async with self._locks[node]:
            server = self._database.server(node)
            # For a node that has just lost its last shard, the coordinator would answer instead.
            if node not in self._database.node_numbers() or (unless_open and server.clock.epoch):
                return False
            return await self._look(node, partial(server.run, **limits))

    async def epoch_of(self, node: int) -> str:
        [[epoch]] = await self._database.server(node).fetch(*SQL["epoch"]())
        return str(epoch)

    def jobs(self) -> list[Job]:
        return [Job(self._watch, _LOOK_EVERY_S, rest=0, for_each=self._database.node_numbers)]

    def close(self) -> None:
        for task in self._checks.values():
            task.cancel()

    async def _watch(self, node: int) -> bool:
        server = self._database.server(node)
        if node and server.is_down:
            await self._database.learn()  # Its standby may have taken over at another address.
        try:
            # A bulky statement's timeout is not taken for an outage, nor should this short one be.
            await self.look(node, timeout_s=min(_LOOK_TIMEOUT_S, server.timeout_s), is_bulky=True)
        except Overdue:
            server.close()  # The idle connections lead to the same silent server.
            return True
        return False

    async def _look(self, node: int, ask_node: Callable[..., Awaitable[list[Row]]]) -> bool:
        """Opens or closes the node for this worker. True if the pause is on for everyone."""
        database, clock = self._database, self._database.server(node).clock
        read_pause = SQL["read_pause"](node=node, pause_s=self.seconds)
        [first] = await (ask_node(*SQL["epoch"]()) if node else ask_node(*read_pause))
        epoch = first[0]
        if self._seen.setdefault(node, epoch) != epoch:
            self._seen[node], clock.epoch = epoch, None
            self.changes += 1
            self.pauses_seen += 1
            log.warning("the database was restarted, promoted or restored", node=node)
        is_unchecked = self.checked.setdefault(node, epoch) != epoch
        [row] = await database.run(*read_pause) if node else [first]

        is_paused = row["is_paused"] or row["noted_for_coordinator"] != row["current"]
        # An empty database that has taken the place of ours looks new to those who never saw ours.
        must_wait = is_unchecked and (self.has_claims() or row["was_never_paused"])
        if must_wait or row["noted"] != epoch:
            # No claim was ever made on a Citus worker that has no row yet.
            pauses = must_wait or node == 0 or row["noted"] is not None
            await database.run(*SQL["note_epoch"](node=node, epoch=epoch, pauses=pauses))
            is_paused = is_paused or pauses
        if is_unchecked:
            self._keep_checking(node, epoch)
        if is_paused or is_unchecked:
            clock.epoch = None
            self.pauses_seen += 1
        elif clock.epoch is None:
            await self.before_opening()  # Also the first time, since a pause may just have ended.
            clock.epoch = epoch
        return bool(is_paused)

    def _keep_checking(self, node: int, epoch: str) -> None:
        database = self._database

        async def check() -> None:
            with suppress(Unavailable):  # The next look starts it again.
                await database.learn()
                if (moves := database.moves) != self._moves_at_last_check:
                    # A shard may have taken its gap along, to a node whose epoch is unchanged.
                    self._moves_at_last_check = moves
                    self.checked |= dict.fromkeys(database.node_numbers(), _UNCHECKED)
                await self.check(node)
                if moves == database.moves:
                    self.checked[node] = epoch

        if task := self._checks.get(node):
            if not task.done():
                return
            task.result()
        if self.checked[node] != epoch:
            self._checks[node] = asyncio.create_task(check())
