"""A guarded request on the wire: sending it to the backend, and sending the reply to its caller."""

import asyncio
import ssl
import time
from typing import NamedTuple

from proxy.config.settings import Upstream
from proxy.engine.capacity import Reservation
from proxy.engine.request import Reply
from proxy.errors import Problem, SetupError
from proxy.gateway.errors import error_response, wants_page
from proxy.gateway.passthrough import stream_response
from proxy.http.client import Client, Exchange
from proxy.http.client_connection import Head
from proxy.http.request import NOT_FORWARDED, IncomingRequest
from proxy.messages import Response, ascii_path
from proxy.rules.rule import Rule
from proxy.telemetry import metrics
from proxy.telemetry.logs import log
from proxy.telemetry.traces import Trace

_REPLACED = NOT_FORWARDED | {b"x-idempotency-attempt"}
_REPLACED_IF_UNENCODED = _REPLACED | {b"accept-encoding"}


class _Unread(NamedTuple):
    """The rest of a response that is too large to store."""

    head: Head
    exchange: Exchange

    def close(self) -> None:
        self.exchange.close()


class HttpForwarder:
    def __init__(
        self,
        incoming: IncomingRequest,
        rule: Rule,
        reservation: Reservation,
        trace: Trace,
        backend: Client,
        max_response_bytes: int,
    ) -> None:
        self._incoming, self._rule, self._reservation = incoming, rule, reservation
        self._trace, self._backend, self._max_bytes = trace, backend, max_response_bytes
        self._began_at = time.monotonic()
        self.key: str | None = None  # for the log, once it is known
        self.was_sent = self.has_replied = False

    @property
    def has_caller_left(self) -> bool:
        return not self._incoming.connection.is_open

    async def forward(self, attempt: str, not_after: float) -> Response:
        incoming, backend, traceparent = self._incoming, self._backend, self._trace.traceparent
        replaced = _REPLACED_IF_UNENCODED if self._rule.ask_unencoded else _REPLACED
        fields = incoming.fields(backend, replaced | {b"traceparent"} if traceparent else replaced)
        fields.append((b"X-Idempotency-Attempt", attempt.encode()))
        if self._rule.ask_unencoded and "Accept-Encoding" in incoming.headers:
            fields.append((b"Accept-Encoding", b"identity"))  # Any caller can then read a replay.
        if traceparent:
            fields.append((b"traceparent", traceparent))
        request = incoming.request(backend, fields, incoming.received[0])
        head_only = incoming.method == "HEAD"
        exchange = await backend.send(request, not_after=not_after, head_only=head_only)
        self.was_sent = True  # Nothing waits between the write and this line.
        rest = None
        try:
            head = await exchange.head
            content = head.start or await self._read_body(head)
            self._reservation.count_response(len(content))
            if max(head.length or 0, len(content)) > self._max_bytes:
                rest = _Unread(head, exchange)
            return Response(head.status, head.headers, content, head.reason, False, rest)
        finally:
            if rest is None:
                exchange.close()

    def reply(self, reply: Reply) -> None:
        """Sends the first reply that it is given, and reports it in the metrics, trace and log."""
        if self.has_replied:
            return
        incoming, rule, outcome, response = (
            self._incoming,
            self._rule,
            reply.outcome,
            reply.response,
        )
        response = response or error_response(Problem(outcome), rule, wants_page(incoming))
        self.has_replied, duration_s = True, time.monotonic() - self._began_at
        metrics.requests(rule.name, outcome).inc()
        metrics.request_duration(rule.name).observe(duration_s)
        self._trace.end(outcome, response.status)
        log.info(
            "request",
            route=rule.name,
            method=incoming.method,
            path=ascii_path(incoming.path),
            key=self.key,
            outcome=outcome,
            status=response.status,
            duration_ms=int(duration_s * 10_000) / 10,
            attempt=reply.attempt,
        )
        if response.rest is None:
            # The backend's response to this very request has CORS headers of its own.
            respond_with_cors(incoming, None if outcome == "forwarded" else rule, response)
        if response.rest is None and incoming.connection.is_flushed:
            incoming.hand_over(None)
        else:
            self._reservation.users += 1  # The response stays in memory until it is sent.
            incoming.hand_over(self._finish_sending(response))

    async def _read_body(self, head: Head) -> bytes:
        """All of it, or enough to show that it is too large to store."""
        body = bytearray()
        while max(head.length or 0, len(body)) <= self._max_bytes and not head.body.at_eof():
            # Until there is room, the stream pauses, and the socket holds the rest.
            self._reservation.count_response(head.body.total_bytes)
            if not head.body.is_eof():
                await self._reservation.reserve_for_response(head.length or len(body))
            body += await head.body.readany()
        return bytes(body)

    async def _finish_sending(self, response: Response) -> None:
        try:
            if isinstance(response.rest, _Unread):
                await self._stream(response.body, response.rest)
            else:
                await self._incoming.connection.drain()
        finally:
            self._reservation.release()

    async def _stream(self, start: bytes, rest: _Unread) -> None:
        """Passes on a response that was too large to store, for at most one more `deadline`."""
        connection = self._incoming.connection
        connection.on_lost = rest.close
        deadline = asyncio.get_running_loop().call_later(self._rule.deadline, rest.close)
        try:
            if connection.is_open:
                await stream_response(self._incoming, rest.head, start)
        finally:
            deadline.cancel()
            rest.close()


def respond_with_cors(incoming: IncomingRequest, rule: Rule | None, response: Response) -> None:
    """Adds the headers of the rule's `cors`, if it has any."""
    if rule and rule.cors:
        response = rule.cors.applied(response, incoming.headers.get("Origin"))
    incoming.respond(response)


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
