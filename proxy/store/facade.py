"""The store as others see it: one object, which takes and gives plain values."""

import asyncio
from collections.abc import Sequence
from typing import Self

from proxy.config import Settings
from proxy.store.citus import Nodes
from proxy.store.decisions import Decisions
from proxy.store.doubts import Doubts
from proxy.store.fences import Fences
from proxy.store.inspection import Inspection
from proxy.store.listings import Listings
from proxy.store.retention import Pruner
from proxy.store.route_tables import RouteTables
from proxy.store.schema import Schema
from proxy.store.shadows import Shadows
from proxy.store.sweeper import Sweeper
from proxy.store.vault import Vault


class Store(Shadows, Doubts, Decisions, Listings, Sweeper, Pruner, Schema, Inspection):
    """Each base is one job, with its SQL in the file of the same name. Any step may raise
    Unavailable. Values are sealed on the way in and opened on the way out."""

    def __init__(
        self,
        url: str,
        *,
        timeout_s: float,
        lease_s: float,
        pooler: bool = False,
        keys: Sequence[bytes] = (),
    ) -> None:
        nodes = Nodes(url, timeout_s=timeout_s, pooler=pooler, lease_s=lease_s)
        super().__init__(nodes, Vault(keys), lease_s)
        self.route_tables = RouteTables(nodes)
        self.fences = Fences(nodes, self.route_tables)

    @classmethod
    def connect(cls, url: str, settings: Settings) -> Self:
        section, keys = settings.database, settings.encryption.keys
        store = cls(
            url, timeout_s=section.timeout, lease_s=section.lease, pooler=section.pooler, keys=keys
        )
        store.address_events(settings)
        return store

    def apply(self, settings: Settings) -> None:
        """After a reload."""
        self._vault = Vault(settings.encryption.keys)
        self.address_events(settings)
        if settings.database.url:
            self._database.use(settings.database.url)

    async def run(self) -> None:
        """A worker's background work, until cancelled."""
        await asyncio.gather(
            self._database.keep_watching(),
            self.keep_renewing(),
            self.keep_giving_back(),
            self.keep_sweeping(),
            self.fences.keep_sweeping(),
        )

    def log_cures(self, are_logged: bool) -> None:
        """Off while a failure that has a cure ends the process with it."""
        self._database.logs_cures = are_logged

    def close(self) -> None:
        self._database.close()
