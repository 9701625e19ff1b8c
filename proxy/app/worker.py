"""One worker: everything that serves callers, on one event loop."""

import asyncio
import socket
import time

from proxy.app import interpreter, open_files
from proxy.app.sockets import tls_context
from proxy.config import Settings
from proxy.gateway.engine import Engine
from proxy.gateway.forwarder import client_for
from proxy.gateway.gateway import Gateway
from proxy.gateway.responses import refusal_of_no_request
from proxy.http.outbound import OutboundClient
from proxy.http.server import Server
from proxy.http.server_connection import Bounds
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.store.route_tables import Membership
from proxy.telemetry import metrics, tracers
from proxy.telemetry.logs import log

_POLL_S = 0.02
_GRACE_S = 0.1  # for a request that is already on its way over an accepted connection


class Worker:
    def __init__(self, settings: Settings, database_url: str, listening: socket.socket) -> None:
        budget = open_files.budget_for(settings)
        limits = settings.limits.model_copy(update={"in_flight": budget.in_flight})
        settings = settings.model_copy(update={"limits": limits})
        self._settings, self._listening = settings, listening
        self._tls = tls_context(settings.tls, "tls")
        self._store, self._backend = (
            Store.connect(database_url, settings),
            client_for(settings.upstream),
        )
        self._store.route_tables.adopt(settings.rules)
        self._questions, self._tracer = OutboundClient(self._backend), tracers.start()
        fetch = self._questions.fetch
        self._engine = Engine(settings, self._store, fetch)
        self._gateway = Gateway(settings, self._engine, self._backend, fetch, self._tracer)
        bounds = Bounds(limits.header, limits.read_timeout)
        self._server = Server(
            self._gateway.handle, refusal_of_no_request, bounds, budget.connections
        )
        self._opened, self._stopping = asyncio.Event(), asyncio.Event()
        self._drain_until = float("inf")

    async def run(self) -> None:
        """Serves until `stop`, then drains. Background work that fails ends the process."""
        _announce_routes(self._settings.rules)
        await self._server.start(self._listening, self._tls)
        interpreter.tune()
        async with asyncio.TaskGroup() as tasks:
            background = [
                tasks.create_task(self._server.keep_dropping_stalled()),
                tasks.create_task(self._use_database()),
                tasks.create_task(interpreter.keep_collecting()),
            ]
            await self._stopping.wait()
            await self._drain()
            for task in background:
                task.cancel()
        self._engine.close()
        self._questions.close()
        self._backend.close()
        self._tracer.close()

    def is_alive(self) -> bool:
        return True  # it shares its process with whoever asks

    async def open(self, membership: Membership) -> None:
        """The schema and the rules have been checked, so keys may be claimed."""
        self._store.route_tables.adopt(self._settings.rules, membership)
        self._gateway.is_open = True
        self._opened.set()

    async def apply(self, settings: Settings, membership: Membership | None) -> None:
        """With no `membership`, the routes and their key schemes are as they were."""
        self._store.route_tables.adopt(settings.rules, membership)
        self._engine.apply(settings)
        self._gateway.apply(settings)
        await asyncio.to_thread(_announce_routes, settings.rules)

    async def stop(self, drain_s: float) -> None:
        """Calling it again can only shorten the drain."""
        self._drain_until = min(self._drain_until, time.monotonic() + drain_s)
        self._stopping.set()

    async def _use_database(self) -> None:
        await self._opened.wait()
        await self._engine.run()

    async def _drain(self) -> None:
        attempts = self._engine.attempts
        self._server.stop_accepting()
        await asyncio.sleep(_GRACE_S)
        while self._server.is_busy or self._gateway.has_work_left:
            if time.monotonic() >= self._drain_until:
                break
            await asyncio.sleep(_POLL_S)

        attempts.cut_short()
        give_up = time.monotonic() + self._settings.database.timeout
        while attempts.open and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_S)
        if attempts.open:
            log.error(
                "stopping with outcomes that the database did not take; their keys go into doubt",
                count=len(attempts.open),
            )
        else:
            await self._store.attempts.give_back()
        await asyncio.sleep(_POLL_S)  # callers get the answers of attempts that were cut short
        self._server.close()


def _announce_routes(rules: tuple[Rule, ...]) -> None:
    for rule in rules:
        if rule.mode != "off":
            metrics.announce(rule.name, is_shadow=rule.mode == "shadow")
