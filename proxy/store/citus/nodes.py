"""The database as the store's parts see it: one server, or a Citus coordinator and its workers.

A statement that names its records `:id` or `:ids` goes straight to their node. The rest go to
database.url. On plain Postgres there is only that one, node 0.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.address import DatabaseAddress
from proxy.store.citus.placement import Placement, Shard
from proxy.store.citus.rewriting import for_shards
from proxy.store.clock import Clock
from proxy.store.database import Database, Row
from proxy.store.failures import Misplaced
from proxy.store.statements import Query

SQL = statements.load("citus")

_LOOK_AT_CLOCK_S = 1.0
_LOOK_AT_PLACEMENT_S = 5.0
_AFTER_A_MOVE_S = 0.02

# Otherwise the driver's look-up of array types takes half a second on each connection.
_ANY_NODE = {"citus.override_table_visibility": "off"}
_COORDINATOR = {**_ANY_NODE, "plan_cache_mode": "force_custom_plan"}
_WORKER = {**_ANY_NODE, "citus.enable_manual_changes_to_shards": "on"}

_Visit = tuple[Database, tuple[Any, ...]]  # a node, and the arguments for its `fetch`


class _Worker(Database):
    # What idempotency_hold_shards raises; and a shard's table, dropped after it has moved.
    row_faults = Database.row_faults | {"IP001": Misplaced, "42P01": Misplaced}


class Nodes(Database):
    def __init__(self, url: str, *, timeout_s: float, pooler: bool, lease_s: float) -> None:
        super().__init__(url, timeout_s=timeout_s, pooler=pooler, lease_s=lease_s)
        self.workers: dict[int, Database] = {}  # those that hold shards, by Citus's group
        self._url, self.lease_s = url, lease_s
        self._places: dict[int, tuple[str, int]] = {}  # the workers' hosts and ports
        self._is_known = False
        self._placement: Placement | None = None
        self._rewritten: dict[tuple[str, int, int | None], Query] = {}
        self._has_changed = asyncio.Event()

    def node_of(self, record_id: bytes) -> int:
        return self._placement.shard_of(record_id).node if self._placement else 0

    def is_lost(self, node: int) -> bool:
        """Whether it is a worker that fails, for which the others should not be kept waiting."""
        return node in self.workers and self.workers[node].is_down

    def use(self, url: str) -> None:
        """For new connections."""
        if url != self._url:
            self._url, self.connector.address = url, DatabaseAddress.parse(url)
            self._meet(self._places)

    async def fetch(self, sql: str, *arguments: Any, timeout_s: float | None = None) -> list[Row]:
        if not self._is_known:
            await self.learn()
        if not (isinstance(sql, Query) and self._is_routed(sql)):
            return await super().fetch(sql, *arguments, timeout_s=timeout_s)
        give_up = time.monotonic() + (timeout_s or self.timeout_s) / 2
        while True:
            visits = self._visits(sql, arguments)
            try:
                found = [await at.fetch(*its, timeout_s=timeout_s) for at, its in visits]
                return [row for rows in found for row in rows]
            except Misplaced:
                await self._catch_up()
                if time.monotonic() > give_up:
                    raise

    async def fetch_at_once(
        self, sql: str, *arguments: Any, timeout_s: float | None = None, is_bulky: bool = False
    ) -> list[Row]:
        """Its records must be on one node, since it is one commit."""
        if not self._is_known:
            await self.learn()
        if not (self._placement and isinstance(sql, Query) and self._is_routed(sql)):
            return await self._run(sql, *arguments, timeout_s=timeout_s, is_bulky=is_bulky)
        [(node, its), *others] = self._visits(sql, arguments)
        if others:
            raise Misplaced("a shard moved while its records were queued")
        try:
            return await node.fetch_at_once(*its, timeout_s=timeout_s, is_bulky=is_bulky)
        except Misplaced:
            await self._catch_up()
            raise

    async def fetch_everywhere(
        self, sql: Query, *arguments: Any, timeout_s: float | None = None
    ) -> list[Row]:
        """For background work. On Citus: the rows of each shard that answers, in no order."""
        if not self._is_known:
            await self.learn()
        if not self._is_sharded(sql):
            return await super().fetch(sql, *arguments, timeout_s=timeout_s)
        failures: list[Unavailable] = []

        async def ask(node: Database, its: tuple[Any, ...]) -> list[Row]:
            try:
                return await node.fetch(*its, timeout_s=timeout_s)
            except Unavailable as error:
                failures.append(error)
                return []

        nodes = [node for node in self.workers if not self.is_lost(node)] or list(self.workers)
        found = await asyncio.gather(*(ask(*self._visit(sql, arguments, node)) for node in nodes))
        if any(isinstance(each, Misplaced) for each in failures):
            await self._catch_up()
        if len(failures) == len(nodes):
            raise failures[0]
        return [row for rows in found for row in rows]

    async def for_each_node(self, job: Callable[[int], Coroutine[Any, Any, None]]) -> None:
        """Runs `job` once for each node, present or future, until cancelled."""
        started: set[int] = set()
        async with asyncio.TaskGroup() as tasks:
            while True:
                for node in {0, *self.workers} - started:
                    started.add(node)
                    tasks.create_task(job(node))
                await self._has_changed.wait()

    async def keep_watching(self) -> None:
        async def watch_clock(node: int) -> None:
            await _repeat(lambda: self.look_at_clock(node), _LOOK_AT_CLOCK_S)

        await asyncio.gather(
            self.for_each_node(watch_clock), _repeat(self.learn, _LOOK_AT_PLACEMENT_S)
        )

    async def look_at_clock(self, node: int) -> None:
        if node == 0:
            await self.clock.look()
        elif worker := self.workers.get(node):
            await worker.clock.look()

    async def learn(self) -> None:
        """Reads where the shards are."""
        [[is_distributed]] = await self._run(*SQL["is_distributed"]())
        if is_distributed and not self.connector.settings.items() >= _COORDINATOR.items():
            self.connector.settings |= _COORDINATOR
            super().close()
        rows = await self._run(*SQL["placement"]()) if is_distributed else []
        self._is_known = True
        self._meet({row["node"]: (row["host"], row["port"]) for row in rows})
        shards = [
            Shard(shard, least, most, node, tuple(zip(tables, names_there, strict=True)))
            for shard, least, most, node, _, _, tables, names_there in rows
        ]
        if shards != (self._placement.shards if self._placement else []):
            self._placement, self._rewritten = Placement(shards) if shards else None, {}
            self._has_changed.set()
            self._has_changed.clear()

    def close(self) -> None:
        super().close()
        for worker in self.workers.values():
            worker.close()

    def _meet(self, places: dict[int, tuple[str, int]]) -> None:
        for node in self.workers.keys() - places.keys():
            self.workers.pop(node).close()
        own = self.connector
        for node, place in places.items():
            address = own.address.at(*place) if node else own.address  # it may hold shards too
            if (worker := self.workers.get(node)) is None:
                worker = self.workers[node] = _Worker(address, timeout_s=self.timeout_s)
                worker.connector.settings |= _WORKER
                worker.connector.pooler = own.pooler and not node
                its_own = Clock(node, worker.fetch_at_once, self._run, self.lease_s)
                worker.clock = its_own if node else self.clock
            elif place != self._places[node]:
                worker.close()
            worker.connector.address = address
        self._places = places

    async def _catch_up(self) -> None:
        await asyncio.sleep(_AFTER_A_MOVE_S)  # the nodes hear of a move one after another
        await self.learn()

    def _is_routed(self, query: Query) -> bool:
        return query.ids is not None and self._is_sharded(query)

    def _is_sharded(self, query: Query) -> bool:
        return self._placement is not None and self._placement.tables >= query.tables > set()

    def _visits(self, query: Query, arguments: Sequence[Any]) -> list[_Visit]:
        """Each node gets only its own ids, and refuses any that it does not hold."""
        assert self._placement
        at = query.names.index("id" if "id" in query.names else "ids")
        ids, shard_of = arguments[at], self._placement.shard_of
        by_node: dict[int, list[bytes]] = {}
        for record_id in [ids] if isinstance(ids, bytes) else ids:
            by_node.setdefault(shard_of(record_id).node, []).append(record_id)
        visits = []
        for node, own in by_node.items():
            first = shard_of(own[0])
            only = first if all(shard_of(each) is first for each in own) else None
            its = (*arguments[:at], own, *arguments[at + 1 :]) if len(by_node) > 1 else arguments
            visits.append(self._visit(query, its, node, only))
        return visits

    def _visit(
        self, query: Query, arguments: Sequence[Any], node: int, only: Shard | None = None
    ) -> _Visit:
        """For one shard or for all of the node's, so that there are few statements to prepare."""
        assert self._placement
        key = (query, node, only.id if only else None)
        if (its := self._rewritten.get(key)) is None:
            shards = [only] if only else self._placement.by_node[node]
            its = self._rewritten[key] = for_shards(query, shards)
        return self.workers[node], (its, *arguments)


async def _repeat(step: Callable[[], Awaitable[None]], pause_s: float) -> None:
    while True:
        with contextlib.suppress(Unavailable):
            await step()
        await asyncio.sleep(pause_s)
