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
from collections import deque
from contextlib import closing, suppress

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
_COMMAND_TIMEOUT_S = 30  # Arbitrary. A frozen worker still carries the command out when it resumes.


class _Channel:
    """The pool's end of the socket pair to one worker."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.heard_at = time.monotonic()
        self._writer = writer
        self._pending: deque[asyncio.Future[bool]] = deque()
        self._listening = asyncio.create_task(self._listen(reader))

    def send(self, *command: object) -> asyncio.Future[bool]:
        """The result is True once the worker has carried it out, or False if it ends first."""
        done: asyncio.Future[bool] = asyncio.Future()
        if self._writer.is_closing():
            done.set_result(False)
        else:
            data = pickle.dumps(command)
            self._writer.write(len(data).to_bytes(4) + data)
            self._pending.append(done)
        return done

    def close(self) -> None:
        self._writer.close()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError), closing(self):
            while message := await reader.read(1):
                self.heard_at = time.monotonic()
                if message == DONE:
                    self._pending.popleft().set_result(True)
        for done in self._pending:
            done.set_result(False)


class WorkerPool:
    def __init__(self, settings: Settings, database_url: str, listening: socket.socket) -> None:
        # A setting that would make every worker fail should stop the start, with one message.
        tls_context(settings.tls, "tls")
        client_for(settings.upstream)
        tracers.start().close()
        self._settings, self._database_url, self._listening = settings, database_url, listening
        self._channels: set[_Channel] = set()
        self._serving: set[_Channel] = set()
        self._all_started = asyncio.Event()
        self._membership: Membership | None = None  # None until keys may be claimed
        self._drain_s: float | None = None

    async def run(self) -> None:
        with closing(WorkerFiles()) as files:
            metrics.include_workers(files.collect)
            await asyncio.gather(*(self._keep_one(files) for _ in range(self._settings.workers)))

    def is_alive(self) -> bool:
        """Whether any worker is running and not frozen."""
        return any(time.monotonic() - each.heard_at < _FROZEN_AFTER_S for each in self._serving)

    async def open(self, membership: Membership) -> None:
        await self._all_started.wait()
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

    async def _broadcast(self, *command: object) -> None:
        if results := [channel.send(*command) for channel in self._channels]:
            await asyncio.wait(results, timeout=_COMMAND_TIMEOUT_S)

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
        if self._drain_s is not None:  # `stop` came meanwhile and closed the listening socket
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
        started = channel.send(self._settings, self._database_url, self._membership)
        if self._drain_s is not None:
            channel.send("stop", self._drain_s)
        self._channels.add(channel)
        try:
            if await asyncio.shield(started):
                if await asyncio.to_thread(files.hold, process.pid):
                    self._serving.add(channel)
                    if len(self._serving) == self._settings.workers:
                        self._all_started.set()
                else:
                    channel.send("stop", self._settings.drain)  # nobody could read its metrics
            return process.pid, await process.wait()
        finally:
            self._serving.discard(channel)
            self._channels.remove(channel)
            channel.close()
            await asyncio.to_thread(files.retire, process.pid)
