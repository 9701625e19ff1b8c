"""The temporary proxy that `verify` runs, and the relay between it and the real backend.

The proxy has the rules from the user's file, but its own database and listener, and sends no
notifications, so a run cannot disturb a live installation. Every request to the backend, direct or
through the proxy, passes the relay. The relay counts the copies of a payment, and can lose a
request or a response as a network might.
"""

import asyncio
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from proxy.app import embedded
from proxy.app.service import prepare
from proxy.app.worker import Worker
from proxy.config import Settings
from proxy.config.settings import DatabaseSection, Upstream
from proxy.errors import NoResponse
from proxy.gateway.errors import unrouted_error_response
from proxy.gateway.forwarder import client_for
from proxy.http.client import OutboundClient
from proxy.http.request import IncomingRequest
from proxy.http.server import Server
from proxy.http.server_connection import Bounds
from proxy.messages import FRAMING, Headers, OutboundRequest, Response
from proxy.rules.rule import Mode, Rule
from proxy.store import Store

# These limits are arbitrary, and well above what one sample payment needs.
MAX_RESPONSE_BYTES = 32 << 20
_BOUNDS, _MAX_CONNECTIONS = Bounds(4 << 20, 30), 128

# What happens to a payment's first copy. "late" holds its response until `release` is set.
InjectedFailure = Literal["request lost", "response lost", "late"]


@dataclass
class Traffic:
    """What became of the copies of one payment."""

    request: OutboundRequest
    injected: InjectedFailure | None = None
    began_at: float = field(default_factory=time.monotonic)
    copies: int = 0  # How many reached the relay.
    unguarded: int = 0  # How many of those came without a claim on their key.
    responses: list[Response] = field(default_factory=list)
    failures: list[NoResponse] = field(default_factory=list)
    forwards: list[asyncio.Event] = field(default_factory=list)  # Each is set when it has ended.
    responded: asyncio.Event = field(default_factory=asyncio.Event)
    release: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    """Forwards requests to the backend, and records what happens to the payment being watched."""

    def __init__(self, upstream: Upstream, backend_timeout_s: float) -> None:
        # The client resends a request only on a reused connection, so none is kept for reuse.
        backend = client_for(upstream.model_copy(update={"keepalive": 0.0}))
        self.backend_host, self._client = backend.host, OutboundClient(backend)
        self._timeout_s = backend_timeout_s
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._host = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.url = f"http://{self._host}"
        self._server = Server(self._handle, unrouted_error_response, _BOUNDS, _MAX_CONNECTIONS)
        self._traffic: Traffic | None = None

    async def start(self) -> None:
        await self._server.start(self._socket, None)

    def close(self) -> None:
        self._server.stop_accepting()
        self._server.close()
        self._socket.close()

    def watch(self, request: OutboundRequest, injected: InjectedFailure | None = None) -> Traffic:
        """Start counting the copies of this request. Others, such as probes, pass uncounted."""
        self._traffic = Traffic(request, injected)
        return self._traffic

    async def _handle(self, caller: IncomingRequest) -> None:
        body = b"".join(caller.received) + await caller.body.read()
        target = caller.path + (f"?{caller.query}" if caller.query else "")
        request = OutboundRequest(
            caller.method,
            target,
            self._headers(caller),
            body or None,
            timeout_s=self._timeout_s,
            max_response_bytes=MAX_RESPONSE_BYTES,
        )
        traffic = self._traffic
        if traffic and _identity(traffic.request) == _identity(request):
            traffic.unguarded += "X-Idempotency-Attempt" not in caller.headers
            response = await self._forward_payment(request, traffic)
        else:
            response = await self._forward(request, [])
        if response is None:
            caller.connection.break_off()
        else:
            caller.respond(response)
            await caller.connection.drain()

    async def _forward_payment(self, request: OutboundRequest, traffic: Traffic) -> Response | None:
        traffic.copies += 1
        injected = traffic.injected if traffic.copies == 1 else None
        if injected == "request lost":
            return None
        traffic.forwards.append(ended := asyncio.Event())
        if response := await self._forward(request, traffic.failures):
            traffic.responses.append(response)
        ended.set()
        traffic.responded.set()
        if injected == "late":
            await traffic.release.wait()
        return None if injected == "response lost" else response

    async def _forward(
        self, request: OutboundRequest, failures: list[NoResponse]
    ) -> Response | None:
        try:
            return await self._client.fetch(request)
        except NoResponse as error:
            failures.append(error)
            return None

    def _headers(self, caller: IncomingRequest) -> Headers:
        """The headers to forward. A Host that names the relay is changed to name the backend."""
        headers = []
        for name, value in caller.headers.items():
            if name.lower() == "host" and value == self._host:
                headers.append((b"Host", self.backend_host))
            elif name.lower() not in FRAMING:
                headers.append((name.encode(), value.encode(errors="surrogateescape")))
        return headers


def _identity(request: OutboundRequest) -> tuple[str, str, bytes]:
    return request.method, request.target.removesuffix("?"), request.body or b""


class TemporaryProxy(NamedTuple):
    proxy_url: str
    relay: Relay
    store: Store


@contextmanager
def temporary_database() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="idempotency-verify-") as name:
        Path(name).chmod(0o711)  # under root, Postgres runs as another account
        with embedded.attached(Path(name, "data")) as url:
            yield url


def _rule_under_test(rule: Rule) -> Rule:
    """Enforce a shadow rule, and drop custom error bodies so that `verify` can parse errors."""
    mode: Mode = "off" if rule.mode == "off" else "enforce"
    return rule.with_changes(mode=mode, errors={}, error_body={})


@asynccontextmanager
async def temporary_proxy(
    file: Settings, database_url: str, backend_timeout_s: float
) -> AsyncIterator[TemporaryProxy]:
    with (
        closing(Relay(file.upstream, backend_timeout_s)) as relay,
        socket.create_server(("127.0.0.1", 0)) as listening,
    ):
        await relay.start()
        own = {
            "rules": tuple(map(_rule_under_test, file.rules)),
            "upstream": Upstream.model_validate({"url": relay.url, "host": file.upstream.host}),
            "database": DatabaseSection.model_validate({}),
            "notify": (),
            "tls": None,
        }
        settings = file.model_copy(update=own)
        with closing(Store.connect(database_url, settings)) as store:
            membership = await prepare(store, settings, accept_key_change=False)
            worker = Worker(settings, database_url, listening)
            running = asyncio.create_task(worker.run())
            try:
                await worker.open(membership)
                yield TemporaryProxy(f"http://127.0.0.1:{listening.getsockname()[1]}", relay, store)
            finally:
                await worker.stop(0)
                await running
