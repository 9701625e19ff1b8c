"""`workers: N`: worker processes on one listening socket, each replaced if it dies.

A pool takes the same four orders as a single Worker. It passes them on over a socket pair, and a
worker answers each with one byte once it has obeyed. See worker_process.py for the other end.
"""

import asyncio
import pickle
import socket
import sys
from contextlib import closing, suppress

from proxy.app.sockets import tls_context
from proxy.config import Settings
from proxy.gateway.forwarder import client_for
from proxy.store.route_tables import Membership
from proxy.telemetry import metrics, tracers
from proxy.telemetry.logs import log
from proxy.telemetry.worker_files import WorkerFiles

_RESTART_PAUSE_S = 0.5
_OBEY_S = 30  # a frozen worker obeys when it thaws


class _Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._sent = self._unanswered = 0
        self._reading = asyncio.Lock()

    def send(self, *order: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(order)
            self._writer.write(len(data).to_bytes(4) + data)
            self._sent += 1
            self._unanswered += 1

    async def obeyed(self) -> None:
        with suppress(OSError):  # TimeoutError is one
            async with asyncio.timeout(_OBEY_S), self._reading:
                while self._unanswered and await self._reader.read(1):
                    self._unanswered -= 1

    async def has_started(self) -> bool:
        """Waits for its first answer. False if it ends first."""
        with suppress(OSError):
            async with self._reading:
                if self._unanswered == self._sent and await self._reader.read(1):
                    self._unanswered -= 1
        return self._unanswered < self._sent

    def close(self) -> None:
        self._writer.close()


class WorkerPool:
    def __init__(self, settings: Settings, database_url: str, listening: socket.socket) -> None:
        # What would stop every worker should stop the start, with one message.
        tls_context(settings.tls, "tls")
        client_for(settings.upstream)
        tracers.start().close()
        self._settings, self._database_url, self._listening = settings, database_url, listening
        self._channels: set[_Channel] = set()
        self._serving: set[int] = set()  # process ids
        self._all_started = asyncio.Event()
        self._membership: Membership | None = None  # None until keys may be claimed
        self._drain_s: float | None = None

    async def run(self) -> None:
        with closing(WorkerFiles()) as files:
            metrics.include_workers(files.collect)
            await asyncio.gather(*(self._keep_one(files) for _ in range(self._settings.workers)))

    def is_alive(self) -> bool:
        return bool(self._serving)

    async def open(self, membership: Membership) -> None:
        await self._all_started.wait()
        self._membership = membership
        await self._order("open", membership)

    async def apply(self, settings: Settings, membership: Membership | None) -> None:
        self._settings, self._membership = settings, membership or self._membership
        self._database_url = settings.database.url or self._database_url
        await self._order("apply", settings, membership)

    async def stop(self, drain_s: float) -> None:
        self._drain_s = drain_s
        self._listening.close()
        await self._order("stop", drain_s)

    async def _order(self, *order: object) -> None:
        for channel in self._channels:
            channel.send(*order)
        await asyncio.gather(*(channel.obeyed() for channel in self._channels))

    async def _keep_one(self, files: WorkerFiles) -> None:
        while self._drain_s is None:
            try:
                pid, status = await self._run_one(files)
            except OSError as error:  # as when the machine is out of memory, or its disk is full
                log.error("a worker cannot be started", cause=error.strerror)
                await asyncio.sleep(_RESTART_PAUSE_S)
                continue
            if self._drain_s is None:
                log.error("a worker ended, and is being replaced", pid=pid, exit_status=status)
                metrics.WORKER_RESTARTS.inc()
                await asyncio.sleep(_RESTART_PAUSE_S)

    async def _run_one(self, files: WorkerFiles) -> tuple[int, int]:
        environment = await asyncio.to_thread(files.environment)
        if self._drain_s is not None:  # meanwhile, and so the listening socket is closed
            return 0, 0
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), self._listening.fileno())
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "proxy.app.worker_process", *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                env=environment,
            )
        channel = _Channel(*await asyncio.open_unix_connection(sock=ours))
        channel.send(self._settings, self._database_url, self._membership)
        if self._drain_s is not None:
            channel.send("stop", self._drain_s)
        self._channels.add(channel)
        try:
            if await channel.has_started():
                if await asyncio.to_thread(files.hold, process.pid):
                    self._serving.add(process.pid)
                    if len(self._serving) == self._settings.workers:
                        self._all_started.set()
                else:
                    channel.send("stop", self._settings.drain)  # nobody could read its metrics
            return process.pid, await process.wait()
        finally:
            self._serving.discard(process.pid)
            self._channels.remove(channel)
            channel.close()
            await asyncio.to_thread(files.retire, process.pid)
