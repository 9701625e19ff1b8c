"""The listener for callers: it hands each of their requests to a task."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable

from proxy.errors import Problem
from proxy.http.acceptor import Acceptor
from proxy.http.internals import RequestHead
from proxy.http.limiter import ConnectionLimiter
from proxy.http.request import IncomingRequest
from proxy.http.server_connection import Bounds, ServerConnection
from proxy.messages import Response
from proxy.telemetry.logs import describe, log

BACKLOG = 4096

_MAX_SPARE_TASKS = 256


class Server:
    def __init__(
        self,
        handle: Callable[[IncomingRequest], Awaitable[None]],
        word: Callable[[Problem], Response],
        bounds: Bounds,
        max_connections: int,
    ) -> None:
        """`word` gives the answer for a refusal that never reaches `handle`."""
        self._handle, self._word, self._bounds = handle, word, bounds
        self._loop = asyncio.get_running_loop()
        self._acceptor: Acceptor | None = None
        self._lobby = ConnectionLimiter(
            lambda: ServerConnection(self._loop, self, bounds), max_connections
        )
        # Streams may last for ever, so they leave a quarter of the room to other requests.
        self._max_streams = max_connections * 3 // 4
        self._serving: set[ServerConnection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._spare_tasks: list[asyncio.Future[IncomingRequest]] = []  # each awaits its next caller

    async def start(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        handshake_s = self._bounds.read_timeout_s
        self._acceptor = Acceptor(listening, lambda new: self._lobby.take(new, tls, handshake_s))

    async def keep_dropping_stalled(self) -> None:
        while True:
            await asyncio.sleep(min(self._bounds.read_timeout_s / 4, 1))
            now = self._loop.time()
            for connection in (*self._lobby.admitted, *self._lobby.refused):
                connection.drop_if_stalled(now)

    def stop_accepting(self) -> None:
        """From now on, each answer is the last on its connection."""
        if self._acceptor is not None:
            self._acceptor.close()
        for connection in self._lobby.admitted:
            connection.is_last_request = True

    @property
    def is_busy(self) -> bool:
        """WebSockets and event streams do not count: they would never end."""
        return any(not connection.is_endless for connection in self._serving)

    def close(self) -> None:
        self._lobby.close()

    # For its connections

    def word(self, problem: Problem) -> Response:
        return self._word(problem)

    def forget(self, connection: ServerConnection) -> None:
        self._lobby.forget(connection)

    def serve(self, connection: ServerConnection, head: RequestHead) -> None:
        caller = IncomingRequest(head, connection, len(self._serving) < self._max_streams)
        self._serving.add(connection)
        self._lobby.idle.pop(connection, None)
        if self._spare_tasks:
            self._spare_tasks.pop().set_result(caller)
        else:
            task = self._loop.create_task(self._keep_serving(caller))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)

    async def _keep_serving(self, caller: IncomingRequest) -> None:
        """Waking a task is much cheaper than making one."""
        while True:
            connection = caller.connection
            try:
                await self._handle(caller)
            except Exception as error:
                log.error("a request failed unexpectedly", error=describe(error))
                connection.break_off()
            finally:
                self._serving.remove(connection)
            if connection.transport is None:
                self._lobby.forget(connection)  # only now: its request held files too
            else:
                self._lobby.idle[connection] = None
            connection.end_request(keep=caller.keeps_connection and connection.may_be_kept)
            del caller, connection  # a spare task holds nothing of a request
            if len(self._spare_tasks) >= _MAX_SPARE_TASKS:
                return
            self._spare_tasks.append(self._loop.create_future())
            caller = await self._spare_tasks[-1]
