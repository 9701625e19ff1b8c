"""The listener for callers. It limits their connections, and runs a handler for each request.

An open connection is in one of three states:

- Busy: it has a request that is being served.
- Idle: it is between requests, or in its TLS handshake. At the limit, the one that has been idle
  longest is closed to make room, so that silent connections cannot lock callers out.
- Rejected: it arrived at the limit when none was idle. It gets a 503, and stays open for a short
  while so that the caller can read it.
"""

import asyncio
import errno
import socket
import ssl
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from proxy.background import Job
from proxy.errors import Overloaded, Problem
from proxy.http.internals import READ_BUFFER_BYTES, RequestHead
from proxy.http.request import IncomingRequest, Work
from proxy.http.server_connection import Bounds, ServerConnection
from proxy.http.sockets import HALF_CLOSE_S, silence_before_end_s
from proxy.messages import Response
from proxy.telemetry.logs import describe, log

BACKLOG = 4096  # Linux's default for net.core.somaxconn, which caps it anyway

_MAX_SPARE_TASKS = 256  # Arbitrary. Any more requests at once get a new task each.
# The requests that are admitted or shed in one turn of the loop. By `scripts/bench flood`, more
# leave too little time for those that are running, and fewer too little for refusing the rest.
_STARTED_PER_TURN = 512
# While more than this many wait, a new connection is cheaper to leave in the kernel's queue.
_MAX_ARRIVED = 2 * _STARTED_PER_TURN

_Queue = OrderedDict[ServerConnection, None]  # oldest first


class Server:
    def __init__(
        self,
        handle: Callable[[IncomingRequest], Work],
        error_response: Callable[[Problem], Response],
        bounds: Bounds,
        max_connections: int,
    ) -> None:
        """`handle` returns the work to await, or None if it has already responded.

        `error_response` renders the errors that arise before there is a request to handle.
        """
        self.error_response = error_response
        self.timeout_job = Job(self._drop_stalled, every_s=min(bounds.read_timeout_s / 4, 1))
        self._handle, self._bounds, self._max_connections = handle, bounds, max_connections
        # Streams may last for ever, so they leave a quarter of the connections to other requests.
        self._max_streams = max_connections * 3 // 4
        # Closing or rejecting a connection takes a few turns of the loop, and holds a file until
        # then. This bounds how many such connections there are beyond the limit.
        self._max_surplus, self._surplus = max(max_connections // 8, 4), 0
        self._loop = asyncio.get_running_loop()
        self._acceptor: Acceptor | None = None
        self._tls: ssl.SSLContext | None = None
        self._admitted: set[ServerConnection] = set()  # all that count towards the limit
        self._busy: set[ServerConnection] = set()
        self._idle: _Queue = OrderedDict()
        self._rejected: _Queue = OrderedDict()
        self._opening: dict[ServerConnection, asyncio.Task[None]] = {}
        self._started = 0  # requests, in this turn of the loop
        self._arrived: deque[IncomingRequest] = deque()  # those that wait for a later turn
        self._tasks: set[asyncio.Task[None]] = set()
        self._spare_tasks: list[asyncio.Future[tuple[IncomingRequest, Awaitable[None]]]] = []

    async def start(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._tls, self._acceptor = tls, Acceptor(listening, self._admit)

    def stop_accepting(self) -> None:
        """From now on, each response is the last on its connection."""
        if self._acceptor is not None:
            self._acceptor.close()
        for connection in self._admitted:
            connection.is_last_request = True

    @property
    def is_busy(self) -> bool:
        """WebSockets and event streams do not count, because they may never end."""
        return any(not connection.is_endless for connection in self._busy)

    def close(self) -> None:
        for opening in self._opening.values():
            opening.cancel()
        for connection in (*self._admitted, *self._rejected):
            if connection.is_serving:
                connection.break_off()
            else:
                connection.close()

    # Connections

    def _admit(self, accepted: socket.socket) -> bool:
        """Returns False when no more should be accepted in this turn of the loop."""
        if (silence_before_end_s(accepted) or 0) >= HALF_CLOSE_S:
            accepted.close()  # the caller gave up while it waited in the kernel's queue
            return True
        with suppress(OSError):  # Some systems refuse this if the caller has gone already.
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection = ServerConnection(self._loop, self, self._bounds)
        is_full = len(self._admitted) >= self._max_connections
        if not is_full or self._close_oldest(self._idle):
            self._admitted.add(connection)
        else:
            connection.rejection = Overloaded("connections")
        self._opening[connection] = self._loop.create_task(self._open(connection, accepted))
        self._surplus = (self._surplus + 1) % self._max_surplus if is_full else 0
        return (not is_full or self._surplus > 0) and len(self._arrived) < _MAX_ARRIVED

    async def _open(self, connection: ServerConnection, accepted: socket.socket) -> None:
        tls = self._tls
        try:
            if tls:
                self._enqueue(connection)
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=tls,
                ssl_handshake_timeout=self._bounds.read_timeout_s if tls else None,
            )
            await asyncio.sleep(0)  # read it once first, since its request may be here already
            if not tls and connection.transport is not None and not connection.is_serving:
                self._enqueue(connection)
        except OSError:
            self.forget(connection)
        finally:
            del self._opening[connection]

    def _enqueue(self, connection: ServerConnection) -> None:
        if connection.rejection and len(self._rejected) >= self._max_surplus:
            self._close_oldest(self._rejected)
        (self._rejected if connection.rejection else self._idle)[connection] = None

    def _close_oldest(self, queue: _Queue) -> bool:
        if not queue:
            return False
        connection, _ = queue.popitem(last=False)
        self._admitted.discard(connection)
        if connection.transport is not None:
            connection.transport.abort()
        elif opening := self._opening.get(connection):
            opening.cancel()
        return True

    def forget(self, connection: ServerConnection) -> None:
        self._admitted.discard(connection)
        self._idle.pop(connection, None)
        self._rejected.pop(connection, None)

    async def _drop_stalled(self) -> None:
        """One sweep for all connections is cheaper than a timer for each request."""
        now = self._loop.time()
        for connection in (*self._admitted, *self._rejected):
            connection.drop_if_stalled(now)

    # Requests

    def serve(self, connection: ServerConnection, head: RequestHead, is_pipelined: bool) -> None:
        """Starts only so many in a turn, so that a flood cannot starve the running requests."""
        may_stream = len(self._busy) < self._max_streams
        request = IncomingRequest(head, connection, may_stream, self._assign)
        self._busy.add(connection)
        self._idle.pop(connection, None)
        if not (self._started or self._arrived):
            self._loop.call_soon(self._begin_turn)
        # A large body does not wait, because it would hold memory that nothing has counted yet.
        is_excess = self._started >= _STARTED_PER_TURN
        if is_pipelined or (is_excess and (request.declared_length or 0) <= READ_BUFFER_BYTES):
            self._arrived.append(request)
        else:
            self._start(request)

    def _begin_turn(self) -> None:
        self._started, arrived = 0, self._arrived
        if arrived:
            self._loop.call_soon(self._begin_turn)
        for _ in range(min(len(arrived), _STARTED_PER_TURN)):
            self._start(arrived.popleft())

    def _start(self, request: IncomingRequest) -> None:
        self._started += 1
        try:
            work = self._handle(request)
        except Exception as error:
            _fail(request, error, is_running=True)
            work = None
        self._assign(request, work)

    def _assign(self, request: IncomingRequest, work: Work) -> None:
        request.work = work
        if work is None:
            self._end(request)
        elif self._spare_tasks:
            self._spare_tasks.pop().set_result((request, work))
        else:
            task = self._loop.create_task(self._keep_serving(request, work))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)

    async def _keep_serving(self, request: IncomingRequest, work: Awaitable[None]) -> None:
        """Serves one request after another, since waking a task is cheaper than making one."""
        while True:
            try:
                await work
            except Exception as error:
                _fail(request, error, is_running=request.work is work)
            if request.work is work:
                self._assign(request, None)
            del request, work  # so that a waiting task keeps no body in memory
            if len(self._spare_tasks) >= _MAX_SPARE_TASKS:
                return
            self._spare_tasks.append(self._loop.create_future())
            request, work = await self._spare_tasks[-1]

    def _end(self, request: IncomingRequest) -> None:
        connection = request.connection
        self._busy.remove(connection)
        if connection.transport is None:
            # It has counted until now, because its request held sockets to the backend.
            self.forget(connection)
        else:
            self._idle[connection] = None
        connection.end_request(keep=request.keeps_connection)


def _fail(request: IncomingRequest, error: Exception, *, is_running: bool) -> None:
    log.error("a request failed unexpectedly", error=describe(error))
    if is_running:  # Otherwise its connection may be serving another request by now.
        request.connection.break_off()


# A batch grows with the length of the loop's last turn. A busy worker thus keeps up, while idle
# workers on one socket take small batches and share a burst. The rate is roughly what a worker can
# refuse, so that a flood does not overflow the kernel's queue. The two bounds are arbitrary.
_MIN_BATCH, _MAX_BATCH, _BATCH_PER_SECOND = 2, 1024, 20_000
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_PAUSE_S = 0.05  # after running out of resources; arbitrary


class Acceptor:
    """Takes connections off a listening socket, in batches.

    uvloop's own server takes one for each turn of the loop. When turns are long, new callers would
    wait in the kernel until they give up.
    """

    def __init__(self, listening: socket.socket, take: Callable[[socket.socket], bool]) -> None:
        """`take` owns each new socket, and returns False to end the batch."""
        self._listening, self._take = listening, take
        self._loop = asyncio.get_running_loop()
        self._backlogged_at: float | None = None
        self._resuming: asyncio.TimerHandle | None = None
        self._has_warned = False
        listening.setblocking(False)
        self._listen()

    def close(self) -> None:
        if self._resuming is not None:
            self._resuming.cancel()
        if self._listening.fileno() >= 0:
            self._loop.remove_reader(self._listening.fileno())
            self._listening.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listening.fileno(), self._accept_batch)

    def _accept_batch(self) -> None:
        turn_s = time.monotonic() - self._backlogged_at if self._backlogged_at else 0
        for _ in range(min(_MIN_BATCH + int(turn_s * _BATCH_PER_SECOND), _MAX_BATCH)):
            try:
                accepted, _ = self._listening.accept()
            except BlockingIOError:
                self._backlogged_at, self._has_warned = None, False
                return
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    self._pause(error)
                    return
                continue  # that one connection has failed already
            if not self._take(accepted):
                break
        self._backlogged_at = time.monotonic()

    def _pause(self, error: OSError) -> None:
        """The socket stays readable, so trying again at once would spin."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("new connections have to wait", cause=error.strerror)
        self._loop.remove_reader(self._listening.fileno())
        self._resuming = self._loop.call_later(_PAUSE_S, self._listen)
