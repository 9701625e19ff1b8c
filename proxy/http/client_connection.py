"""One connection to the backend, or to another server.

aiohttp's ClientSession is not used. It resends, follows redirects, rewrites targets and headers,
and takes a reset for the end of a response with no length. Here a request is bytes that are written
once, so "not sent" simply means that `write` was never called.
"""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from aiohttp import EMPTY_PAYLOAD, StreamReader

from proxy.errors import ResponseLost
from proxy.http.internals import READ_BUFFER_BYTES, ChunkParser, Malformed
from proxy.http.sockets import METER, Peer, after_empty_line
from proxy.messages import HOP_BY_HOP, Headers, tokens

# Arbitrary, and generous because the backend has already acted when it applies.
MAX_HEAD_BYTES = 2 * 1024 * 1024

_ONE_WRITE_BYTES = 16 * 1024  # Linux's default send buffer, which a new socket takes at once
_UNASKED = "the backend sent more than its response"


@dataclass(slots=True)
class Head:
    status: int
    reason: bytes
    headers: Headers  # end-to-end only
    length: int | None  # of the body, if the backend said
    start: bytes  # of the body: all of it if it came whole with the head, or else nothing
    body: StreamReader  # the rest. It raises ResponseLost. After a 101, it is the tunnel.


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
        status, reason, headers, length, is_chunked, self._is_last = parse_head(data[:end])
        rest = data[end:]
        if status < 200 and status != 101:
            return rest  # an interim response is dropped

        body: StreamReader
        start = b""
        if status == 101:
            if not self._may_upgrade:
                raise ResponseLost("the backend switched protocols unasked")
            body, length, self._is_tunnel = self.new_stream(), None, True
        elif self._head_only or status in (204, 304):
            # A faulty backend sends the body all the same, perhaps during the next exchange.
            self._is_last |= self._head_only or is_chunked or bool(length)
            if length is not None and status != 204:  # the length that a GET would have
                headers.append((b"Content-Length", b"%d" % length))
            body, length = EMPTY_PAYLOAD, None
        elif is_chunked:
            self._chunks = ChunkParser(self)
            body = self._chunks.body
        elif length is not None and length <= len(rest):
            body, start, rest = EMPTY_PAYLOAD, rest[:length], rest[length:]
        else:
            body, self._bytes_left = self.new_stream(), length
        self._body = body
        if self._head is not None and not self._head.done():
            self._head.set_result(Head(status, reason, headers, length, start, body))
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
_NAME = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"  # other lines are dropped
_LENGTH = re.compile(rb"0*([0-9]{1,18})")
_AS_SPACES = bytes.maketrans(b"\r\0", b"  ")  # RFC 9110, section 5.5
_OF_THIS_HOP = HOP_BY_HOP | {b"content-length"}
_NO_CODING = (b"identity", b"")
_REQUIRED = {b"426": b"upgrade", b"407": b"proxy-authenticate"}  # RFC 9110, section 15.5


class ParsedHead(NamedTuple):
    status: int
    reason: bytes
    headers: Headers  # end-to-end only, and no Content-Length
    length: int | None
    is_chunked: bool
    is_last: bool  # on its connection


def parse_head(head: bytes) -> ParsedHead:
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
    end_to_end, of_this_hop = _field_finders(_REQUIRED.get(line[2]))
    headers: Headers = end_to_end.findall(head)
    named, length, is_chunked, is_last = _read_hop(line[1] == b"0", *of_this_hop.findall(head))
    if named:
        headers = [field for field in headers if field[0].lower() not in named]
    return ParsedHead(int(line[2]), line[3] or b"", headers, length, is_chunked, is_last)


@cache
def _field_finders(kept: bytes | None) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """For the end-to-end fields, with their values trimmed; and for those of this hop."""
    of_this_hop = rb"(?i:%b)" % b"|".join(sorted(_OF_THIS_HOP - {kept}))
    return (
        re.compile(rb"\n(?!%b[ \t]*+:)(%b)[ \t]*+:[ \t]*+(.*[^ \t\n]|)" % (of_this_hop, _NAME)),
        re.compile(rb"\n(%b)[ \t]*+:(.*)" % of_this_hop),
    )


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
