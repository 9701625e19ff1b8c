"""The store as others see it: one object that holds a part for each job."""

from collections.abc import Sequence
from typing import Self

from proxy.background import Job
from proxy.config import Settings
from proxy.store.attempts import Attempts
from proxy.store.citus import Nodes
from proxy.store.decisions import Decisions
from proxy.store.doubts import Doubts
from proxy.store.events import Events
from proxy.store.fences import Fences
from proxy.store.history import History
from proxy.store.inspection import Health, Inspection
from proxy.store.pause import PAUSE_S, Pause
from proxy.store.records import Records, Shadow
from proxy.store.retention import Retention
from proxy.store.route_tables import RouteTables
from proxy.store.schema import Schema
from proxy.store.search import Search
from proxy.store.vault import Vault


class Store:
    """Any method of any part may raise Unavailable."""

    def __init__(
        self,
        url: str,
        *,
        timeout_s: float,
        lease_s: float,
        pooler: bool = False,
        keys: Sequence[bytes] = (),
    ) -> None:
        self._database = database = Nodes(url, timeout_s=timeout_s, pooler=pooler, lease_s=lease_s)
        self._vault = vault = Vault(keys)
        self.pause = pause = Pause(database)
        self.health = Health(database, pause)
        self.route_tables = RouteTables(database, pause)
        self.fences = Fences(database, vault, self.route_tables, pause)
        self.history = History(database, vault, pause, self.route_tables, self.fences)
        self.attempts = Attempts(database, vault, self.health, pause, self.history)
        self.records = Records(database, vault, self.attempts, pause)
        self.shadow = Shadow(database, vault)
        self.doubts = Doubts(database, vault)
        self.events = Events(database, vault)
        self.decisions = Decisions(database, vault, self.events)
        self.search = Search(database, vault)
        self.retention = Retention(database)
        self.schema = Schema(database)
        self.inspection = Inspection(database)

    @classmethod
    def connect(cls, url: str, settings: Settings) -> Self:
        section = settings.database
        store = cls(url, timeout_s=section.timeout, lease_s=section.lease, pooler=section.pooler)
        store._configure(settings)
        return store

    def apply(self, settings: Settings) -> None:
        """Takes up the settings after a reload."""
        self._configure(settings)
        if settings.database.url:
            self._database.use(settings.database.url)

    def jobs(self) -> list[Job]:
        """A worker's background work."""
        return [
            *self._database.jobs(),
            *self.pause.jobs(),
            *self.attempts.jobs(),
            *self.route_tables.jobs(),
            *self.fences.jobs(),
            *self.retention.jobs(),
        ]

    def log_fixable_errors(self, are_logged: bool) -> None:
        """Start-up turns this off, because it prints such an error itself and exits."""
        self._database.logs_fixable_errors = are_logged

    def close(self) -> None:
        self.pause.close()
        self._database.close()

    def _configure(self, settings: Settings) -> None:
        self._vault.use(settings.encryption.keys)
        self.events.address_events(settings)
        self.retention.apply(settings.retention)
        self.history.memory.limit = settings.limits.recent_claims
        self.history.audit_kept_s = settings.retention.audit
        # The embedded database has no standby, and no other proxy to wait for.
        self.pause.seconds = PAUSE_S if settings.database.url else 0
