"""A caller's connection. It serves one request at a time, and limits every wait for the caller.

When a request's head has arrived, the connection hands it to the server and goes on feeding its
body. Pipelined requests stay unread until the server calls `end_request`. Timeouts need no timer:
the connection notes a deadline, and the server calls `drop_if_stalled` now and then.
"""

import asyncio
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from aiohttp import StreamReader

from proxy.admission import Quota
from proxy.errors import Problem
from proxy.http.internals import READ_BUFFER_BYTES, RequestHead
from proxy.http.request_reader import RequestReader, response_head
from proxy.http.sockets import HALF_CLOSE_S, METER, Peer, silence_before_end_s
from proxy.messages import Response

# Longer than load balancers keep an idle connection (Google's keep it 600 s), so that they close it
# first and never send a request on a connection that the proxy is closing.
_IDLE_S = 620
# A caller has one read timeout to take each piece of a response, and four for all of a response
# that is held in memory. Both numbers are arbitrary.
_PIECE_BYTES = 256 * 1024
_TIMEOUTS_PER_RESPONSE = 4


class BodyBroken(Exception):
    """The request's body is malformed, or its connection ended first."""


class Bounds(NamedTuple):
    header_bytes: int
    read_timeout_s: float
    buffered: Quota = Quota(math.inf)  # Large heads count against it.


class _Server(Protocol):
    error_response: Callable[[Problem], Response]

    def serve(self, connection: "ServerConnection", head: RequestHead, is_pipelined: bool) -> None:
        """Starts on a request, and calls `end_request` when it is over."""

    def forget(self, connection: "ServerConnection") -> None: ...


class ServerConnection(Peer):
    def __init__(self, loop: asyncio.AbstractEventLoop, server: _Server, bounds: Bounds) -> None:
        super().__init__(loop)
        self.on_lost: Callable[[], object] | None = None  # set while a response streams
        self.is_serving = self.is_responding = self.is_last_request = False
        self.is_endless = False  # its response is an event stream or a tunnel
        self.peer, self.scheme = b"unknown", b"http"
        self.rejection: Problem | None = None  # sent as soon as the connection is made
        self._received_at = loop.time()
        self._server = server
        self.requests = RequestReader(self, bounds.header_bytes, bounds.buffered)
        self._timeout_s = bounds.read_timeout_s
        # When the present wait for the caller ends. None means that the connection is between
        # requests, and then the wait ends `_IDLE_S` after `_idle_since`.
        self._deadline: float | None = self._received_at + self._timeout_s
        self._idle_since = self._received_at
        self._tunnel: StreamReader | None = None
        self._unsent: bytes | memoryview = b""
        self._discards_input = self._half_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        host = (transport.get_extra_info("peername") or ("unknown",))[0]
        self.peer = str(host).removeprefix("::ffff:").encode()  # IPv4, on a listener for both
        self.scheme = b"https" if transport.get_extra_info("sslcontext") else b"http"
        if self.rejection is not None:
            self._reject(self.rejection)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.fail_stream(self.requests.body, BodyBroken())
        self.requests.unread = b""
        if not self.is_serving:
            self._server.forget(self)
            self.requests.forget()
        if self._tunnel is not None and exc is None:
            self._tunnel.feed_eof()
        elif self._tunnel is not None:
            self.fail_stream(self._tunnel, BodyBroken())
        if self.on_lost is not None:
            self.on_lost()

    # Receiving

    def data_received(self, data: bytes) -> None:
        """Reads as far as it can. With no new `data`, it goes on with what is buffered."""
        if self._discards_input:
            return
        METER.received_bytes += len(data)
        if self._tunnel is not None:
            self._tunnel.feed_data(data)
            return
        requests = self.requests
        if data:
            self._received_at = self.loop.time()
            requests.unread += data
        was_skipping, head = requests.bytes_to_skip, None
        try:
            if not self.is_serving and (head := requests.read_head()):
                self.is_serving = True
            if requests.unread:
                requests.read_body()
        except Problem as problem:
            if not self.is_serving:
                self._reject(problem)
                return
            self._discards_input, requests.may_go_on, requests.unread = True, False, b""
            self.fail_stream(requests.body, BodyBroken())
        if self.is_serving:
            if len(requests.unread) > READ_BUFFER_BYTES:
                self.pause_reading()
            if head:
                self._server.serve(self, head, is_pipelined=not data)
            return
        if was_skipping and not requests.bytes_to_skip:
            self._deadline, self._idle_since = None, self.loop.time()
        if requests.unread and self._deadline is None:
            self._start_timeout()  # a head has begun

    def resume_reading(self, resume_parser: bool = True) -> None:
        """Pipelined requests that wait their turn must not fill the memory."""
        if not self.is_serving or len(self.requests.unread) <= READ_BUFFER_BYTES:
            super().resume_reading()

    def eof_received(self) -> bool:
        """True keeps the connection, for a caller that may still await its response."""
        self._half_closed = (
            self.is_serving
            and self.requests.body.is_eof()
            and not self.is_endless
            and self.scheme == b"http"
            # Once a response has begun, its next write shows whether the caller is still there.
            and (self.is_responding or self._silence_s() < HALF_CLOSE_S)
        )
        if self._half_closed:
            self._start_timeout()
        return self._half_closed

    def _silence_s(self) -> float:
        assert self.transport
        exact_s = silence_before_end_s(self.transport.get_extra_info("socket"))
        return self.loop.time() - self._received_at if exact_s is None else exact_s

    def become_tunnel(self) -> StreamReader:
        """All that the caller sends from now on."""
        self._tunnel, self.is_endless = self.new_stream(), True
        self._tunnel.feed_data(self.requests.unread)
        self.requests.unread = b""
        if self._half_closed:
            self._tunnel.feed_eof()
        return self._tunnel

    # Sending

    def write(self, data: bytes | memoryview) -> None:
        """Follow it with `drain`, which sends all but the first piece."""
        if self._half_closed:
            self._start_timeout()
        if self._unsent:
            self._unsent = b"".join((self._unsent, data))
        elif len(data) <= _PIECE_BYTES:
            super().write(data)
        else:
            self._unsent = data
            self._write_piece()

    @property
    def is_flushed(self) -> bool:
        return self._flushed.is_set() and not self._unsent

    async def drain(self) -> None:
        """Waits until all is sent. Resets the connection if the caller reads too slowly."""
        if self.is_flushed:
            return
        try:
            async with asyncio.timeout(_TIMEOUTS_PER_RESPONSE * self._timeout_s):
                while self.is_open and not self.is_flushed:
                    async with asyncio.timeout(self._timeout_s):
                        await self._flushed.wait()
                    self._write_piece()
        except TimeoutError:
            self.break_off()
        finally:
            self._unsent = b""

    def _write_piece(self) -> None:
        """In pieces, because TLS would take it all at once and hide how much is unsent."""
        unsent = memoryview(self._unsent)
        self._unsent = unsent[_PIECE_BYTES:] or b""
        super().write(unsent[:_PIECE_BYTES])

    # Between requests

    @property
    def may_be_kept(self) -> bool:
        requests = self.requests
        is_spent = self._half_closed and not requests.unread
        return requests.may_go_on and not (self.is_last_request or is_spent)

    def end_request(self, *, keep: bool) -> None:
        requests = self.requests
        self.on_lost = None
        self.is_serving = self.is_responding = self.is_endless = False
        if not (keep and self.may_be_kept and self.is_open):
            is_whole = requests.may_go_on and requests.body.is_eof() and not requests.unread
            self._end(may_be_sending=not is_whole)
            return
        requests.forget()
        self._deadline, self._idle_since = None, self.loop.time()
        if self._half_closed or requests.bytes_to_skip:
            self._start_timeout()
        if not self._is_reading:
            self.resume_reading()
        if requests.unread:
            self.data_received(b"")
        if self._half_closed and not (self.is_serving and requests.body.is_eof()):
            self.close()

    def _reject(self, problem: Problem) -> None:
        """Sends an error and ends the connection, when there is no request to serve."""
        response = self._server.error_response(problem)
        framing = b"Content-Length: %d\r\nConnection: close\r\n" % len(response.body)
        self.write(response_head(response.status, None, response.headers, framing) + response.body)
        self._end(may_be_sending=True)

    def drop_if_stalled(self, now: float) -> None:
        if self.transport is None or now < (self._deadline or self._idle_since + _IDLE_S):
            return
        if self.is_serving:
            if self._half_closed and self.on_lost:  # it may have left, and nothing would tell
                self.break_off()
        elif self._discards_input:
            self.transport.abort()
        elif self.requests.unread:
            detail = "The request's headers did not arrive in time."
            self._reject(Problem("request_timeout", detail))
        else:
            self._end(may_be_sending=False)

    def _end(self, *, may_be_sending: bool) -> None:
        self._discards_input, self.requests.unread = True, b""
        self.requests.forget()
        self._start_timeout()
        self.resume_reading()
        # Closing while the caller still sends would reset the connection and lose the response.
        if self._half_closed or not may_be_sending:
            self.close()
        elif self.transport is not None and self.is_open and self.transport.can_write_eof():
            self.transport.write_eof()

    def _start_timeout(self) -> None:
        self._deadline = self.loop.time() + self._timeout_s
