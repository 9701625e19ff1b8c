"""One connection to the backend, or to another server.

aiohttp's ClientSession is not used. It resends, follows redirects, rewrites targets and headers,
and takes a reset for the end of a response with no length. Here a request is bytes that are written
once, so "not sent" simply means that `write` was never called.
"""

import asyncio
import os
import re
from contextlib import suppress
from functools import lru_cache

from aiohttp import EMPTY_PAYLOAD, StreamReader
from msgspec import Struct

from proxy.errors import ResponseLost
from proxy.http.internals import READ_BUFFER_BYTES, ChunkParser, Malformed
from proxy.http.sockets import METER, Peer, after_empty_line
from proxy.messages import HOP_BY_HOP, Headers, tokens

# Arbitrary, and generous because the backend has already acted when it applies.
MAX_HEAD_BYTES = 2 * 1024 * 1024

_ONE_WRITE_BYTES = 16 * 1024  # Linux's default send buffer, which a new socket takes at once
_UNASKED = "the backend sent more than its response"


class Head(Struct):
    """A response's head, and the way to its body."""

    status: int
    reason: bytes
    headers: Headers  # end-to-end only
    length: int | None  # of the body, if the backend said
    is_chunked: bool
    is_last: bool  # on its connection
    start: bytes = b""  # of the body: all of it if it came whole with the head, or else nothing
    # The rest of the body. It raises ResponseLost. After a 101, it is the tunnel.
    body: StreamReader = EMPTY_PAYLOAD


class ClientConnection(Peer):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.idle_since = 0.0
        self._head: asyncio.Future[Head] | None = None  # None while no response is awaited
        self._partial_head = b""
        self._body: StreamReader | None = None
        # With neither of these, the body ends with the connection.
        self._bytes_left: int | None = None
        self._chunks: ChunkParser | None = None
        self._head_only = self._may_upgrade = self._is_last = self._is_tunnel = False
        self._spare_descriptor: int | None = None

    def send(self, request: bytes, *, head_only: bool, may_upgrade: bool) -> asyncio.Future[Head]:
        self._head_only, self._may_upgrade = head_only, may_upgrade
        self._head = head = self.loop.create_future()
        if len(request) > _ONE_WRITE_BYTES:
            self.expect_early_response()
        self.write(request)
        return head

    def expect_early_response(self) -> None:
        """A backend may reject a long request and close before it has read it all.

        The next write then fails, and the loop closes the socket with the response unread. So this
        keeps a second descriptor, from which `connection_lost` can still read the response.
        """
        transport = self.transport
        if transport is None or not self.is_open or transport.get_extra_info("sslcontext"):
            return
        if self._spare_descriptor is None:
            with suppress(OSError):
                self._spare_descriptor = os.dup(transport.get_extra_info("socket").fileno())

    def finish(self) -> bool:
        """Ends the exchange. True if the connection is clean and can be used again."""
        if self._body is None or not self._body.is_eof() or not self._flushed.is_set():
            self.abort()
            return False
        self._head = self._body = self._bytes_left = self._chunks = None
        if self._is_last:
            self.close()
        return self.is_open

    def abort(self, why: str = "the exchange was abandoned") -> None:
        self._fail(why)
        self.break_off()

    def data_received(self, data: bytes) -> None:
        """Bytes past a response's end close the connection, or the next caller would get them."""
        METER.received_bytes += len(data)
        try:
            if self._head is None:
                raise ResponseLost(_UNASKED)
            while data and self._body is None:
                data = self._read_head(data)
            if data and self._body is not None:
                self._read_body(self._body, data)
        except ResponseLost as error:
            self.abort(str(error))
        except Malformed:
            self.abort("the response's chunks are malformed")

    def _read_head(self, data: bytes) -> bytes:
        """Returns what is still to be read."""
        searched = len(self._partial_head)
        data, self._partial_head = (self._partial_head + data).lstrip(b"\r\n"), b""
        end = after_empty_line(data, searched)
        if (end or len(data)) > MAX_HEAD_BYTES:
            raise ResponseLost("the response's headers are too large")
        if not end:
            if not b"HTTP/".startswith(data[:5]):
                raise ResponseLost("the response is not valid HTTP")
            self._partial_head = data
            return b""
        head, rest = parse_head(data[:end]), data[end:]
        status, length, self._is_last = head.status, head.length, head.is_last
        if status < 200 and status != 101:
            return rest  # an interim response is dropped
        if status == 101:
            if not self._may_upgrade:
                raise ResponseLost("the backend switched protocols unasked")
            head.body, head.length, self._is_tunnel = self.new_stream(), None, True
        elif self._head_only or status in (204, 304):
            # A faulty backend sends the body all the same, perhaps during the next exchange.
            self._is_last |= self._head_only or head.is_chunked or bool(length)
            if length is not None and status != 204:  # the length that a GET would have
                head.headers.append((b"Content-Length", b"%d" % length))
            head.length = None
        elif head.is_chunked:
            self._chunks = ChunkParser(self)
            head.body = self._chunks.body
        elif length is not None and length <= len(rest):
            head.start, rest = rest[:length], rest[length:]
        else:
            head.body, self._bytes_left = self.new_stream(), length
        self._body = head.body
        if self._head is not None and not self._head.done():
            self._head.set_result(head)
        return rest

    def _read_body(self, body: StreamReader, data: bytes) -> None:
        if body.is_eof():
            raise ResponseLost(_UNASKED)
        if self._chunks is not None:
            if not self._chunks.feed(data):
                raise ResponseLost(_UNASKED)
        elif self._bytes_left is None:
            body.feed_data(data)
        else:
            body.feed_data(data[: self._bytes_left])
            self._bytes_left -= len(data)
            if self._bytes_left <= 0:
                body.feed_eof()
            if self._bytes_left < 0:
                raise ResponseLost(_UNASKED)

    def eof_received(self) -> None:
        """Under TLS only `close_notify` leads here: a bare end of the socket proves nothing."""
        has_no_framing = self._chunks is None and self._bytes_left is None
        if has_no_framing and self._head is not None and self._body is not None:
            self._body.feed_eof()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self._spare_descriptor is not None:
            with suppress(OSError):
                while exc and (data := os.read(self._spare_descriptor, READ_BUFFER_BYTES)):
                    self.data_received(data)
            os.close(self._spare_descriptor)
        if exc is not None or self._head is None or self._body is None:
            self._fail("the connection was lost")
        elif self._is_tunnel:
            self._body.feed_eof()
        else:
            self._fail("the response was cut short")

    def _fail(self, why: str) -> None:
        head, self._head = self._head, None
        if head is None:
            return
        if not head.done():
            head.set_exception(ResponseLost(why))
            head.exception()  # or asyncio would log it if nobody awaits the head any more
        if self._body is not None:
            self.fail_stream(self._body, ResponseLost(why))


_STATUS_LINE = re.compile(rb"HTTP/1\.([0-9]) +([1-9][0-9][0-9])(?:[ \t](.*))?\n")
# A name and its trimmed value. Other lines are dropped.
_FIELD = re.compile(rb"\n([!#$%&'*+.^_`|~0-9A-Za-z-]++)[ \t]*+:[ \t]*+(.*[^ \t\n]|)")
_LENGTH = re.compile(rb"0*([0-9]{1,18})")
_AS_SPACES = bytes.maketrans(b"\r\0", b"  ")  # RFC 9110, section 5.5
_OF_THIS_HOP = HOP_BY_HOP | {b"content-length"}
_NO_CODING = (b"identity", b"")
_REQUIRED = {b"426": b"upgrade", b"407": b"proxy-authenticate"}  # RFC 9110, section 15.5


def parse_head(head: bytes) -> Head:
    """Parses a response's head as leniently as clients do, since the backend has already acted.

    aiohttp's parser rejects a stray line or a repeated length, which would lose every response of
    such a backend. What comes out of here is well-formed, so no oddity reaches a caller. Raises
    ResponseLost only if it is not HTTP, or if the end of the body is ambiguous.
    """
    head = head.replace(b"\r\n", b"\n").translate(_AS_SPACES)
    head = head.replace(b"\n ", b" ").replace(b"\n\t", b" ")  # RFC 9112, section 5.2
    line = _STATUS_LINE.match(head)
    if line is None:
        raise ResponseLost("the response is not valid HTTP")
    headers, of_this_hop, required = [], [], _REQUIRED.get(line[2])
    for field in _FIELD.findall(head):
        name = field[0].lower()
        if name in _OF_THIS_HOP and name != required:
            of_this_hop.append(field)
        else:
            headers.append(field)
    named, length, is_chunked, is_last = _read_hop(line[1] == b"0", *of_this_hop)
    if named:
        headers = [field for field in headers if field[0].lower() not in named]
    return Head(int(line[2]), line[3] or b"", headers, length, is_chunked, is_last)


@lru_cache(maxsize=256)  # The size is arbitrary. A backend frames its responses in few ways.
def _read_hop(
    is_http_10: bool, *fields: tuple[bytes, bytes]
) -> tuple[set[bytes], int | None, bool, bool]:
    """The further headers that `Connection` names, then `length`, `is_chunked` and `is_last`."""
    hop: dict[bytes, list[bytes]] = {}
    for name, value in fields:
        hop.setdefault(name.lower(), []).extend(tokens(value))
    options = set(hop.get(b"connection", ()))
    is_last = b"close" in options or (is_http_10 and b"keep-alive" not in options)

    # RFC 9112, section 6.3.
    length, lengths = None, hop.get(b"content-length")
    codings = set(hop.get(b"transfer-encoding", ())).difference(_NO_CODING)
    if codings:
        if codings != {b"chunked"}:
            raise ResponseLost("the response has a transfer coding other than chunked")
        is_last |= lengths is not None
    elif lengths:
        number = _LENGTH.fullmatch(lengths[0])
        if number is None or len(set(lengths)) > 1:
            raise ResponseLost("the response's Content-Length is not one number")
        length = int(number[1])
    return options - _OF_THIS_HOP, length, bool(codings), is_last
