"""The main process: it opens the sockets and the database, and directs the workers."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from proxy import background
from proxy.admin.application import application
from proxy.admin.context import Context
from proxy.app import embedded, resources
from proxy.app.reloader import Reloader, Source, log_warnings
from proxy.app.sockets import bind, tls_context, url_of
from proxy.app.worker import Worker
from proxy.app.worker_pool import WorkerPool
from proxy.config import Settings
from proxy.config.loader import Flags
from proxy.errors import SetupError
from proxy.store import Store, Unavailable
from proxy.store.route_tables import Membership
from proxy.telemetry import logs
from proxy.telemetry.logs import log

# All three are arbitrary.
_WAIT_FOR_DATABASE_S = 1  # after this, unguarded traffic flows even if the database is still down
MAX_ADMIN_CONNECTIONS = 64
_ADMIN_GRACE_S = 0.05  # a new admin connection has this long to send its request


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
    resources.raise_limit()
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
        resources.warn_if_short(settings)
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
            async with _admin_listener(self._context, admin), asyncio.TaskGroup() as tasks:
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
        """Prepares the database, lets the workers claim keys, and then handles reloads."""
        context, start = self._context, self._start
        membership = await prepare(
            context.store, self._settings, accept_key_change=start.accept_key_change
        )
        prepared.set()
        await self._workers.open(membership)
        context.is_open = True
        limit = resources.budget_for(self._settings).connections
        log.info("ready", **addresses, routes=len(self._settings.rules), connections=limit)
        await background.run(self._reloader.jobs())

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


_RETRY_PAUSE_S = 0.5  # arbitrary


async def prepare(store: Store, settings: Settings, *, accept_key_change: bool) -> Membership:
    """Waits for a database that is down. Raises SetupError if waiting would not help."""
    store.log_fixable_errors(False)
    while True:
        try:
            await _check_schema(store, settings)
            membership = await store.route_tables.join(
                settings.rules, forget_others=accept_key_change
            )
            await _warn_if_not_durable(store)
            store.log_fixable_errors(True)
            return membership
        except Unavailable as error:
            if error.cure:
                raise SetupError(f"{error}. {error.cure}") from None
        await asyncio.sleep(_RETRY_PAUSE_S)


async def _check_schema(store: Store, settings: Settings) -> None:
    if settings.database.migrate:
        for name in await store.schema.migrate():
            log.info("applied a migration", name=name)
    elif pending := await store.schema.pending_migrations():
        raise SetupError(
            f"The database lacks the migration {pending[0].stem}, and database.migrate is false. "
            "Run `idempotency-proxy migrate` first."
        )


async def _warn_if_not_durable(store: Store) -> None:
    """Each write turns synchronous_commit on for itself. Nothing can make up for fsync."""
    if not await store.health.flushes_to_disk():
        log.error(
            "commits are not durable: Postgres runs with fsync off, so a power cut can forget keys "
            "and a retry would then be charged again"
        )


@asynccontextmanager
async def _admin_listener(context: Context, listening: socket.socket) -> AsyncIterator[None]:
    """Serves the admin application, on so few connections that it cannot use up the files.

    At the limit, the oldest idle connection is closed to make room for a health check. If all are
    busy, new ones wait. It accepts by itself so that a connection counts before its TLS handshake.
    """
    loop, timeout_s = asyncio.get_running_loop(), context.settings.limits.read_timeout
    tls = tls_context(context.settings.admin.tls, "admin.tls")
    accepted_at: dict[socket.socket, float] = {}
    busy: set[int] = set()  # file descriptors

    @web.middleware
    async def note_busy(request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.get_extra_info("socket")
        busy.add(descriptor := connection.fileno() if connection else -1)
        try:
            return await handler(request)
        finally:
            busy.discard(descriptor)

    async def connect(connection: socket.socket) -> None:
        assert runner.server
        with suppress(OSError):
            await loop.connect_accepted_socket(
                runner.server, connection, ssl=tls, ssl_handshake_timeout=timeout_s if tls else None
            )

    def make_room() -> bool:
        for closed in [each for each in accepted_at if each.fileno() < 0]:
            del accepted_at[closed]
        if len(accepted_at) < MAX_ADMIN_CONNECTIONS:
            return True
        for connection, at in accepted_at.items():
            if connection.fileno() not in busy and at < time.monotonic() - _ADMIN_GRACE_S:
                del accepted_at[connection]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # its transport then closes it
                return True
        return False

    async def keep_accepting() -> None:
        async with asyncio.TaskGroup() as handshakes:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listening)
                except OSError:  # it was reset already, or no file is left
                    await asyncio.sleep(_ADMIN_GRACE_S)
                    continue
                while not make_room():
                    await asyncio.sleep(_ADMIN_GRACE_S / 10)
                accepted_at[connection] = time.monotonic()
                handshakes.create_task(connect(connection))
                await asyncio.sleep(0)

    app = application(context)
    app.middlewares.append(note_busy)
    # The keep-alive timeout also limits how long a request's head may take.
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, keepalive_timeout=timeout_s, shutdown_timeout=1
    )
    await runner.setup()
    listening.setblocking(False)
    accepting = asyncio.create_task(keep_accepting())
    try:
        yield
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        await runner.cleanup()
