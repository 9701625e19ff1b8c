"""The main process: it opens the sockets and the database, and directs the workers."""

import asyncio
import signal
import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import uvloop

from proxy.admin.context import Context
from proxy.app import admin_listener, embedded, resources
from proxy.app.reloader import Reloader, Source, log_warnings
from proxy.app.sockets import bind, url_of
from proxy.app.worker import Worker
from proxy.app.worker_pool import WorkerPool
from proxy.config import Settings
from proxy.config.loader import Flags
from proxy.errors import SetupError
from proxy.store import Store, Unavailable
from proxy.store.route_tables import Membership
from proxy.telemetry import logs
from proxy.telemetry.logs import log

# Both are arbitrary.
_WAIT_FOR_DATABASE_S = 1  # After this, unguarded traffic flows even if the database is still down.
_RETRY_PAUSE_S = 0.5


def serve(config: Path | None, flags: Flags, accept_key_change: bool) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    source = Source(config, flags)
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
        try:
            uvloop.run(_run(source, settings, url, traffic, admin, accept_key_change))
        except* SetupError as errors:
            raise errors.exceptions[0] from None
        log.info("stopped")


async def _run(
    source: Source,
    settings: Settings,
    database_url: str,
    traffic: socket.socket,
    admin: socket.socket,
    accept_key_change: bool,
) -> None:
    workers = (Worker if settings.workers == 1 else WorkerPool)(settings, database_url, traffic)
    context = Context(settings, Store.connect(database_url, settings), workers.is_alive)
    reloader = Reloader(context, source, workers.apply)
    prepared = asyncio.Event()
    summary = {
        "listen": url_of(traffic, settings.tls),
        "admin": url_of(admin, settings.admin.tls),
        "upstream": settings.upstream.url,
        "routes": len(settings.rules),
        "connections": resources.budget_for(settings).connections,
    }

    async def open_and_reload() -> None:
        membership = await prepare(context.store, settings, accept_key_change=accept_key_change)
        prepared.set()
        await workers.open(membership)
        context.is_open = True
        log.info("ready", **summary)
        await reloader.run()

    def stop(is_ctrl_c: bool) -> None:
        drain_s = 0 if is_ctrl_c and context.is_draining else settings.drain
        context.is_draining = True
        log.info("draining", at_most_s=drain_s)
        with suppress(RuntimeError):  # Everything has ended already.
            tasks.create_task(workers.stop(drain_s))

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop, False)
    loop.add_signal_handler(signal.SIGINT, stop, True)
    loop.add_signal_handler(signal.SIGHUP, reloader.wanted.set)
    with closing(context.store):
        async with asyncio.TaskGroup() as tasks:
            administering = tasks.create_task(admin_listener.serve(context, admin))
            opening = tasks.create_task(open_and_reload())
            with suppress(TimeoutError):
                await asyncio.wait_for(prepared.wait(), _WAIT_FOR_DATABASE_S)
            await workers.run()
            opening.cancel()
            administering.cancel()


async def prepare(store: Store, settings: Settings, *, accept_key_change: bool) -> Membership:
    """Waits for a database that is down. Raises SetupError if waiting would not help."""
    store.log_fixable_errors(False)
    while True:
        try:
            await _check_schema(store, settings)
            membership = await store.route_tables.join(
                settings.rules, forget_others=accept_key_change
            )
            # Each write turns synchronous_commit on for itself, but nothing can make up for fsync.
            if not (await store.inspection.server_facts()).fsync:
                log.error(
                    "commits are not durable: Postgres runs with fsync off, so a power cut can "
                    "forget keys and a retry would then be charged again"
                )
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
