"""One request as it was sent, and the way back to its sender. Both are bytes, never rewritten."""

import re

from aiohttp import HttpVersion11

from proxy.errors import Problem
from proxy.http.client import Client
from proxy.http.client_connection import Head
from proxy.http.internals import RequestHead
from proxy.http.request_reader import answer_head, declared_length
from proxy.http.server_connection import ServerConnection
from proxy.http.sockets import chunk
from proxy.messages import HOP_BY_HOP, Headers, Response, end_to_end, joined, serialize

NOT_FORWARDED = HOP_BY_HOP | {b"content-length", b"expect", b"x-forwarded-for"}

_SCHEME_AND_HOST = re.compile(r"[^/]*//[^/?#]*")  # of an absolute-form target
_SLASH = r"/|\\|%2f|%5c"
_PARENT = re.compile(rf"(?:{_SLASH})(?:\.|%2e){{2}}(?:{_SLASH}|[;#]|%3b|$)", re.IGNORECASE)


class IncomingRequest:
    __slots__ = (
        "_chunking",
        "_message",
        "body",
        "connection",
        "headers",
        "keeps_connection",
        "may_stream",
        "method",
        "path",
        "query",
        "received",
    )

    def __init__(
        self, message: RequestHead, connection: ServerConnection, may_stream: bool
    ) -> None:
        self._message, self.connection = message, connection
        self.method, self.headers = message.method, message.headers
        self.received = [connection.requests.whole_body]  # the body so far
        self.body = connection.requests.body  # the rest of it
        self.keeps_connection = self._chunking = False
        self.may_stream = may_stream
        target = message.path
        if target[0] != "/" and (origin := _SCHEME_AND_HOST.match(target)):
            target = target[origin.end() :]
        path, _, self.query = target.partition("?")
        self.path = path or "/"

    # The request

    def check(self) -> None:
        """Refuses what could not be forwarded as it is."""
        if self.method == "CONNECT":
            fault = "This proxy opens no tunnels."
        elif self.headers.get("Transfer-Encoding", "chunked").lower() != "chunked":
            fault = "The only transfer coding supported is chunked."
        else:
            return
        self.connection.is_last_request = True  # what follows may be no request
        raise Problem("request_invalid", fault)

    def check_target(self, backend: Client) -> None:
        """Refuses a path that any server might read as leading out of the backend's prefix."""
        if not backend.prefix or self._message.path == "*":
            return
        if self.path[0] != "/" or _PARENT.search(self.path):
            raise Problem("request_invalid", "The path must start with / and have no .. segment.")

    @property
    def declared_length(self) -> int | None:
        return declared_length(self._message)

    @property
    def wants_websocket(self) -> bool:
        offer = self.headers.get("Upgrade", "") if self._message.upgrade else ""
        return offer.lower() == "websocket" and self.body.is_eof()

    def invite_body(self) -> None:
        """RFC 9110, section 10.1.1. The proxy answers for the backend, which gets no `Expect`."""
        expects = self.headers.get("Expect", "").lower() == "100-continue"
        is_waiting = expects and not self.body.is_eof() and not self.body.total_bytes
        if is_waiting and self._message.version >= HttpVersion11:
            self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def host_at(self, backend: Client) -> str:
        """The `Host` among `fields`."""
        own = None if backend.rewrites_host else self.headers.get("Host")
        return backend.host.decode() if own is None else own

    def fields(self, backend: Client, drop: frozenset[bytes] = NOT_FORWARDED) -> Headers:
        """The headers for the backend, but for those that frame the body."""
        headers = self.headers
        drop = drop | {b"host"} if backend.rewrites_host else drop
        fields = end_to_end(self._message.raw_headers, headers.getall("Connection", ()), drop)
        if backend.rewrites_host or "Host" not in headers:
            fields.insert(0, (b"Host", backend.host))
        hops = self.connection.peer
        if earlier := ", ".join(filter(None, headers.getall("X-Forwarded-For", ()))):
            hops = b"%b, %b" % (earlier.encode(errors="surrogateescape"), hops)
        fields.append((b"X-Forwarded-For", hops))
        if "X-Forwarded-Proto" not in headers:
            fields.append((b"X-Forwarded-Proto", self.connection.scheme))
        return fields

    def request(
        self, backend: Client, fields: Headers, body: bytes, *, whole: bool = True
    ) -> bytes:
        """The request for the backend, with its whole body or with the start of it."""
        if self._message.chunked and not whole:
            framing, body = b"Transfer-Encoding: chunked\r\n", body and chunk(body)
        elif body or "Content-Length" in self.headers or self._message.chunked:
            framing = b"Content-Length: %d\r\n" % (
                len(body) if whole else self.declared_length or 0
            )
        else:
            framing = b""
        target = self._message.path
        if (backend.prefix or backend.rewrites_host) and target != "*":
            target = backend.prefix + self.path + "".join(target.partition("?")[1:])
        line = f"{self.method} {target}".encode(errors="surrogateescape")
        return b"%b HTTP/1.1\r\n%b%b\r\n%b" % (line, serialize(fields), framing, body)

    # The answer

    def respond(self, answer: Response) -> None:
        if self._has_no_body(answer.status):
            framing, body = b"", b""
        else:
            framing, body = b"Content-Length: %d\r\n" % len(answer.body), answer.body
        head = self._head(answer.status, answer.reason, answer.headers, framing)
        self.connection.write(head + body)

    def begin_answer(self, head: Head) -> None:
        """Follow it with `continue_answer` for each piece, the last of them empty."""
        framing = b""
        if self._has_no_body(head.status):
            pass
        elif head.length is not None:
            framing = b"Content-Length: %d\r\n" % head.length
        elif self._message.version >= HttpVersion11:
            framing, self._chunking = b"Transfer-Encoding: chunked\r\n", True
        else:
            self.connection.is_last_request = True  # closing marks the end
        self.connection.write(self._head(head.status, head.reason, head.headers, framing))

    async def continue_answer(self, data: bytes) -> None:
        self.connection.write(chunk(data) if self._chunking else data)
        await self.connection.drain()

    def _may_skip_body(self, status: int) -> bool:
        """A caller that is shed will be back. One that sent `Expect` may send no body."""
        return (
            status == 503
            and "Expect" not in self.headers
            and self.connection.requests.may_skip_body
        )

    def _has_no_body(self, status: int) -> bool:
        return status in (204, 304) or self.method == "HEAD"

    def _head(self, status: int, reason: bytes | None, headers: Headers, framing: bytes) -> bytes:
        message, connection = self._message, self.connection
        connection.is_answering = True
        self.keeps_connection = (
            not message.should_close
            and (self.body.is_eof() or self._may_skip_body(status))
            and connection.may_be_kept
        )
        if status == 426 and joined(headers, b"upgrade"):
            framing += b"Connection: Upgrade%b\r\n" % (b"" if self.keeps_connection else b", close")
        elif not self.keeps_connection:
            framing += b"Connection: close\r\n"
        if self.keeps_connection and message.version < HttpVersion11:
            framing += b"Connection: keep-alive\r\n"
        return answer_head(status, reason, headers, framing)
