"""The temporary proxy that `verify` runs, and the relay between it and the real backend.

The proxy has the rules from the user's file, but its own database and listener, and sends no
notifications, so a run cannot disturb a live installation. Every request to the backend, direct or
through the proxy, passes the relay. The relay counts the copies of a payment, and can lose a
request or a response as a network might.
"""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from proxy.app.service import prepare
from proxy.app.sockets import url_of
from proxy.app.worker import Worker
from proxy.config import Settings
from proxy.config.settings import DatabaseSection, Upstream
from proxy.errors import NoResponse
from proxy.gateway.errors import unrouted_error_response
from proxy.gateway.forwarder import client_for
from proxy.http.client import Client, OutboundClient
from proxy.http.request import IncomingRequest
from proxy.http.server import Server
from proxy.http.server_connection import Bounds
from proxy.messages import FRAMING, OutboundRequest, Response
from proxy.onboarding.verify_report import Reply, Through
from proxy.rules.rule import Rule
from proxy.store import Store

# These limits are arbitrary, and well above what one sample payment needs.
_MAX_RESPONSE_BYTES = 32 << 20
_BOUNDS, _MAX_CONNECTIONS = Bounds(4 << 20, 30), 128

Result = Response | NoResponse
Loss = Literal["request", "response"] | None  # What the relay loses of a payment's first copy.


@dataclass
class Payment:
    """One payment, what is to go wrong with it, and what became of its copies."""

    key: str
    request: OutboundRequest
    through: Through
    lose: Loss
    hangs_up: asyncio.Task[object] | None = None  # A caller to cancel once the backend responds.
    began_at: float = field(default_factory=time.monotonic)
    replies: list[Reply] = field(default_factory=list)  # What the callers got.
    copies: int = 0  # How many reached the relay.
    unguarded: bool = False  # Whether one of those passed the rules with no claim on its key.
    forwards: list[asyncio.Task[Result]] = field(default_factory=list)

    async def results(self) -> list[Result]:
        """Wait for the backend to respond to each copy that was forwarded."""
        return [await each for each in self.forwards]


async def fetch(client: Client, request: OutboundRequest, timeout_s: float) -> Result:
    request = request._replace(timeout_s=timeout_s, max_response_bytes=_MAX_RESPONSE_BYTES)
    try:
        return await OutboundClient(client).fetch(request)
    except NoResponse as error:
        return error


class Relay:
    """Forwards requests to the backend. Only copies of `payment` are counted, and not probes."""

    def __init__(self, url: str, upstream: Upstream, timeout_s: float) -> None:
        # The client resends a request only on a reused connection, so none is kept for reuse.
        self._backend = client_for(upstream.model_copy(update={"keepalive": 0.0}))
        self.url, self.backend_host, self.timeout_s = url, self._backend.host.decode(), timeout_s
        self.payment: Payment | None = None

    async def handle(self, caller: IncomingRequest) -> None:
        body = b"".join(caller.received) + await caller.body.read()
        target = caller.path + (f"?{caller.query}" if caller.query else "")
        # A Host that names the relay is left out, so that the client names the backend instead.
        names_relay = f"http://{caller.headers.get('Host')}" == self.url
        left_out = FRAMING | {"host"} if names_relay else FRAMING
        headers = [
            (name.encode(), value.encode(errors="surrogateescape"))
            for name, value in caller.headers.items()
            if name.lower() not in left_out
        ]
        request = OutboundRequest(caller.method, target, headers, body or None)
        payment = self.payment
        if payment and _identity(payment.request) == _identity(request):
            if payment.through == "rules" and "X-Idempotency-Attempt" not in caller.headers:
                payment.unguarded = True
            response = await self._forward_copy(request, payment)
        else:
            response = await fetch(self._backend, request, self.timeout_s)
        if isinstance(response, Response):
            caller.respond(response)
            await caller.connection.drain()
        else:
            caller.connection.break_off()

    async def _forward_copy(self, request: OutboundRequest, payment: Payment) -> Result | None:
        payment.copies += 1
        lose = payment.lose if payment.copies == 1 else None
        if lose == "request":
            return None
        forward = asyncio.create_task(fetch(self._backend, request, self.timeout_s))
        payment.forwards.append(forward)
        response = await forward
        if payment.hangs_up and payment.hangs_up.cancel():
            await asyncio.wait([payment.hangs_up])
        return None if lose == "response" else response


def _identity(request: OutboundRequest) -> tuple[str, str, bytes]:
    return request.method, request.target.removesuffix("?"), request.body or b""


class TemporaryProxy(NamedTuple):
    url: str
    relay: Relay
    store: Store


def _rule_under_test(rule: Rule) -> Rule:
    """Enforce a shadow rule, and drop custom error bodies so that `verify` can parse errors."""
    mode = "off" if rule.mode == "off" else "enforce"
    return rule.with_changes(mode=mode, errors={}, error_body={})


@asynccontextmanager
async def temporary_proxy(
    file: Settings, database_url: str, backend_timeout_s: float
) -> AsyncIterator[TemporaryProxy]:
    async with AsyncExitStack() as stack:
        relay_socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        relay = Relay(url_of(relay_socket, None), file.upstream, backend_timeout_s)
        server = Server(relay.handle, unrouted_error_response, _BOUNDS, _MAX_CONNECTIONS)
        await server.start(relay_socket, None)
        stack.callback(server.close)
        stack.callback(server.stop_accepting)

        own = {
            "rules": tuple(map(_rule_under_test, file.rules)),
            "upstream": Upstream.model_validate({"url": relay.url, "host": file.upstream.host}),
            "database": DatabaseSection.model_validate({}),
            "notify": (),
            "tls": None,
        }
        settings = file.model_copy(update=own)
        store = Store.connect(database_url, settings)
        stack.callback(store.close)
        membership = await prepare(store, settings, accept_key_change=False)
        listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        worker = Worker(settings, database_url, listening)
        running = asyncio.create_task(worker.run())
        try:
            await worker.open(membership)
            yield TemporaryProxy(url_of(listening, None), relay, store)
        finally:
            await worker.stop(0)
            await running
