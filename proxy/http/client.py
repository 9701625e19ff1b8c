"""A pool of connections to one server.

`Client.send` takes the most recently used idle connection, or opens one, and writes the request
once. It never retries, because the server may have acted on a request whose response was lost.
Closing the `Exchange` returns the connection to the pool, if the response was read to its end.
"""

import asyncio
import os
import re
import ssl
import time
from collections import deque
from contextlib import closing
from functools import cache, partial

from yarl import URL

from proxy.errors import NoResponse, NotSent, ResponseLost
from proxy.http.client_connection import ClientConnection, Head
from proxy.messages import OutboundRequest, Response, joined, serialize


class Exchange:
    """One request's use of a connection. Closing it twice, or late, harms no later request."""

    def __init__(
        self, pool: "Client", connection: ClientConnection, head: asyncio.Future[Head]
    ) -> None:
        self._pool: Client | None = pool
        self.connection = connection
        self.head = head
        self.request_sent = True  # False while a streamed body is still on its way

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is None:
            return
        if self.request_sent:
            pool.release(self.connection)
        else:
            self.connection.abort()


class Client:
    def __init__(
        self,
        url: str,
        *,
        connect_timeout_s: float = 5,
        keepalive_s: float = 1,
        tls: ssl.SSLContext | None = None,
        rewrites_host: bool = False,
    ) -> None:
        """`url` is http, https or unix. A path at the end of the first two precedes each target."""
        self.rewrites_host = rewrites_host  # a caller's own `Host` is not passed on
        self._loop = asyncio.get_running_loop()
        self._connect_timeout_s, self._keepalive_s = connect_timeout_s, keepalive_s
        self._idle: deque[ClientConnection] = deque()
        self._pruning: asyncio.TimerHandle | None = None
        protocol = partial(ClientConnection, self._loop)
        if url.startswith("unix:"):
            self.host, self.prefix = b"localhost", ""
            path = url.removeprefix("unix:")
            self._open = partial(self._loop.create_unix_connection, protocol, path)
        else:
            parts = URL(url, encoded=True)
            self.host = (URL(url).host_port_subcomponent or "").encode()
            self.prefix = parts.raw_path_qs.removesuffix("/")
            tls = (tls or _system_trust()) if parts.scheme == "https" else None
            self._open = partial(
                self._loop.create_connection,
                protocol,
                parts.raw_host or "",
                parts.port or 0,
                ssl=tls,
            )

    async def send(
        self,
        request: bytes,
        *,
        not_after: float | None = None,
        head_only: bool = False,
        may_upgrade: bool = False,
        may_reuse: bool = True,
    ) -> Exchange:
        """Write a request, once. If this raises NotSent, or is cancelled, nothing was written."""
        while may_reuse and self._idle:
            connection = self._idle.pop()
            # The server may be about to close an older connection, which would lose the response.
            if connection.is_open and time.monotonic() - connection.idle_since < self._keepalive_s:
                break
            connection.close()
        else:
            connection = await self.connect()
        # The real clock, not the loop's: the process may have been frozen since the loop last ran.
        if not_after is not None and time.monotonic() >= not_after:
            connection.close()
            raise NotSent("the deadline passed first")
        if not connection.is_open:
            raise NotSent("the backend closed the connection at once")
        head = connection.send(request, head_only=head_only, may_upgrade=may_upgrade)
        return Exchange(self, connection, head)

    async def connect(self) -> ClientConnection:
        try:
            async with asyncio.timeout(self._connect_timeout_s):
                _, connection = await self._open()
        except TimeoutError:
            raise NotSent("connecting timed out") from None
        except OSError as error:
            raise NotSent(_reason(error)) from None
        return connection

    def release(self, connection: ClientConnection) -> None:
        if not (connection.finish() and self._keepalive_s):
            connection.close()
            return
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._pruning is None:
            self._prune()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _prune(self) -> None:
        """Closes expired connections. The timer runs at most 20 times a second."""
        stale_before = time.monotonic() - self._keepalive_s
        while self._idle and self._idle[0].idle_since <= stale_before:
            self._idle.popleft().close()
        self._pruning = None
        if self._idle:
            due_s = self._idle[0].idle_since - stale_before
            self._pruning = self._loop.call_later(max(due_s, 0.05), self._prune)


def _reason(error: OSError) -> str:
    if isinstance(error, ssl.SSLError) or not error.errno or error.errno < 0:
        return str(error) or type(error).__name__
    return os.strerror(error.errno)


_system_trust = cache(ssl.create_default_context)


_WORD = re.compile(r"[!-~]+")
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_BREAK = re.compile(rb"[\r\n\0]")


class OutboundClient:
    """The proxy's own requests, each of which is safe to repeat. No redirect is followed."""

    def __init__(self, backend: Client | None = None) -> None:
        self._backend = backend
        self._others: dict[str, Client] = {}  # by origin; only the configuration names them

    async def fetch(self, request: OutboundRequest) -> Response:
        """Raises NoResponse."""
        client, target = self._address(request)
        headers, body = request.headers, request.body
        if not (_WORD.fullmatch(request.method) and _WORD.fullmatch(target)):
            raise NotSent("its target is not printable ASCII")
        if any(not _NAME.fullmatch(name) or _BREAK.search(value) for name, value in headers):
            raise NotSent("one of its headers is malformed")
        if not joined(headers, b"host"):
            headers = [(b"Host", client.host), *headers]
        if body is not None or request.method in ("POST", "PUT", "PATCH"):
            headers = [*headers, (b"Content-Length", b"%d" % len(body or b""))]
        line = f"{request.method} {target} HTTP/1.1\r\n".encode()
        data = b"%b%b\r\n%b" % (line, serialize(headers), body or b"")
        try:
            async with asyncio.timeout(request.timeout_s):
                head_only = request.method == "HEAD"
                with closing(await _send_with_retry(client, data, head_only)) as exchange:
                    head, limit = await exchange.head, request.max_response_bytes
                    content = bytearray(head.start)
                    while len(content) <= limit and (piece := await head.body.readany()):
                        content += piece
        except TimeoutError:
            raise NoResponse(f"no answer in {request.timeout_s:g} s") from None
        if request.needs_body and len(content) > limit:
            raise NoResponse(f"the response is over {limit / 2**20:g} MiB")
        return Response(head.status, head.headers, bytes(content), head.reason)

    def close(self) -> None:
        for client in self._others.values():
            client.close()

    def _address(self, request: OutboundRequest) -> tuple[Client, str]:
        if request.url is None:
            assert self._backend
            return self._backend, self._backend.prefix + request.target
        url = URL(request.url, encoded=True)
        if (origin := str(url.origin())) not in self._others:
            self._others[origin] = Client(origin)
        start = url.raw_path_qs.removesuffix("/") if request.target else url.raw_path_qs
        return self._others[origin], start + request.target


async def _send_with_retry(client: Client, data: bytes, head_only: bool) -> Exchange:
    """A server may close an idle connection just as it is used. Then a new one is tried."""
    exchange = await client.send(data, head_only=head_only)
    if not exchange.connection.idle_since:
        return exchange
    try:
        await exchange.head
    except BaseException as error:
        exchange.close()
        if not isinstance(error, ResponseLost):
            raise
        return await client.send(data, head_only=head_only, may_reuse=False)
    return exchange
