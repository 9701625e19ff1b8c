"""Requests that no rule guards stream through, with back-pressure and without the database.

That includes WebSockets: after a 101, bytes flow both ways unread, until either side ends.
"""

import asyncio
from typing import Protocol

from aiohttp import StreamReader

from proxy.errors import NotSent, Overloaded, Problem, ResponseLost
from proxy.http.client import Client, Exchange
from proxy.http.client_connection import Head
from proxy.http.request import IncomingRequest
from proxy.http.request_reader import BROKEN, response_head
from proxy.http.server_connection import BodyBroken
from proxy.http.sockets import Peer, chunk
from proxy.messages import Headers, Response, joined
from proxy.telemetry import metrics

# The usual details of these errors tell the caller to keep its key, but these requests have none.
_FULL = "The proxy is at its limit and sent nothing."
_UNREACHABLE = "The request did not reach the backend."
_FAILED = "The backend's response was lost, and the request may have taken effect."


class ResponseListener(Protocol):
    """Shadow mode's view of a response that streams by."""

    def on_caller_lost(self, exchange: Exchange) -> None: ...

    def on_piece(self, head: Head, data: bytes) -> None:
        """Each piece of the body, then an empty one if it was whole."""


class Passthrough:
    def __init__(self, backend: Client, read_timeout_s: float) -> None:
        self._backend, self._read_timeout_s = backend, read_timeout_s

    async def relay(
        self, incoming: IncomingRequest, route: str, listener: ResponseListener | None = None
    ) -> None:
        """Raises Problem if no response has begun. After that, a failure breaks the connection."""
        if not incoming.may_stream:
            raise Overloaded("streams", _FULL)
        exchange = await self._send(incoming)
        connection, upload = incoming.connection, None
        if not exchange.request_sent:
            upload = asyncio.create_task(self._upload(incoming, exchange))
        connection.on_lost = (
            (lambda: listener.on_caller_lost(exchange)) if listener else exchange.close
        )
        if not connection.is_open:
            connection.on_lost()
        try:
            head = await exchange.head
            metrics.requests(route, "passthrough").inc()
            if head.status == 101:
                await tunnel(incoming, head, exchange.connection)
            else:
                await stream_response(incoming, head, head.start, listener)
        except ResponseLost:
            if upload is not None and upload.done() and (problem := upload.result()):
                raise problem from None
            if connection.is_open:
                raise Problem("upstream_failed", _FAILED) from None
            metrics.requests(route, "passthrough").inc()  # The caller left; nothing failed.
        finally:
            exchange.close()
            if upload is not None and upload.cancel():
                await asyncio.wait([upload])

    async def _send(self, incoming: IncomingRequest) -> Exchange:
        whole, may_upgrade = incoming.body.is_eof(), incoming.wants_websocket
        start = b"".join([*incoming.received, incoming.body.read_nowait() if whole else b""])
        fields = incoming.fields(self._backend) + (UPGRADE if may_upgrade else [])
        try:
            exchange = await self._backend.send(
                incoming.request(self._backend, fields, start, whole=whole),
                head_only=incoming.method == "HEAD",
                may_upgrade=may_upgrade,
            )
        except NotSent:
            raise Problem("upstream_unreachable", _UNREACHABLE) from None
        exchange.request_sent = whole
        return exchange

    async def _upload(self, incoming: IncomingRequest, exchange: Exchange) -> Problem | None:
        """Returns what was wrong with the caller's body. The backend then sees a reset."""
        backend, is_chunked = exchange.connection, incoming.declared_length is None
        backend.expect_early_response()
        incoming.invite_body()
        try:
            while not exchange.request_sent:
                await backend.drain()
                if not backend.is_open:
                    break  # The wait for the response will report this.
                async with asyncio.timeout(self._read_timeout_s):
                    data = await incoming.body.readany()
                if data:
                    backend.write(chunk(data) if is_chunked else data)
                if incoming.body.at_eof():
                    backend.write(chunk(b"") if is_chunked else b"")
                    exchange.request_sent = True
        except TimeoutError:
            exchange.close()
            return Problem("request_timeout")
        except BodyBroken:
            exchange.close()
            return Problem("request_invalid", BROKEN)
        return None


async def stream_response(
    incoming: IncomingRequest, head: Head, start: bytes, listener: ResponseListener | None = None
) -> None:
    if head.body.is_eof() and listener is None:
        body = start + head.body.read_nowait()
        incoming.respond(Response(head.status, head.headers, body, head.reason))
        await incoming.connection.drain()
        return
    content_type = joined(head.headers, b"content-type").lower()
    incoming.connection.is_endless = content_type.startswith(b"text/event-stream")
    incoming.begin_response(head)
    try:
        while True:
            data, start = start or await head.body.readany(), b""
            if listener is not None:
                listener.on_piece(head, data)
            await incoming.continue_response(data)
            if not data:
                return
    except ResponseLost:
        incoming.connection.break_off()


UPGRADE: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


async def tunnel(incoming: IncomingRequest, head: Head, backend: Peer) -> None:
    connection = incoming.connection
    if not connection.is_open:
        return
    connection.on_lost = None  # the caller's last frames are still to be passed on
    connection.write(response_head(101, head.reason, head.headers + UPGRADE, b""))
    pumps = [
        asyncio.create_task(_pump(connection.become_tunnel(), backend)),
        asyncio.create_task(_pump(head.body, connection)),
    ]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for pump in pumps:
            pump.cancel()


async def _pump(source: StreamReader, sink: Peer) -> None:
    """The sink ends as the source did."""
    try:
        while data := await source.readany():
            sink.write(data)
            await sink.drain()
    except (ResponseLost, BodyBroken):
        sink.break_off()
    else:
        sink.close()
