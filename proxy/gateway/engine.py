"""The engine's parts, put together for one worker."""

from proxy import background
from proxy.bodies.pool import ParsingPool
from proxy.config import Settings
from proxy.doubts.events import Notifier
from proxy.doubts.probes.prober import Prober
from proxy.engine.attempts import Attempts
from proxy.engine.guard import Guard
from proxy.engine.inspector import BodyInspector
from proxy.engine.shadow import ShadowObserver
from proxy.messages import Fetch
from proxy.store import Store


class Engine:
    def __init__(self, settings: Settings, store: Store, fetch: Fetch) -> None:
        self._store, self._offloader = store, ParsingPool()
        self.route_tables = store.route_tables
        self._prober = Prober(store, fetch, self._offloader, settings.rules)
        self._notifier = Notifier(store, fetch, settings)
        self.judge = BodyInspector(store, self._offloader, settings.limits.response_body)
        self.attempts = Attempts(store, self.judge)
        self.guard = Guard(store, self.judge, self.attempts, self._prober.ask_now)
        self.observer = ShadowObserver(store, self.judge)

    def apply(self, settings: Settings) -> None:
        """After a reload."""
        self._store.apply(settings)
        self._prober.apply(settings.rules)
        self._notifier.apply(settings)

    async def run(self) -> None:
        """The background work, until cancelled."""
        await background.run([*self._store.jobs(), *self._prober.jobs(), *self._notifier.jobs()])

    def close(self) -> None:
        self._prober.close()
        self._offloader.close()
        self._store.close()
