"""The engine's way to send: one guarded request to the backend, and its answer into memory.

The backend, as the configuration describes it.
"""

import ssl
from functools import partial
from typing import NamedTuple

from proxy.config.settings import Upstream
from proxy.engine.request import GuardedRequest, Receive
from proxy.errors import SetupError
from proxy.http.client import Client, Exchange
from proxy.http.client_connection import Head
from proxy.http.request import NOT_FORWARDED, IncomingRequest
from proxy.messages import Response

_REPLACED = NOT_FORWARDED | {b"x-idempotency-attempt"}
_REPLACED_TO_ASK_UNENCODED = _REPLACED | {b"accept-encoding"}


class Unread(NamedTuple):
    """The rest of an answer that is too large to keep."""

    head: Head
    exchange: Exchange

    def close(self) -> None:
        self.exchange.close()


class HttpForwarder:
    __slots__ = ("_backend", "_call", "_caller", "_max_answer_bytes")

    def __init__(
        self, caller: IncomingRequest, call: GuardedRequest, backend: Client, max_answer_bytes: int
    ) -> None:
        self._caller, self._call, self._backend = caller, call, backend
        self._max_answer_bytes = max_answer_bytes

    @property
    def has_caller_left(self) -> bool:
        return not self._caller.connection.is_open

    async def send(self, attempt: str, traceparent: bytes | None, not_after: float) -> Receive:
        caller, backend, unencoded = self._caller, self._backend, self._call.rule.ask_unencoded
        replaced = _REPLACED_TO_ASK_UNENCODED if unencoded else _REPLACED
        fields = caller.fields(backend, replaced | {b"traceparent"} if traceparent else replaced)
        fields.append((b"X-Idempotency-Attempt", attempt.encode()))
        if unencoded and "Accept-Encoding" in caller.headers:  # so any caller can read the replay
            fields.append((b"Accept-Encoding", b"identity"))
        if traceparent:
            fields.append((b"traceparent", traceparent))
        request = caller.request(backend, fields, self._call.request.body.content)
        head_only = caller.method == "HEAD"
        exchange = await backend.send(request, not_after=not_after, head_only=head_only)
        return partial(self._receive, exchange)

    async def _receive(self, exchange: Exchange) -> Response:
        rest = None
        try:
            head, most, reservation = (
                await exchange.head,
                self._max_answer_bytes,
                self._call.reservation,
            )
            body = bytearray()
            is_too_large = (head.length or 0) > most
            while not (is_too_large or head.body.at_eof()) and (data := await head.body.readany()):
                body += data
                if not (is_too_large := len(body) > most):
                    await reservation.take_for_answer(len(data))
            if is_too_large:
                rest = Unread(head, exchange)
            elif head.start:
                await reservation.take_for_answer(len(head.start))
            content = head.start or bytes(body)
            return Response(head.status, head.headers, content, head.reason, False, rest)
        finally:
            if rest is None:
                exchange.close()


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
