"""Splits a connection's bytes into requests, and each of those into its head and its body.

One aiohttp parser cannot be given a whole connection. It turns the last trailer of one request into
a header of the next, which behind a load balancer may be another caller's. It also drops what
follows an h2c offer, and drops a whole request if a malformed one follows it. So this file finds
where each request ends, and a parser sees only one request at a time.
"""

import re
from functools import cache
from http import HTTPStatus

from aiohttp import EMPTY_PAYLOAD, HttpVersion10, HttpVersion11, StreamReader

from proxy.admission import Quota, QuotaKeys
from proxy.errors import Overloaded, Problem
from proxy.http.internals import (
    MAX_HEADERS,
    HeadParser,
    Malformed,
    Oversized,
    RequestHead,
    RequestParser,
)
from proxy.http.sockets import Peer, after_empty_line
from proxy.messages import Headers, serialize

BROKEN = "The request's body is malformed or was cut short."

# These five limits are arbitrary, and far above what ordinary clients need.
_HEADERS_IN_A_HEAD = 4  # a whole head may be this many times as long as one header
_MIN_HEAD_BYTES = 256 * 1024
_MAX_PATH_MARKS = 2048  # each / \ and % in a path makes matching it against the routes slower
_MAX_CUTS = 64  # how often one read of a chunked body is split to look for the body's end
_MAX_SKIPPED_BYTES = 1024 * 1024  # of a rejected body; past this, a new connection is cheaper

# Ordinary heads are smaller than this, and cost little next to their connection. The larger ones
# together may hold only as much of `limits.buffered` as is still free, so half of it at most.
_SMALL_HEAD_BYTES = 8 * 1024
_LARGE_HEADS: QuotaKeys = (("large heads", 1),)
_COPIES_OF_A_HEAD = 3  # as bytes, as text, and in the request for the backend

# aiohttp rejects a repeat of these headers, though none of them frames or addresses a request.
_REPEATABLE = re.compile(
    rb"\n(?=(?:content-(?:location|range|type)|etag|max-forwards|server|user-agent):).", re.I
)
_VERSIONS = (HttpVersion11, HttpVersion10)
_MASK_NON_ASCII = bytes(range(128)) + b"x" * 128
_TOO_LARGE = "The request's target or headers are over the size limit."
_NOT_HTTP = "The request is not valid HTTP/1.1."
_shared_head_parser = cache(HeadParser)
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class RequestReader:
    """Add bytes to `unread`, then call `read_head` or `read_body`. Both may raise Problem."""

    def __init__(self, connection: Peer, max_header_bytes: int, buffered: Quota) -> None:
        self.unread = b""
        self.body: StreamReader = EMPTY_PAYLOAD  # of the latest request
        self.whole_body = b""  # in place of `body`, if all of it came with the head
        self.declared_length: int | None = None  # its Content-Length
        self.may_go_on = True  # False if it is not sure where the next request starts
        self._connection, self._max_header_bytes = connection, max_header_bytes
        self._max_head_bytes = max(_HEADERS_IN_A_HEAD * max_header_bytes, _MIN_HEAD_BYTES)
        self.bytes_to_skip = 0  # of the body of a request that was rejected
        self._heads = _shared_head_parser(max_header_bytes)
        self._parser: RequestParser | None = None  # of a request that is not ordinary
        self._bytes_left: int | None = None  # None for a chunked body
        self._searched = self._overhead_bytes = 0
        self._buffered, self._counted_bytes, self._parsed_bytes = buffered, 0, 0

    def read_head(self) -> RequestHead | None:
        if self.bytes_to_skip:
            size = min(self.bytes_to_skip, len(self.unread))
            self.unread, self.bytes_to_skip = self.unread[size:], self.bytes_to_skip - size
        self.unread = unread = self.unread.lstrip(b"\r\n")
        end = after_empty_line(unread, self._searched)
        if (end or len(unread)) > self._max_head_bytes:
            raise Problem("request_invalid", _TOO_LARGE)
        if not end:
            if unread and not unread[:1].isupper():  # such as a TLS handshake, which would hang
                raise Problem("request_invalid", _NOT_HTTP)
            self._searched = len(unread)
            return None
        head, self.unread, self._searched = unread[:end], unread[end:], 0
        if end > _SMALL_HEAD_BYTES:
            self._parsed_bytes = _COPIES_OF_A_HEAD * end
            self._count(self._parsed_bytes)
        self._parser, self.body = None, EMPTY_PAYLOAD
        if (message := self._heads.parse(head)) is None:
            self._parser = parser = self._parse(head)
            message, self.body = parser.head, parser.body
        if message.version not in _VERSIONS:
            raise Problem("request_invalid", _NOT_HTTP)
        if end > _MAX_PATH_MARKS:
            path = message.path.partition("?")[0]
            if sum(map(path.count, "/\\%")) > _MAX_PATH_MARKS:
                raise Problem("request_invalid", _TOO_LARGE)
        text = message.headers.get("Content-Length")
        # Leading zeros are valid, but would count towards Python's limit on digits.
        length = None if text is None else int(text.lstrip("0") or 0)
        self._bytes_left = self.declared_length = length
        self.whole_body = b""
        if message.chunked:
            self._bytes_left, self._overhead_bytes = None, 0
            self.may_go_on = message.version == HttpVersion11  # RFC 9112, section 6.1
        elif length and length <= len(self.unread):
            self.whole_body, self.unread = self.unread[:length], self.unread[length:]
            self.body = EMPTY_PAYLOAD
        elif length and self.body is EMPTY_PAYLOAD:
            self.body = self._connection.new_stream()
        return message

    def read_body(self) -> None:
        """What it leaves unread is part of a head, or requests that wait their turn."""
        if (left := self._bytes_left) is None:
            self._read_chunks()
        elif not self.body.is_eof():
            piece, self.unread = self.unread[:left], self.unread[left:]
            self._bytes_left = left - len(piece)
            self.body.feed_data(piece)
            if not self._bytes_left:
                self.body.feed_eof()
        if len(self.unread) > _SMALL_HEAD_BYTES:
            self._count(self._parsed_bytes + len(self.unread))

    def _count(self, size: int) -> None:
        more = size - self._counted_bytes
        if not self._buffered.admits(_LARGE_HEADS, more):
            raise Overloaded("buffered")
        self._buffered.take(_LARGE_HEADS, more)
        self._counted_bytes = size

    def _read_chunks(self) -> None:
        cuts = 0
        while self._parser is not None and self.unread and not self.body.is_eof():
            unread, body_bytes, cuts = self.unread, self.body.total_bytes, cuts + 1
            size = _to_possible_end(unread) if cuts <= _MAX_CUTS else len(unread)
            self.unread = unread[size:]
            try:
                self._parser.feed(unread[:size])
            except Malformed:
                raise Problem("request_invalid", BROKEN) from None
            if cuts > _MAX_CUTS and self.body.is_eof():
                self.may_go_on = False
            # Chunk extensions and trailers add nothing to the body, so they need their own limit.
            is_overhead = self.body.total_bytes == body_bytes
            self._overhead_bytes = self._overhead_bytes + size if is_overhead else 0
            if self._overhead_bytes > self._max_head_bytes:
                raise Problem("request_invalid", BROKEN)

    @property
    def may_skip_body(self) -> bool:
        return self._bytes_left is not None and self._bytes_left <= _MAX_SKIPPED_BYTES

    def forget(self) -> None:
        """An idle connection keeps nothing of its last request, and skips the rest of its body."""
        if not self.body.is_eof():
            self.bytes_to_skip = self._bytes_left or 0
        self._parser, self.body, self.whole_body = None, EMPTY_PAYLOAD, b""
        if self._counted_bytes:
            self._buffered.take(_LARGE_HEADS, -self._counted_bytes)
        self._counted_bytes = self._parsed_bytes = 0

    def _parse(self, head: bytes) -> RequestParser:
        try:
            try:
                parser = RequestParser(self._connection, head, self._max_header_bytes)
            except Malformed:
                parser = self._parse_masked(head)
        except Oversized:
            raise Problem("request_invalid", _TOO_LARGE) from None
        except Malformed:
            if head.count(b"\n") - 2 > MAX_HEADERS:
                detail = f"The request has more than {MAX_HEADERS} headers."
                raise Problem("request_invalid", detail) from None
            raise Problem("request_invalid", _NOT_HTTP) from None
        return parser

    def _parse_masked(self, head: bytes) -> RequestParser:
        """Hides two harmless things that aiohttp rejects: non-ASCII queries, repeated headers."""
        line, _, lines = head.partition(b"\n")
        start, mark, query = line.partition(b"?")
        masked = start + mark + query.translate(_MASK_NON_ASCII)
        masked += _REPEATABLE.sub(b"\nx", b"\n" + lines)
        parser = RequestParser(self._connection, masked, self._max_header_bytes)
        parts = (each.partition(b":") for each in lines.split(b"\r\n") if each)
        parser.restore(line.split()[1], [(name, value.strip(b" \t")) for name, _, value in parts])
        types = parser.head.headers.getall("Content-Type", ())
        if len({_reading_of(each) for each in types}) > 1:
            raise Problem("request_invalid", "The request's Content-Type headers disagree.")
        return parser


def _reading_of(content_type: str) -> str:
    """What decides how a body is read. The proxy and the backend must not differ on it."""
    media_type = content_type.partition(";")[0].strip().lower()
    return content_type if media_type.startswith("multipart/") else media_type


def response_head(status: int, reason: bytes | None, headers: Headers, framing: bytes) -> bytes:
    if reason is None:
        reason = _PHRASES.get(status, b"")
    return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (status, reason, serialize(headers), framing)


def _to_possible_end(data: bytes) -> int:
    """A chunked body ends with an empty line, which may have begun in the previous read."""
    if data.startswith((b"\n", b"\r\n")):
        return data.index(b"\n") + 1
    return after_empty_line(data) or len(data)
