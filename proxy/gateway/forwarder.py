"""Sends a guarded request to the backend, and reads the response into memory."""

import asyncio
import ssl
from typing import NamedTuple

from proxy.config.settings import Upstream
from proxy.engine.request import GuardedRequest
from proxy.errors import SetupError
from proxy.gateway.passthrough import stream_response
from proxy.http.client import Client, Exchange
from proxy.http.client_connection import Head
from proxy.http.request import NOT_FORWARDED, IncomingRequest
from proxy.messages import Response

_REPLACED = NOT_FORWARDED | {b"x-idempotency-attempt"}
_REPLACED_IF_UNENCODED = _REPLACED | {b"accept-encoding"}


class _Unread(NamedTuple):
    """The rest of a response that is too large to store."""

    head: Head
    exchange: Exchange

    def close(self) -> None:
        self.exchange.close()


class HttpForwarder:
    __slots__ = ("_backend", "_guarded", "_incoming", "_max_bytes", "was_sent")

    def __init__(
        self, incoming: IncomingRequest, guarded: GuardedRequest, backend: Client, max_bytes: int
    ) -> None:
        self._incoming, self._guarded, self._backend = incoming, guarded, backend
        self._max_bytes, self.was_sent = max_bytes, False

    @property
    def has_caller_left(self) -> bool:
        return not self._incoming.connection.is_open

    async def forward(self, attempt: str, traceparent: bytes | None, not_after: float) -> Response:
        incoming, guarded, backend = self._incoming, self._guarded, self._backend
        replaced = _REPLACED_IF_UNENCODED if guarded.rule.ask_unencoded else _REPLACED
        fields = incoming.fields(backend, replaced | {b"traceparent"} if traceparent else replaced)
        fields.append((b"X-Idempotency-Attempt", attempt.encode()))
        if guarded.rule.ask_unencoded and "Accept-Encoding" in incoming.headers:
            fields.append((b"Accept-Encoding", b"identity"))  # Any caller can then read a replay.
        if traceparent:
            fields.append((b"traceparent", traceparent))
        request = incoming.request(backend, fields, guarded.request.body.content)
        head_only = incoming.method == "HEAD"
        exchange = await backend.send(request, not_after=not_after, head_only=head_only)
        self.was_sent = True  # Nothing waits between the write and this line.

        rest = None
        try:
            head, reservation, body = await exchange.head, guarded.reservation, bytearray()
            while max(head.length or 0, len(body)) <= self._max_bytes and not head.body.at_eof():
                # Until there is room, the stream pauses, and the socket holds the rest.
                reservation.count_response(head.body.total_bytes)
                if not head.body.is_eof():
                    await reservation.reserve_for_response(head.length or len(body))
                body += await head.body.readany()
            content = head.start or bytes(body)
            reservation.count_response(len(content))
            if max(head.length or 0, len(content)) > self._max_bytes:
                rest = _Unread(head, exchange)
            return Response(head.status, head.headers, content, head.reason, False, rest)
        finally:
            if rest is None:
                exchange.close()


async def stream_rest(incoming: IncomingRequest, response: Response, deadline_s: float) -> None:
    """Passes on a response that was too large to store, for at most one more `deadline`."""
    rest = response.rest
    assert isinstance(rest, _Unread)
    incoming.connection.on_lost = rest.close
    deadline = asyncio.get_running_loop().call_later(deadline_s, rest.close)
    try:
        if incoming.connection.is_open:
            await stream_response(incoming, rest.head, response.body)
    finally:
        deadline.cancel()
        rest.close()


def client_for(upstream: Upstream) -> Client:
    return Client(
        upstream.url,
        connect_timeout_s=upstream.connect_timeout,
        keepalive_s=upstream.keepalive,
        tls=_tls_context(upstream) if upstream.url.startswith("https:") else None,
        rewrites_host=upstream.host == "rewrite",
    )


def _tls_context(upstream: Upstream) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=upstream.ca_file)
        if upstream.cert_file:
            context.load_cert_chain(upstream.cert_file, upstream.key_file, password="")
    except OSError as error:
        raise SetupError(
            f"Cannot load upstream.ca_file, cert_file or key_file ({error.strerror}). Each must be "
            "a readable PEM file, and the key must match the certificate and have no password."
        ) from None
    return context
