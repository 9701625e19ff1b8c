"""Whether the database would take a payment now."""

import asyncio
import os

from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.citus import Nodes

SQL = statements.load("health")

# The trial row is larger than a claim, so that it fails on a full disk whenever a claim would.
_FILLER_BYTES = 1500
_IDS_TO_REACH_EACH_NODE = 32  # Arbitrary. This many random ids reach all of a few nodes.


class Health:
    def __init__(self, database: Nodes) -> None:
        self._database = database
        self._trial: asyncio.Task[bool] | None = None

    async def is_writable(self) -> bool:
        """On Citus one writable node is enough, since the proxy can still serve its keys."""
        if self._trial is None or self._trial.done():  # Concurrent checks share one trial.
            self._trial = asyncio.create_task(self._try_nodes())
        return await asyncio.shield(self._trial)

    async def takes_writes(self, record_id: bytes) -> bool:
        """Tries a durable write on that record's node, which leaves no row behind."""
        node_of = self._database.node_of
        while node_of(unused := os.urandom(32)) != node_of(record_id):
            pass
        try:
            await self._database.fetch(
                *SQL["try_write"](id=unused, filler=os.urandom(_FILLER_BYTES))
            )
        except Unavailable:
            return False
        return True

    async def flushes_to_disk(self) -> bool:
        [[fsync]] = await self._database.fetch("SHOW fsync")
        return bool(fsync == "on")

    async def _try_nodes(self) -> bool:
        nodes = self._database
        ids = (os.urandom(32) for _ in range(_IDS_TO_REACH_EACH_NODE))
        by_node = {nodes.node_of(each): each for each in ids}
        for node in sorted(by_node, key=nodes.is_lost):
            if await self.takes_writes(by_node[node]):
                return True
        return False
