"""The engine's parts, put together for one worker."""

import asyncio

from proxy.config import Settings
from proxy.core.requests import Fetch
from proxy.engine.attempts import Attempts
from proxy.engine.bodies import Judge
from proxy.engine.guard import Guard
from proxy.engine.notifier import Notifier
from proxy.engine.observer import Observer
from proxy.engine.offloader import Offloader
from proxy.engine.probes import Prober
from proxy.engine.retention import Janitor
from proxy.store import Store


class Engine:
    def __init__(self, settings: Settings, store: Store, fetch: Fetch) -> None:
        self._store, self._offloader = store, Offloader()
        self.route_tables = store.route_tables
        self._prober = Prober(store, fetch, self._offloader, settings.rules)
        self._notifier = Notifier(store, fetch, settings)
        self._janitor = Janitor(store, settings)
        self.judge = Judge(store, self._offloader, settings.limits.response_body)
        self.attempts = Attempts(store, self.judge)
        self.guard = Guard(store, self.judge, self.attempts, self._prober)
        self.observer = Observer(store, self.judge)

    def apply(self, settings: Settings) -> None:
        """After a reload."""
        self._store.apply(settings)
        self._prober.apply(settings.rules)
        self._notifier.apply(settings)
        self._janitor.apply(settings)

    async def run(self) -> None:
        """The background work, until cancelled."""
        await asyncio.gather(
            self._store.run(),
            self.route_tables.keep_refreshing(),
            self.route_tables.keep_retiring(),
            self._prober.keep_probing(),
            self._notifier.run(),
            self._janitor.run(),
        )

    def close(self) -> None:
        self._prober.close()
        self._offloader.close()
        self._store.close()
