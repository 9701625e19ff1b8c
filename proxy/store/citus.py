"""The database as the rest of the store sees it: one server, or a Citus cluster.

Citus splits each table into shards by a hash of the record's id, and spreads the shards over its
worker nodes. A batch that went through the coordinator would be planned anew each time and commit
in two phases. So `Nodes` sends a statement that names its records `:id` or `:ids` straight to their
node, and shards.py rewrites it to use the shards' own tables there. Other statements go to
database.url, which is the coordinator.

The proxy's map of the shards is only a hint. Every rewritten statement locks its shards against
moves, and fails with `Misplaced` unless they are on that node. The map is then read again.

On plain Postgres there is a single node, number 0, and nothing is rewritten.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from proxy.background import Job
from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.address import DatabaseAddress
from proxy.store.clock import Clock
from proxy.store.database import Database, Row
from proxy.store.errors import Misplaced
from proxy.store.shards import Placement, Shard, for_shards
from proxy.store.statements import Statement

SQL = statements.load("citus")

# The nodes hear of a shard's move one after another. The length of the pause is arbitrary.
_AFTER_A_MOVE_S = 0.02

# Otherwise the driver's look-up of array types takes half a second on each connection.
_ANY_NODE = {"citus.override_table_visibility": "off"}
# Citus cannot make a generic plan for some statements that span shards.
_COORDINATOR = {**_ANY_NODE, "plan_cache_mode": "force_custom_plan"}
# A statement that holds one shard and waits for another can deadlock with Citus's own work, and
# Citus would then cancel the operator's command. So it gives way as soon as it does for a row.
_WORKER = {**_ANY_NODE, "citus.enable_manual_changes_to_shards": "on", "lock_timeout": "100ms"}

_Call = tuple[Database, tuple[Any, ...]]  # a node, and the arguments for its `fetch`


class _Worker(Database):
    # idempotency_hold_shards raises the first. The second means that a moved shard's table is gone.
    row_errors = Database.row_errors | {"IP001": Misplaced, "42P01": Misplaced}


class Nodes(Database):
    def __init__(self, url: str, *, timeout_s: float, pooler: bool, lease_s: float) -> None:
        super().__init__(url, timeout_s=timeout_s, pooler=pooler, lease_s=lease_s)
        self.workers: dict[int, Database] = {}  # The nodes that hold shards, by Citus's group id.
        self._url, self.lease_s = url, lease_s
        self._places: dict[int, tuple[str, int]] = {}  # The workers' hosts and ports.
        self.moves = 0  # How often the map of the shards has changed since it was first read.
        self._learned_at = 0.0  # When that map was asked for. It is 0 until `learn` has succeeded.
        self._placement: Placement | None = None
        self._rewritten: dict[tuple[Statement, int, int | None], Statement] = {}

    def server(self, node: int) -> Database:
        return self.workers.get(node, self) if node else self

    def node_of(self, record_id: bytes) -> int:
        return self._placement.shard_of(record_id).node if self._placement else 0

    def node_numbers(self) -> set[int]:
        return {0, *self.workers}

    def is_lost(self, node: int) -> bool:
        """Whether this is a failing worker node, which work for the others must not wait for."""
        return node in self.workers and self.workers[node].is_down

    def use(self, url: str) -> None:
        """Uses this URL for new connections."""
        if url != self._url:
            self._url, self.pool.address = url, DatabaseAddress.parse(url)
            self._update_workers(self._places)

    async def fetch(
        self, sql: str | Statement, *arguments: Any, timeout_s: float | None = None
    ) -> list[Row]:
        """Runs a statement. If its records are on several nodes, each node commits by itself."""
        if not self._learned_at:
            await self.learn()
        give_up = time.monotonic() + (timeout_s or self.timeout_s) / 2
        # A new map may show that the statement's tables are no longer sharded.
        while isinstance(sql, Statement) and self._is_routed(sql):
            calls = self._split_by_node(sql, arguments)
            try:
                found = [await at.fetch(*call, timeout_s=timeout_s) for at, call in calls]
                return [row for rows in found for row in rows]
            except Misplaced:
                await self._catch_up()
                if time.monotonic() > give_up:
                    raise
        return await super().fetch(sql, *arguments, timeout_s=timeout_s)

    async def fetch_at_once(
        self,
        sql: str | Statement,
        *arguments: Any,
        timeout_s: float | None = None,
        is_bulky: bool = False,
    ) -> list[Row]:
        """Tries once, as `Database.run` does. In one commit, all records must share a node."""
        if not self._learned_at:
            await self.learn()
        node: Database = self
        statement = (sql, *arguments)
        if isinstance(sql, Statement) and self._is_routed(sql):
            [(node, statement), *others] = self._split_by_node(sql, arguments)
            if others:
                raise Misplaced("a shard moved while its records were queued")
        try:
            run = node.run_bulky if is_bulky else node.run
            return await run(*statement, timeout_s=timeout_s)
        except Misplaced:
            await self._catch_up()
            raise

    async def fetch_everywhere(
        self,
        sql: Statement,
        *arguments: Any,
        timeout_s: float | None = None,
        needs_all: bool = False,
    ) -> list[Row]:
        """On Citus it runs on every shard. Nodes that fail are skipped, unless it `needs_all`."""
        if not self._learned_at:
            await self.learn()
        if not self._is_sharded(sql):
            return await super().fetch(sql, *arguments, timeout_s=timeout_s)
        failures: list[Unavailable] = []

        async def ask(node: Database, call: tuple[Any, ...]) -> list[Row]:
            try:
                return await node.fetch(*call, timeout_s=timeout_s)
            except Unavailable as error:
                failures.append(error)
                return []

        nodes = [n for n in self.workers if needs_all or not self.is_lost(n)] or list(self.workers)
        found = await asyncio.gather(*(ask(*self._call_on(sql, arguments, node)) for node in nodes))
        if any(isinstance(each, Misplaced) for each in failures):
            await self._catch_up()
        if len(failures) == len(nodes) or (needs_all and failures):
            raise failures[0]
        return [row for rows in found for row in rows]

    def jobs(self) -> list[Job]:
        return [
            Job(lambda n: self.server(n).clock.look(), 1, rest=0, for_each=self.node_numbers),
            Job(self.learn, every_s=5, rest=0),
        ]

    async def learn(self) -> None:
        """Reads where the shards are."""
        asked_at = time.monotonic()
        rows = await self._read_placement()
        if asked_at < self._learned_at:  # A later reading has overtaken this one.
            return
        was_known, self._learned_at = bool(self._learned_at), asked_at
        self._update_workers({row["node"]: (row["host"], row["port"]) for row in rows})
        shards = [
            Shard(shard, least, most, node, tuple(zip(tables, names_there, strict=True)))
            for shard, least, most, node, _, _, tables, names_there in rows
        ]
        if shards != (self._placement.shards if self._placement else []):
            self._placement, self._rewritten = Placement(shards) if shards else None, {}
            self.moves += was_known

    def close(self) -> None:
        super().close()
        for worker in self.workers.values():
            worker.close()

    async def _read_placement(self) -> list[Row]:
        """Returns no rows only if the records are not distributed."""
        [[was_distributed]] = await self.run(*SQL["was_ever_distributed"]())
        if not was_distributed:
            return []
        self.pool.add_settings(_COORDINATOR)
        [[table]] = await self.run(*SQL["records_oid"]())
        rows = await self.run(*SQL["placement"](table=table))
        if not rows and not await self.run(*SQL["table_exists"](table=table)):
            raise Misplaced("the table of records is being replaced")
        return rows

    def _update_workers(self, places: dict[int, tuple[str, int]]) -> None:
        for node in self.workers.keys() - places.keys():
            self.workers.pop(node).close()
        own = self.pool
        for node, place in places.items():
            address = own.address.at(*place) if node else own.address  # Node 0 may hold shards too.
            if (worker := self.workers.get(node)) is None:
                worker = self.workers[node] = _Worker(address, timeout_s=self.timeout_s)
                worker.pool.add_settings(_WORKER)
                worker.pool.pooler = own.pooler and not node
                clock = Clock(node, worker.run, self.run, self.lease_s)
                clock.look_for_pause = self.clock.look_for_pause
                worker.clock = clock if node else self.clock
            elif place != self._places[node]:
                worker.close()
            worker.pool.address = address
        self._places = places

    async def _catch_up(self) -> None:
        await asyncio.sleep(_AFTER_A_MOVE_S)
        await self.learn()

    def _is_routed(self, query: Statement) -> bool:
        return query.id_name is not None and self._is_sharded(query)

    def _is_sharded(self, query: Statement) -> bool:
        """Whether it uses some tables, all of which are sharded."""
        return bool(self._placement and query.tables and query.tables <= self._placement.tables)

    def _split_by_node(self, query: Statement, arguments: Sequence[Any]) -> list[_Call]:
        """Each node gets only its own ids, and refuses any that it does not hold."""
        assert self._placement and query.id_name
        at = query.names.index(query.id_name)
        ids, shard_of = arguments[at], self._placement.shard_of
        by_node: dict[int, list[bytes]] = {}
        for record_id in [ids] if isinstance(ids, bytes) else ids:
            by_node.setdefault(shard_of(record_id).node, []).append(record_id)
        calls = []
        for node, own in by_node.items():
            first = shard_of(own[0])
            only = first if all(shard_of(each) is first for each in own) else None
            if len(by_node) > 1:
                arguments = (*arguments[:at], own, *arguments[at + 1 :])
            calls.append(self._call_on(query, arguments, node, only))
        return calls

    def _call_on(
        self, query: Statement, arguments: Sequence[Any], node: int, only: Shard | None = None
    ) -> _Call:
        """Rewrites for one shard or for all the node's, so that few statements need preparing."""
        assert self._placement
        key = (query, node, only.id if only else None)
        if (rewritten := self._rewritten.get(key)) is None:
            shards = [only] if only else self._placement.by_node[node]
            rewritten = self._rewritten[key] = for_shards(query, shards)
        return self.workers[node], (rewritten, *arguments)
