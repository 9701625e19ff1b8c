"""One request from a caller: how it is forwarded, and how its response is written.

Headers and bodies stay the bytes that were sent. Only the framing and the hop-by-hop headers are
written anew, because they belong to a connection and not to the message.
"""

import re
from collections.abc import Awaitable, Callable

from aiohttp import HttpVersion11

from proxy.errors import Problem
from proxy.http.client import Client
from proxy.http.client_connection import Head
from proxy.http.internals import RequestHead
from proxy.http.request_reader import response_head
from proxy.http.server_connection import ServerConnection
from proxy.http.sockets import chunk
from proxy.messages import HOP_BY_HOP, Headers, Response, end_to_end, joined, serialize

Work = Awaitable[None] | None
NOT_FORWARDED = HOP_BY_HOP | {b"content-length", b"expect", b"x-forwarded-for"}

_SCHEME_AND_HOST = re.compile(r"[^/]*//[^/?#]*")  # of an absolute-form target
_SLASH = r"/|\\|%2f|%5c"
_PARENT = re.compile(rf"(?:{_SLASH})(?:\.|%2e){{2}}(?:{_SLASH}|[;#]|%3b|$)", re.IGNORECASE)


class IncomingRequest:
    def __init__(
        self,
        message: RequestHead,
        connection: ServerConnection,
        may_stream: bool,
        assign: "Callable[[IncomingRequest, Work], None]",
    ) -> None:
        self._assign = assign
        self.work: Work = None  # The request ends when this does.
        self._message, self.connection = message, connection
        self.method, self.headers = message.method, message.headers
        self.received = [connection.requests.whole_body]  # the body so far
        self.body = connection.requests.body  # the rest of it
        self.declared_length = connection.requests.declared_length
        self.keeps_connection = self._chunking = False
        self.may_stream = may_stream
        target = message.path
        if target[0] != "/" and (origin := _SCHEME_AND_HOST.match(target)):
            target = target[origin.end() :]
        path, _, self.query = target.partition("?")
        self.path = path or "/"

    # The request

    def check(self, backend: Client | None = None) -> None:
        """Refuses what could not be forwarded as it is."""
        if self.method == "CONNECT":
            detail = "This proxy opens no tunnels."
        elif self.headers.get("Transfer-Encoding", "chunked").lower() != "chunked":
            detail = "The only transfer coding supported is chunked."
        elif backend and backend.prefix and self._may_leave_prefix():
            raise Problem("request_invalid", "The path must start with / and have no .. segment.")
        else:
            return
        self.connection.is_last_request = True  # what follows may be no request
        raise Problem("request_invalid", detail)

    def _may_leave_prefix(self) -> bool:
        """Whether any server might read the path as leading out of the backend's prefix."""
        return self._message.path != "*" and (
            self.path[0] != "/" or bool(_PARENT.search(self.path))
        )

    @property
    def wants_websocket(self) -> bool:
        offer = self.headers.get("Upgrade", "") if self._message.upgrade else ""
        return offer.lower() == "websocket" and self.body.is_eof()

    def invite_body(self) -> None:
        """Sends `100 Continue` (RFC 9110, section 10.1.1). The backend gets no `Expect`."""
        expects = self.headers.get("Expect", "").lower() == "100-continue"
        is_waiting = expects and not self.body.is_eof() and not self.body.total_bytes
        if is_waiting and self._message.version >= HttpVersion11:
            self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def host_at(self, backend: Client) -> str:
        """The `Host` header that the backend gets."""
        own = None if backend.rewrites_host else self.headers.get("Host")
        return backend.host.decode() if own is None else own

    def fields(self, backend: Client, drop: frozenset[bytes] = NOT_FORWARDED) -> Headers:
        """The headers for the backend, except those that frame the body."""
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
        elif body or self.declared_length is not None or self._message.chunked:
            length = len(body) if whole else self.declared_length or 0
            framing = b"Content-Length: %d\r\n" % length
        else:
            framing = b""
        target = self._message.path
        if (backend.prefix or backend.rewrites_host) and target != "*":
            target = backend.prefix + self.path + "".join(target.partition("?")[1:])
        line = f"{self.method} {target}".encode(errors="surrogateescape")
        return b"%b HTTP/1.1\r\n%b%b\r\n%b" % (line, serialize(fields), framing, body)

    # The response

    def respond(self, response: Response) -> None:
        body = response.body
        self._write_head(response.status, response.reason, response.headers, len(body), body)

    def hand_over(self, work: Work) -> None:
        """Ends the request after this work, or at once. Its present work goes on without it."""
        self._assign(self, work)

    def begin_response(self, head: Head) -> None:
        """Starts a streamed response. Its pieces follow, and an empty one ends it."""
        self._write_head(head.status, head.reason, head.headers, head.length, b"")

    async def continue_response(self, data: bytes) -> None:
        self.connection.write(chunk(data) if self._chunking else data)
        await self.connection.drain()

    def _write_head(
        self, status: int, reason: bytes | None, headers: Headers, length: int | None, body: bytes
    ) -> None:
        """Chooses the framing and whether to keep the connection. `body` shares the write."""
        message, connection = self._message, self.connection
        framing = b""
        if status in (204, 304) or self.method == "HEAD":
            body = b""
        elif length is not None:
            framing = b"Content-Length: %d\r\n" % length
        elif message.version >= HttpVersion11:
            framing, self._chunking = b"Transfer-Encoding: chunked\r\n", True
        else:
            connection.is_last_request = True  # in HTTP/1.0, closing marks the body's end

        # A caller that gets a 503 will retry, so its unread body is skipped and its connection is
        # kept. That is not safe after `Expect`, because then the body may never come.
        can_find_next_request = self.body.is_eof() or (
            status == 503 and "Expect" not in self.headers and connection.requests.may_skip_body
        )
        keep = can_find_next_request and not message.should_close and connection.may_be_kept
        if status == 426 and joined(headers, b"upgrade"):
            framing += b"Connection: Upgrade%b\r\n" % (b"" if keep else b", close")
        elif not keep:
            framing += b"Connection: close\r\n"
        if keep and message.version < HttpVersion11:
            framing += b"Connection: keep-alive\r\n"
        self.keeps_connection, connection.is_responding = keep, True
        connection.write(response_head(status, reason, headers, framing) + body)
