"""Stands just before the backend, to count what reaches it and to lose what a network might."""

import asyncio
import socket
import time
from dataclasses import dataclass, field
from typing import Literal

from proxy.config.settings import Upstream
from proxy.errors import NoResponse
from proxy.gateway.forwarder import client_for
from proxy.gateway.responses import refusal_of_no_request
from proxy.http.outbound import OutboundClient
from proxy.http.request import IncomingRequest
from proxy.http.server import Server
from proxy.http.server_connection import Bounds
from proxy.messages import FRAMING, Headers, OutboundRequest, Response

MAX_ANSWER_BYTES = 32 << 20

_BOUNDS, _MAX_CONNECTIONS = Bounds(4 << 20, 30), 128

# What happens to a payment's first copy. "late" holds its answer until `release` is set.
Mishap = Literal["request lost", "answer lost", "late"]


@dataclass
class Tally:
    """What became of the copies of one payment."""

    request: OutboundRequest
    mishap: Mishap | None = None
    began_at: float = field(default_factory=time.monotonic)
    copies: int = 0  # that came to the tap
    unguarded: int = 0  # of those, how many came with no claim
    answers: list[Response] = field(default_factory=list)
    failures: list[NoResponse] = field(default_factory=list)
    passages: list[asyncio.Event] = field(default_factory=list)  # each is set when it has ended
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    release: asyncio.Event = field(default_factory=asyncio.Event)


class Tap:
    def __init__(self, upstream: Upstream, patience_s: float) -> None:
        # `Questions` resends only on a connection that it has used before, and this keeps none.
        backend = client_for(upstream.model_copy(update={"keepalive": 0.0}))
        self.backend_host, self._questions = backend.host, OutboundClient(backend)
        self._patience_s = patience_s
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._host = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.url = f"http://{self._host}"
        self._server = Server(self._handle, refusal_of_no_request, _BOUNDS, _MAX_CONNECTIONS)
        self._tally: Tally | None = None

    async def start(self) -> None:
        await self._server.start(self._socket, None)

    def close(self) -> None:
        self._server.stop_accepting()
        self._server.close()
        self._socket.close()

    def watch(self, request: OutboundRequest, mishap: Mishap | None = None) -> Tally:
        """Other requests, such as probes, pass uncounted."""
        self._tally = Tally(request, mishap)
        return self._tally

    async def _handle(self, caller: IncomingRequest) -> None:
        body = b"".join(caller.received) + await caller.body.read()
        target = caller.path + (f"?{caller.query}" if caller.query else "")
        question = OutboundRequest(
            caller.method,
            target,
            self._headers(caller),
            body or None,
            timeout_s=self._patience_s,
            max_answer_bytes=MAX_ANSWER_BYTES,
        )
        tally = self._tally
        if tally and _essence(tally.request) == _essence(question):
            tally.unguarded += "X-Idempotency-Attempt" not in caller.headers
            answer = await self._pay(question, tally)
        else:
            answer = await self._ask(question, [])
        if answer is None:
            caller.connection.break_off()
        else:
            caller.respond(answer)
            await caller.connection.drain()

    async def _pay(self, question: OutboundRequest, tally: Tally) -> Response | None:
        tally.copies += 1
        mishap = tally.mishap if tally.copies == 1 else None
        if mishap == "request lost":
            return None
        tally.passages.append(ended := asyncio.Event())
        if answer := await self._ask(question, tally.failures):
            tally.answers.append(answer)
        ended.set()
        tally.answered.set()
        if mishap == "late":
            await tally.release.wait()
        return None if mishap == "answer lost" else answer

    async def _ask(self, question: OutboundRequest, failures: list[NoResponse]) -> Response | None:
        try:
            return await self._questions.fetch(question)
        except NoResponse as error:
            failures.append(error)
            return None

    def _headers(self, caller: IncomingRequest) -> Headers:
        """Where the proxy names its upstream, it has named the tap."""
        headers = []
        for name, value in caller.headers.items():
            if name.lower() == "host" and value == self._host:
                headers.append((b"Host", self.backend_host))
            elif name.lower() not in FRAMING:
                headers.append((name.encode(), value.encode(errors="surrogateescape")))
        return headers


def _essence(request: OutboundRequest) -> tuple[str, str, bytes]:
    return request.method, request.target.removesuffix("?"), request.body or b""
