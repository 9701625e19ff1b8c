"""`workers: N`: worker processes that share one listening socket. One that dies is replaced.

The pool has the same methods as a single `Worker`, and passes each call on to every process over a
socket pair. A process sends one byte when it has carried out a command, and another as a heartbeat,
by which the pool can tell a frozen process from a working one. worker_process.py is the other end.
"""

import asyncio
import pickle
import socket
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass

from proxy.app.sockets import tls_context
from proxy.config import Settings
from proxy.gateway.forwarder import client_for
from proxy.store.route_tables import Membership
from proxy.telemetry import metrics, tracers
from proxy.telemetry.logs import log
from proxy.telemetry.metrics import WorkerFiles

DONE, HEARTBEAT = b".", b"h"
HEARTBEAT_EVERY_S = 0.5

# Ten missed heartbeats. A failed liveness check gets the proxy killed, which puts the payments in
# flight in doubt, so a worker that is only slow must not count as frozen.
_FROZEN_AFTER_S = 5
_RESTART_PAUSE_S = 0.5  # Arbitrary. It keeps a worker that cannot start from using a whole core.
_POLL_S = 0.01  # Arbitrary. It applies only while the pool waits for its workers.
_COMMAND_TIMEOUT_S = 30  # Arbitrary. A frozen worker still carries the command out when it resumes.


@dataclass(eq=False)
class _Child:
    """A worker process, as the pool sees it."""

    writer: asyncio.StreamWriter
    unfinished: int = 0  # How many commands it has yet to carry out.
    heard_at: float = 0  # It stays 0 until the worker has started.

    def send(self, *command: object) -> None:
        if not self.writer.is_closing():
            data = pickle.dumps(command)
            self.writer.write(len(data).to_bytes(4) + data)
            self.unfinished += 1


class WorkerPool:
    def __init__(self, settings: Settings, database_url: str, listening: socket.socket) -> None:
        # A setting that would make every worker fail should stop the start, with one message.
        tls_context(settings.tls, "tls")
        client_for(settings.upstream)
        tracers.start().close()
        self._settings, self._database_url, self._listening = settings, database_url, listening
        self._children: set[_Child] = set()
        self._membership: Membership | None = None  # None until keys may be claimed
        self._drain_s: float | None = None  # None until `stop`

    async def run(self) -> None:
        with closing(WorkerFiles()) as files:
            metrics.include_workers(files.collect)
            await asyncio.gather(*(self._keep_one(files) for _ in range(self._settings.workers)))

    def is_alive(self) -> bool:
        """Whether any worker is running and not frozen."""
        return any(time.monotonic() - each.heard_at < _FROZEN_AFTER_S for each in self._started())

    async def open(self, membership: Membership) -> None:
        while len(self._started()) < self._settings.workers:
            await asyncio.sleep(_POLL_S)
        self._membership = membership
        await self._broadcast("open", membership)

    async def apply(self, settings: Settings, membership: Membership | None) -> None:
        self._settings, self._membership = settings, membership or self._membership
        self._database_url = settings.database.url or self._database_url
        await self._broadcast("apply", settings, membership)

    async def stop(self, drain_s: float) -> None:
        self._drain_s = drain_s
        self._listening.close()
        await self._broadcast("stop", drain_s)

    def _started(self) -> list[_Child]:
        return [child for child in self._children if child.heard_at]

    async def _broadcast(self, *command: object) -> None:
        """Returns when each worker has carried the command out, or has ended."""
        for child in self._children:
            child.send(*command)
        give_up = time.monotonic() + _COMMAND_TIMEOUT_S
        while any(each.unfinished for each in self._children) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_S)

    async def _keep_one(self, files: WorkerFiles) -> None:
        while self._drain_s is None:
            try:
                await self._run_one(files)
            except OSError as error:  # as when the machine is out of memory, or its disk is full
                log.error("a worker cannot be started", cause=error.strerror)
            if self._drain_s is None:
                await asyncio.sleep(_RESTART_PAUSE_S)

    async def _run_one(self, files: WorkerFiles) -> None:
        environment = await asyncio.to_thread(files.environment)
        if self._drain_s is not None:  # `stop` came meanwhile and closed the listening socket.
            return
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), self._listening.fileno())
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "proxy.app.worker_process", *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                env=environment,
            )
        try:
            await self._direct(ours, process.pid, files)
            status = await process.wait()
        finally:
            await asyncio.to_thread(files.retire, process.pid)
        if self._drain_s is None:
            log.error("a worker ended, and is being replaced", pid=process.pid, exit_status=status)
            metrics.WORKER_RESTARTS.inc()

    async def _direct(self, channel: socket.socket, pid: int, files: WorkerFiles) -> None:
        """Gives a new worker its settings, and then reads its reports until it ends."""
        reader, writer = await asyncio.open_unix_connection(sock=channel)
        child = _Child(writer)
        child.send(self._settings, self._database_url, self._membership)
        if self._drain_s is not None:
            child.send("stop", self._drain_s)
        self._children.add(child)
        try:
            with suppress(ConnectionError):
                while reports := await reader.read(1024):
                    # By its first report, a worker has made the files that hold its metrics. If
                    # they are deleted already, nobody could read them, so it must be replaced.
                    if not child.heard_at and not await asyncio.to_thread(files.hold, pid):
                        break  # A worker drains and exits when its channel closes.
                    child.heard_at = time.monotonic()
                    child.unfinished -= reports.count(DONE)
        finally:
            self._children.remove(child)
            writer.close()
