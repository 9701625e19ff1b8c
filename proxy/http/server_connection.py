"""A caller's connection: one request at a time, and a bound on every wait for the caller."""

import asyncio
import socket
from collections.abc import Callable
from typing import NamedTuple, Protocol

from aiohttp import StreamReader

from proxy.errors import Problem
from proxy.http.internals import READ_BUFFER_BYTES, RequestHead
from proxy.http.meter import METER
from proxy.http.request_reader import RequestReader, answer_head
from proxy.http.sockets import HALF_CLOSE_S, Peer, silence_before_end_s
from proxy.messages import Response

_IDLE_S = 620  # longer than load balancers keep a connection, so that they close it first
_PIECE_BYTES = 256 * 1024  # a caller has one read timeout to take this much
_TIMEOUTS_IN_AN_ANSWER = 4  # and this many times as long for an answer that is held in memory


class BodyBroken(Exception):
    """The request's body is malformed, or its connection ended first."""


class Bounds(NamedTuple):
    header_bytes: int
    read_timeout_s: float


class Owner(Protocol):
    def word(self, problem: Problem) -> Response: ...

    def serve(self, connection: "ServerConnection", head: RequestHead) -> None:
        """Starts on a request, and calls `end_request` when it is over."""

    def forget(self, connection: "ServerConnection") -> None: ...


class ServerConnection(Peer):
    def __init__(self, loop: asyncio.AbstractEventLoop, owner: Owner, bounds: Bounds) -> None:
        super().__init__(loop)
        self.on_lost: Callable[[], object] | None = None  # set while an answer streams
        self.is_serving = self.is_answering = self.is_last_request = False
        self.is_endless = False  # its answer is an event stream or a tunnel
        self.peer, self.scheme = b"unknown", b"http"
        self._refusal: Problem | None = None
        self.waiting_since = self._received_at = loop.time()
        self._owner, self.requests = owner, RequestReader(self, bounds.header_bytes)
        self._patience_s = self._allowed_s = bounds.read_timeout_s
        self._tunnel: StreamReader | None = None
        self._unsent: bytes | memoryview = b""
        self._is_deaf = self._half_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        host = (transport.get_extra_info("peername") or ("unknown",))[0]
        self.peer = str(host).removeprefix("::ffff:").encode()  # IPv4, on a listener for both
        self.scheme = b"https" if transport.get_extra_info("sslcontext") else b"http"
        if self._refusal is not None:
            self.refuse(self._refusal)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.fail_stream(self.requests.body, BodyBroken())
        self.requests.unread = b""
        if not self.is_serving:
            self._owner.forget(self)
            self.requests.forget()
        if self._tunnel is not None and exc is None:
            self._tunnel.feed_eof()
        elif self._tunnel is not None:
            self.fail_stream(self._tunnel, BodyBroken())
        if self.on_lost is not None:
            self.on_lost()

    # Receiving

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        METER.received_bytes += len(data)
        if self._tunnel is not None:
            self._tunnel.feed_data(data)
            return
        self._received_at = self.loop.time()
        self.requests.unread += data
        self._advance()

    def _advance(self) -> None:
        requests = self.requests
        was_skipping = requests.bytes_to_skip
        try:
            if not self.is_serving and (message := requests.read_head()):
                self.is_serving = True
                self._owner.serve(self, message)
            requests.read_body()
        except Problem as problem:
            if not self.is_serving:
                self.refuse(problem)
                return
            self._is_deaf, requests.may_go_on, requests.unread = True, False, b""
            self.fail_stream(requests.body, BodyBroken())
        if self.is_serving:
            if len(requests.unread) > READ_BUFFER_BYTES:
                self.pause_reading()
        elif requests.unread and self._allowed_s != self._patience_s:
            self._wait(self._patience_s)  # a head has begun
        elif was_skipping and not requests.bytes_to_skip:
            self._wait(self._patience_s if requests.unread else _IDLE_S)

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._is_reading:
            return
        if not self.is_serving or len(self.requests.unread) <= READ_BUFFER_BYTES:
            super().resume_reading()

    def eof_received(self) -> bool:
        """True keeps the connection, for a caller that may still await its answer."""
        self._half_closed = (
            self.is_serving
            and self.requests.body.is_eof()
            and not self.is_endless
            and self.scheme == b"http"
            # Once an answer has begun, its next write shows whether the caller is still there.
            and (self.is_answering or self._silence_s() < HALF_CLOSE_S)
        )
        if self._half_closed:
            self._wait(self._patience_s)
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
            self._wait(self._patience_s)
        if self._unsent:
            self._unsent = b"".join((self._unsent, data))
        elif len(data) <= _PIECE_BYTES:
            super().write(data)
        else:
            self._unsent = data
            self._write_piece()

    async def drain(self) -> None:
        """Breaks off a caller that does not read."""
        if self._flushed.is_set() and not self._unsent:
            return
        try:
            async with asyncio.timeout(_TIMEOUTS_IN_AN_ANSWER * self._patience_s):
                while self.is_open and (self._unsent or not self._flushed.is_set()):
                    async with asyncio.timeout(self._patience_s):
                        await self._flushed.wait()
                    self._write_piece()
        except TimeoutError:
            self.break_off()
        finally:
            self._unsent = b""

    def _write_piece(self) -> None:
        """TLS would take all of a large answer at once, and hide how much of it is unsent."""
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
        self.is_serving = self.is_answering = self.is_endless = False
        if not (keep and self.is_open):
            is_whole = requests.may_go_on and requests.body.is_eof() and not requests.unread
            self._end(may_be_sending=not is_whole)
            return
        requests.forget()
        self._wait(self._patience_s if self._half_closed or requests.bytes_to_skip else _IDLE_S)
        self.resume_reading()
        if requests.unread:
            self._advance()
        if self._half_closed and not (self.is_serving and requests.body.is_eof()):
            self.close()

    def refuse_when_made(self, problem: Problem) -> None:
        self._refusal = problem

    def refuse(self, problem: Problem) -> None:
        """The last answer on a connection that has no request to serve."""
        answer = self._owner.word(problem)
        framing = b"Content-Length: %d\r\nConnection: close\r\n" % len(answer.body)
        self.write(answer_head(answer.status, None, answer.headers, framing) + answer.body)
        self._end(may_be_sending=True)

    def drop_if_stalled(self, now: float) -> None:
        if self.transport is None or now < self.waiting_since + self._allowed_s:
            return
        if self.is_serving:
            if self._half_closed and self.on_lost:  # only a write could show that it has left
                self.break_off()
        elif self._is_deaf:
            self.transport.abort()
        elif self.requests.unread:
            self.refuse(Problem("request_timeout", "The request's headers did not arrive in time."))
        else:
            self._end(may_be_sending=False)

    def _end(self, *, may_be_sending: bool) -> None:
        self._is_deaf, self.requests.unread = True, b""
        self.requests.forget()
        self._wait(self._patience_s)
        self.resume_reading()
        # Closing while the caller still sends would reset the connection, answer and all.
        if self._half_closed or not may_be_sending:
            self.close()
        elif self.transport is not None and self.is_open and self.transport.can_write_eof():
            self.transport.write_eof()

    def _wait(self, allowed_s: float) -> None:
        self.waiting_since, self._allowed_s = self.loop.time(), allowed_s
