"""Requests that no rule guards stream through, with back-pressure and without the database.

After a 101, bytes flow both ways unread, until either side ends.
"""

import asyncio
from typing import Protocol

from aiohttp import StreamReader

from proxy.errors import NotSent, Overloaded, Problem, ResponseLost
from proxy.http.client import Client, Exchange
from proxy.http.client_connection import Head
from proxy.http.request import IncomingRequest
from proxy.http.request_reader import BROKEN, answer_head
from proxy.http.server_connection import BodyBroken
from proxy.http.sockets import Peer, chunk
from proxy.messages import Headers, Response, joined
from proxy.telemetry import metrics

# These requests have no key to keep.
_FULL = "The proxy is at its limit and sent nothing."
_UNREACHABLE = "The request did not reach the backend."
_FAILED = "The backend's answer was lost, and the request may have taken effect."


class Witness(Protocol):
    """Shadow mode's view of an answer that streams by."""

    def on_caller_lost(self, exchange: Exchange) -> None: ...

    def on_piece(self, head: Head, data: bytes) -> None:
        """Each piece of the body, then an empty one if it was whole."""


class Passthrough:
    def __init__(self, backend: Client, patience_s: float) -> None:
        self._backend, self._patience_s = backend, patience_s

    async def relay(
        self, caller: IncomingRequest, route: str, witness: Witness | None = None
    ) -> None:
        """Raises Problem if no answer has begun. After that, a failure breaks the connection."""
        caller.check_target(self._backend)
        if not caller.may_stream:
            raise Overloaded("streams", _FULL)
        exchange = await self._send(caller)
        connection, upload = caller.connection, None
        if not exchange.request_sent:
            upload = asyncio.create_task(self._upload(caller, exchange))
        connection.on_lost = (
            (lambda: witness.on_caller_lost(exchange)) if witness else exchange.close
        )
        if not connection.is_open:
            connection.on_lost()
        try:
            head = await exchange.head
            metrics.requests(route, "passthrough").inc()
            if head.status == 101:
                await tunnel(caller, head, exchange.connection)
            else:
                await stream_answer(caller, head, head.start, witness)
        except ResponseLost:
            if upload is not None and upload.done() and (problem := upload.result()):
                raise problem from None
            if connection.is_open:
                raise Problem("upstream_failed", _FAILED) from None
            metrics.requests(route, "passthrough").inc()  # the caller left; nothing failed
        finally:
            exchange.close()
            if upload is not None and upload.cancel():
                await asyncio.wait([upload])

    async def _send(self, caller: IncomingRequest) -> Exchange:
        whole, may_upgrade = caller.body.is_eof(), caller.wants_websocket
        start = b"".join([*caller.received, caller.body.read_nowait() if whole else b""])
        fields = caller.fields(self._backend) + (UPGRADE if may_upgrade else [])
        try:
            exchange = await self._backend.send(
                caller.request(self._backend, fields, start, whole=whole),
                head_only=caller.method == "HEAD",
                may_upgrade=may_upgrade,
            )
        except NotSent:
            raise Problem("upstream_unreachable", _UNREACHABLE) from None
        exchange.request_sent = whole
        return exchange

    async def _upload(self, caller: IncomingRequest, exchange: Exchange) -> Problem | None:
        """Returns what was wrong with the caller's body. The backend then sees a reset."""
        backend, is_chunked = exchange.connection, caller.declared_length is None
        backend.expect_early_answer()
        caller.invite_body()
        try:
            while not exchange.request_sent:
                await backend.drain()
                if not backend.is_open:
                    break  # which shows in the answer
                async with asyncio.timeout(self._patience_s):
                    data = await caller.body.readany()
                if data:
                    backend.write(chunk(data) if is_chunked else data)
                if caller.body.at_eof():
                    backend.write(chunk(b"") if is_chunked else b"")
                    exchange.request_sent = True
        except TimeoutError:
            exchange.close()
            return Problem("request_timeout")
        except BodyBroken:
            exchange.close()
            return Problem("request_invalid", BROKEN)
        return None


async def stream_answer(
    caller: IncomingRequest, head: Head, start: bytes, witness: Witness | None = None
) -> None:
    if head.body.is_eof() and witness is None:
        body = start + head.body.read_nowait()
        caller.respond(Response(head.status, head.headers, body, head.reason))
        await caller.connection.drain()
        return
    content_type = joined(head.headers, b"content-type").lower()
    caller.connection.is_endless = content_type.startswith(b"text/event-stream")
    caller.begin_answer(head)
    try:
        while True:
            data, start = start or await head.body.readany(), b""
            if witness is not None:
                witness.on_piece(head, data)
            await caller.continue_answer(data)
            if not data:
                return
    except ResponseLost:
        caller.connection.break_off()


UPGRADE: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


async def tunnel(caller: IncomingRequest, head: Head, backend: Peer) -> None:
    connection = caller.connection
    if not connection.is_open:
        return
    connection.on_lost = None  # the caller's last frames are still to be passed on
    connection.write(answer_head(101, head.reason, head.headers + UPGRADE, b""))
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
