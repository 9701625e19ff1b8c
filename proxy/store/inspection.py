"""Checks on the database: whether it takes writes, and the facts that `doctor` reports."""

import asyncio
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.database import Database
from proxy.store.pause import Pause

SQL = statements.load("inspection") | statements.load("citus")

# All that a proxy needs when someone else migrates. docs/deploying.md grants only these.
PRIVILEGES = {
    "idempotency_records": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_shadow_doubts": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_announced": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_events": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_clocks": ("SELECT", "INSERT", "UPDATE"),
    "idempotency_epochs": ("SELECT", "INSERT", "UPDATE"),
    "idempotency_losses": ("SELECT", "INSERT", "UPDATE"),
    "idempotency_route_tables": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_scans": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_probe_queue": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    "idempotency_audit": ("SELECT", "INSERT"),
    "idempotency_migrations": ("SELECT",),
}
_UNLOGGED = {"idempotency_scans", "idempotency_probe_queue"}  # Nothing is lost with them.
_FUNCTIONS = (
    "idempotency_durable_now",
    "idempotency_state",
    "idempotency_try_write",
    "idempotency_epoch",
)

BATCH_ROWS = 2000  # Arbitrary.

# The trial row is larger than a claim, so that it fails on a full disk whenever a claim would.
_FILLER_BYTES = 1500
_IDS_TO_REACH_EACH_NODE = 32  # Arbitrary. This many random ids reach all of a few nodes.


class Health:
    """Finds out whether the database would take a payment now."""

    def __init__(self, database: Nodes, pause: Pause) -> None:
        self._database, self._pause = database, pause

    async def is_writable(self) -> bool:
        """On Citus one writable node is enough, since the proxy can still serve its keys."""
        nodes = self._database
        try:
            if await self._pause.look():
                return False
        except Unavailable:
            if not nodes.workers:  # Citus's workers take payments without their coordinator.
                return False
        ids = (os.urandom(32) for _ in range(_IDS_TO_REACH_EACH_NODE))
        by_node = {nodes.node_of(each): each for each in ids}
        for node in sorted(by_node, key=nodes.is_lost):
            if await self.takes_writes(by_node[node]):
                return True
        return False

    async def takes_writes(self, record_id: bytes) -> bool:
        """Tries a durable write on that record's node, which leaves no row behind."""
        nodes, unused = self._database, os.urandom(32)
        while nodes.node_of(unused) != nodes.node_of(record_id):
            unused = os.urandom(32)
        try:
            await nodes.fetch(*SQL["try_write"](id=unused, filler=os.urandom(_FILLER_BYTES)))
        except Unavailable:
            return False
        return True


class ServerFacts(NamedTuple):
    major: int
    encoding: str
    is_neon: bool  # Its commits wait for a quorum of other servers, and use no local disk.
    fsync: bool
    full_page_writes: bool
    autovacuum: bool
    standby_names: str
    standbys: list[str | None]  # each one's sync_state, or None if the role may not see it
    unlogged: list[str]


class Role(NamedTuple):
    name: str  # quoted for SQL
    is_superuser: bool
    may_create: bool
    owns_tables: bool | None  # None while there are none
    lacks: list[str]  # each as the text that goes between GRANT and TO
    strangers: list[str]  # the roles, other than this one and the owner, that may use a table


@dataclass
class KeyUse:
    records: int = 0
    lasts_s: float = 0  # until the last of them expires; infinite if one is not yet settled


class Census(NamedTuple):
    """Live records by the id of each key that they need, and under None if they need none."""

    by_key: dict[bytes | None, KeyUse]
    share: float  # of the table that was read


class Inspection:
    """Reads facts about the server, the role and the stored records. It writes nothing."""

    def __init__(self, database: Nodes) -> None:
        self._database = database

    async def server_facts(self) -> ServerFacts:
        return await _facts_of(self._database)

    async def worker_facts(self) -> dict[str, ServerFacts | Unavailable]:
        """By host and port, for each of Citus's workers that holds records."""

        async def ask(worker: Database) -> tuple[str, ServerFacts | Unavailable]:
            name = worker.pool.address.hosts[0]
            try:
                return name, await _facts_of(worker)
            except Unavailable as error:
                return name, error

        await self._database.learn()
        workers = [worker for node, worker in self._database.workers.items() if node]
        return dict(await asyncio.gather(*map(ask, workers)))

    async def is_distributed_by_hand(self) -> bool:
        [[has_citus]] = await self._database.fetch(*SQL["has_citus"]())
        if not has_citus or self._database.workers:
            return False
        return bool(await self._database.fetch(*SQL["distribution"]()))

    async def role_facts(self, *, prunes_audit: bool) -> Role:
        needed = [(table, each) for table, privileges in PRIVILEGES.items() for each in privileges]
        if prunes_audit:
            needed.append(("idempotency_audit", "DELETE"))
        tables, privileges = zip(*needed, strict=True)
        statement = SQL["role"](tables=tables, privileges=privileges, functions=_FUNCTIONS)
        [row] = await self._database.fetch(*statement)
        return Role(**row)

    async def upstream_marks(self) -> set[str]:
        """Of the backends that a sample of the live records were sent to."""
        rows = await self._database.fetch(*SQL["upstreams"](limit=BATCH_ROWS))
        return {mark for (mark,) in rows if mark}

    async def census(self, budget_s: float) -> Census:
        """Reads in the order of ids. They are digests, so what is read in time is a fair sample."""
        give_up = time.monotonic() + budget_s
        by_key: dict[bytes | None, KeyUse] = defaultdict(KeyUse)
        after = b""
        while True:
            statement = SQL["keys_of_next_records"](after=after, limit=BATCH_ROWS)
            groups = await self._database.fetch(*statement)
            for _, _, live, lasts_s, *key_ids in groups:
                if not live:
                    continue
                for key_id in set(key_ids) - {None} or {None}:
                    by_key[key_id].records += live
                    by_key[key_id].lasts_s = max(by_key[key_id].lasts_s, lasts_s)
            if sum(group["seen"] for group in groups) < BATCH_ROWS:
                return Census(dict(by_key), 1)
            after = bytes.fromhex(max(group["last_id"] for group in groups))
            if time.monotonic() >= give_up:
                return Census(dict(by_key), int.from_bytes(after[:4]) / 2**32)


async def _facts_of(database: Database) -> ServerFacts:
    [row] = await database.fetch(*SQL["server"](tables=list(PRIVILEGES.keys() - _UNLOGGED)))
    return ServerFacts(**row)
