"""The main process: it opens the sockets and the database, and directs the workers."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop

from proxy.admin.context import Context
from proxy.app import embedded, open_files
from proxy.app.admin_listener import admin_listener
from proxy.app.reloader import Reloader, log_warnings
from proxy.app.sockets import bind, url_of
from proxy.app.source import Source
from proxy.app.startup import prepare
from proxy.app.worker import Worker
from proxy.app.worker_pool import WorkerPool
from proxy.config import Settings
from proxy.config.loader import Flags
from proxy.errors import SetupError
from proxy.store import Store
from proxy.telemetry import logs
from proxy.telemetry.logs import log

_WAIT_FOR_DATABASE_S = 1  # after this, unguarded traffic flows while the database is waited for


@dataclass(frozen=True)
class Start:
    """What the command line said."""

    config: Path | None
    flags: Flags
    accept_key_change: bool


def serve(start: Start) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    source = Source(start.config, start.flags)
    settings = source.load()
    logs.configure(settings.log.format, settings.log.level)
    open_files.raise_limit()
    with ExitStack() as held:
        held.callback(logs.flush)  # before the message that a failed start ends with
        traffic = held.enter_context(bind(settings.listen, "listen", "--listen"))
        admin = held.enter_context(bind(settings.admin.listen, "admin.listen", "--admin-listen"))
        url, data_dir = settings.database.url, settings.database.data_dir
        if url is None:
            url = held.enter_context(embedded.running(data_dir))
            log.warning(
                "using the embedded Postgres, which is private to this machine; "
                "proxies that serve the same callers need one database.url",
                data_dir=str(data_dir or embedded.default_data_dir()),
            )
        log_warnings(settings)
        open_files.warn_if_short(settings)
        uvloop.run(_Service(start, source, settings).run(url, traffic, admin))


class _Service:
    def __init__(self, start: Start, source: Source, settings: Settings) -> None:
        self._start, self._source, self._settings = start, source, settings

    async def run(self, url: str, traffic: socket.socket, admin: socket.socket) -> None:
        settings = self._settings
        self._workers = (Worker if settings.workers == 1 else WorkerPool)(settings, url, traffic)
        self._context = Context(settings, Store.connect(url, settings), self._workers.is_alive)
        self._reloader = Reloader(self._context, self._source, self._workers.apply)
        addresses = {
            "listen": url_of(traffic, settings.tls),
            "admin": url_of(admin, settings.admin.tls),
            "upstream": settings.upstream.url,
        }
        try:
            async with admin_listener(self._context, admin), asyncio.TaskGroup() as tasks:
                self._on_signals(tasks)
                prepared = asyncio.Event()
                directing = tasks.create_task(self._direct(prepared, addresses))
                with suppress(TimeoutError):
                    await asyncio.wait_for(prepared.wait(), _WAIT_FOR_DATABASE_S)
                await self._workers.run()
                directing.cancel()
        except* SetupError as errors:
            raise errors.exceptions[0] from None
        finally:
            self._context.store.close()
        log.info("stopped")

    async def _direct(self, prepared: asyncio.Event, addresses: dict[str, str]) -> None:
        context, start = self._context, self._start
        membership = await prepare(
            context.store, self._settings, accept_key_change=start.accept_key_change
        )
        prepared.set()
        await self._workers.open(membership)
        context.is_open = True
        most = open_files.budget_for(self._settings).connections
        log.info("ready", **addresses, routes=len(self._settings.rules), connections=most)
        work = [self._reloader.keep_reloading()]
        if self._settings.watch:
            work.append(self._reloader.keep_watching())
        await asyncio.gather(*work)

    def _on_signals(self, tasks: asyncio.TaskGroup) -> None:
        def stop(is_ctrl_c: bool) -> None:
            drain_s = 0 if is_ctrl_c and self._context.is_draining else self._settings.drain
            self._context.is_draining = True
            log.info("draining", at_most_s=drain_s)
            with suppress(RuntimeError):  # everything has ended already
                tasks.create_task(self._workers.stop(drain_s))

        on: Callable[..., None] = asyncio.get_running_loop().add_signal_handler
        on(signal.SIGTERM, stop, False)
        on(signal.SIGINT, stop, True)
        on(signal.SIGHUP, self._reloader.wanted.set)
