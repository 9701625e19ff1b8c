"""One worker: everything that serves callers, on one event loop."""

import asyncio
import socket
import time
from contextlib import suppress

from proxy import background
from proxy.app import resources
from proxy.app.sockets import tls_context
from proxy.bodies.pool import ParsingPool
from proxy.config import Settings
from proxy.doubts.events import Notifier
from proxy.doubts.probes.prober import Prober
from proxy.engine.attempts import RunningAttempts
from proxy.engine.guard import Guard
from proxy.engine.inspector import BodyInspector
from proxy.engine.shadow import ShadowObserver
from proxy.gateway.credentials import Credentials
from proxy.gateway.errors import unrouted_error_response
from proxy.gateway.forwarder import client_for
from proxy.gateway.gateway import Gateway
from proxy.gateway.intake import Intake
from proxy.http.client import OutboundClient
from proxy.http.server import Server
from proxy.http.server_connection import Bounds
from proxy.rules.rule import Rule
from proxy.store import Store, Unavailable
from proxy.store.route_tables import Membership
from proxy.telemetry import metrics, tracers
from proxy.telemetry.logs import log

_POLL_S = 0.02
_GRACE_S = 0.1  # for a request that is already on its way over an accepted connection


class Worker:
    """Builds the parts that serve callers, and runs their background jobs."""

    def __init__(self, settings: Settings, database_url: str, listening: socket.socket) -> None:
        budget = resources.budget_for(settings)
        limits = settings.limits.model_copy(update={"in_flight": budget.in_flight})
        self._settings = settings = settings.model_copy(update={"limits": limits})
        self._listening, self._tls = listening, tls_context(settings.tls, "tls")
        self._opened, self._stopping = asyncio.Event(), asyncio.Event()
        self._drain_until = float("inf")

        self._store = store = Store.connect(database_url, settings)
        store.route_tables.adopt(settings.rules)
        backend, pool, tracer = client_for(settings.upstream), ParsingPool(), tracers.start()
        outbound = OutboundClient(backend)
        self._prober = Prober(store, outbound.fetch, pool, settings.rules, settings.upstream.url)
        self._notifier = Notifier(store, outbound.fetch, settings)
        self._credentials = Credentials(backend, outbound.fetch)
        self._credentials.apply(settings.rules)

        inspector = BodyInspector(store, pool, limits.response_body)
        self._attempts = RunningAttempts(store, inspector)
        self._intake = Intake(inspector, self._credentials, backend, settings)
        guard = Guard(store, inspector, self._attempts, self._prober.ask_now)
        observer = ShadowObserver(store, inspector)
        self._gateway = Gateway(
            settings, store.route_tables, self._intake, guard, observer, backend, tracer
        )
        bounds = Bounds(limits.header, limits.read_timeout, self._gateway.buffered)
        self._server = Server(
            self._gateway.handle, unrouted_error_response, bounds, budget.connections
        )
        self._to_close = (self._prober, self._notifier, pool, store, outbound, backend, tracer)

    async def run(self) -> None:
        """Serves until `stop`, then drains. Background work that fails ends the process."""
        _announce_routes(self._settings.rules)
        await self._server.start(self._listening, self._tls)
        resources.tune_interpreter()
        async with asyncio.TaskGroup() as tasks:
            jobs = [
                tasks.create_task(
                    background.run([self._server.timeout_job, resources.collection_job()])
                ),
                tasks.create_task(self._run_database_jobs()),
            ]
            await self._stopping.wait()
            await self._drain()
            for task in jobs:
                task.cancel()
        for part in self._to_close:
            part.close()

    def is_alive(self) -> bool:
        return True  # it shares its process with whoever asks

    async def open(self, membership: Membership) -> None:
        """The schema and the rules have been checked, so keys may be claimed."""
        self._store.route_tables.adopt(self._settings.rules, membership)
        self._intake.is_open = True
        self._opened.set()

    async def apply(self, settings: Settings, membership: Membership | None) -> None:
        """With no `membership`, the routes and their key schemes are as they were."""
        self._store.route_tables.adopt(settings.rules, membership)
        self._store.apply(settings)
        self._prober.apply(settings.rules)
        self._notifier.apply(settings)
        self._credentials.apply(settings.rules)
        await asyncio.to_thread(_announce_routes, settings.rules)

    async def stop(self, drain_s: float) -> None:
        """Calling it again can only shorten the drain."""
        self._drain_until = min(self._drain_until, time.monotonic() + drain_s)
        self._stopping.set()

    async def _run_database_jobs(self) -> None:
        await self._opened.wait()
        # The first look may outdate the routing of the requests under way, so it comes at once.
        with suppress(Unavailable):
            await self._store.pause.look()
        await background.run([*self._store.jobs(), *self._prober.jobs(), *self._notifier.jobs()])

    async def _drain(self) -> None:
        attempts = self._attempts
        self._server.stop_accepting()
        await asyncio.sleep(_GRACE_S)
        # Claims that are being put back would be lost with this process.
        while (
            self._server.is_busy
            or attempts.running
            or self._gateway.shadow.observations
            or self._store.pause.is_checking
        ):
            if time.monotonic() >= self._drain_until:
                break
            await asyncio.sleep(_POLL_S)

        attempts.shut_down()
        give_up = time.monotonic() + self._settings.database.timeout
        while attempts.running and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_S)
        if attempts.running:
            log.error(
                "stopping with outcomes that the database did not take; their keys go into doubt",
                count=len(attempts.running),
            )
        else:
            await self._store.attempts.free_uncertain()
        await asyncio.sleep(_POLL_S)  # The callers of those attempts still get their errors.
        self._server.close()


def _announce_routes(rules: tuple[Rule, ...]) -> None:
    for rule in rules:
        if rule.mode != "off":
            metrics.announce(rule.name, is_shadow=rule.mode == "shadow")
