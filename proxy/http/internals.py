"""All that the proxy uses of aiohttp beyond its documented API. tests/http pins each behaviour."""

import asyncio
from typing import Any

from aiohttp import StreamReader
from aiohttp.base_protocol import BaseProtocol
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.http import HttpProcessingError, HttpRequestParser, HttpResponseParser
from aiohttp.http import RawRequestMessage as RequestHead
from aiohttp.http_exceptions import LineTooLong
from multidict import CIMultiDict, CIMultiDictProxy

from proxy.messages import Headers

__all__ = ["HttpProcessingError", "RequestHead", "rfc822_formatted_time"]

READ_BUFFER_BYTES = 16 * 1024  # Arbitrary. A stream pauses its socket at twice this.
MAX_HEADERS = 512  # Arbitrary, and far above what real clients send.

_MAX_TRAILER_BYTES = 64 * 1024  # Arbitrary. Trailers are read only to be dropped.
_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Malformed(Exception):
    """A parser refused its bytes. Unlike the parser's own error, this quotes none of them."""


class Oversized(Malformed):
    """One line is too long."""


class StreamSource(BaseProtocol):
    """A protocol that feeds streams. Only its socket is paused, so no parser holds data back."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.loop = loop
        self._is_reading = True

    @property
    def is_open(self) -> bool:
        return self.transport is not None and not self.transport.is_closing()

    def new_stream(self) -> StreamReader:
        return StreamReader(self, READ_BUFFER_BYTES, loop=self.loop)

    def fail_stream(self, stream: StreamReader, error: Exception) -> None:
        if not stream.is_eof():
            stream.set_exception(error)
            # A reader that was just woken by the end of a chunk would go back to sleep without
            # checking for the error, so it is set once more after that reader has run.
            self.loop.call_soon(stream.set_exception, error)

    def pause_reading(self) -> None:
        if self._is_reading and self.transport is not None and self.is_open:
            self._is_reading = False
            self.transport.pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if not self._is_reading and self.transport is not None and self.is_open:
            self._is_reading = True
            self.transport.resume_reading()


class HeadParser:
    """Parses the heads of ordinary requests, and saves making a new parser for each one.

    All connections share it. It never sees a body or part of a head, and its parser is replaced
    after anything unusual, so nothing of one request can leak into the next.
    """

    def __init__(self, max_line_bytes: int) -> None:
        self._max_line_bytes = max_line_bytes
        self._parser: HttpRequestParser | None = None

    def parse(self, head: bytes) -> RequestHead | None:
        """None if the head is unusual or malformed. Use a RequestParser for it then."""
        parser, self._parser = self._parser, None
        parser = parser or _request_parser(None, self._max_line_bytes, response_with_body=False)
        try:
            [(message, _)], _, _ = parser.feed_data(head)
        except (HttpProcessingError, ValueError):
            return None
        if message.upgrade or message.method == "CONNECT" or "Transfer-Encoding" in message.headers:
            return None
        if not message.should_close:
            self._parser = parser
        return message


class RequestParser:
    """For one request, given its whole head. Raises Malformed."""

    def __init__(self, source: StreamSource, head: bytes, max_line_bytes: int) -> None:
        # With a queue of one, the parser stops at the end of this request.
        self._parser = _request_parser(source, max_line_bytes, max_msg_queue_size=1)
        try:
            [(self.head, self.body)], _, _ = self._parser.feed_data(head)
        except LineTooLong:
            raise Oversized from None
        except (HttpProcessingError, ValueError):
            raise Malformed from None

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except HttpProcessingError:
            raise Malformed from None

    def restore(self, target: bytes, fields: Headers) -> None:
        """Puts back what had to be hidden from the parser."""
        headers = CIMultiDict((_text(name), _text(value)) for name, value in fields)
        self.head = self.head._replace(
            path=_text(target), headers=CIMultiDictProxy(headers), raw_headers=tuple(fields)
        )


class ChunkParser:
    """For one response's chunked body."""

    def __init__(self, source: StreamSource) -> None:
        self._parser = HttpResponseParser(
            source, source.loop, READ_BUFFER_BYTES, max_field_size=_MAX_TRAILER_BYTES
        )
        [(_, self.body)], _, _ = self._parser.feed_data(_CHUNKED_HEAD)

    def feed(self, data: bytes) -> bool:
        """False if the data goes on past the body's end. Raises Malformed."""
        try:
            further_responses, _, _ = self._parser.feed_data(data)
            # `feed_eof` returns a response that has only begun.
            return not (further_responses or (self.body.is_eof() and self._parser.feed_eof()))
        except HttpProcessingError:
            raise Malformed from None


def _request_parser(source: Any, max_line_bytes: int, **options: Any) -> HttpRequestParser:
    return HttpRequestParser(
        source,
        source and source.loop,  # only a body needs these two
        READ_BUFFER_BYTES,
        max_line_size=max_line_bytes,
        max_field_size=max_line_bytes,
        max_headers=MAX_HEADERS,
        auto_decompress=False,
        **options,
    )


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
