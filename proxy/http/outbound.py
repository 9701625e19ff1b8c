"""The proxy's own requests, each of which is safe to repeat. No redirect is followed."""

import asyncio
import re
from contextlib import closing

from yarl import URL

from proxy.errors import NoResponse, NotSent, ResponseLost
from proxy.http.client import Client, Exchange
from proxy.messages import OutboundRequest, Response, joined, serialize

_WORD = re.compile(r"[!-~]+")
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_BREAK = re.compile(rb"[\r\n\0]")


class OutboundClient:
    def __init__(self, backend: Client | None = None) -> None:
        self._backend = backend
        self._others: dict[str, Client] = {}  # by origin; only the configuration names them

    async def fetch(self, request: OutboundRequest) -> Response:
        """Raises NoResponse."""
        client, target = self._address(request)
        headers, body = request.headers, request.body
        if not (_WORD.fullmatch(request.method) and _WORD.fullmatch(target)):
            raise NotSent("its target is not printable ASCII")
        if any(not _NAME.fullmatch(name) or _BREAK.search(value) for name, value in headers):
            raise NotSent("one of its headers is malformed")
        if not joined(headers, b"host"):
            headers = [(b"Host", client.host), *headers]
        if body is not None or request.method in ("POST", "PUT", "PATCH"):
            headers = [*headers, (b"Content-Length", b"%d" % len(body or b""))]
        line = f"{request.method} {target} HTTP/1.1\r\n".encode()
        data = b"%b%b\r\n%b" % (line, serialize(headers), body or b"")
        try:
            async with asyncio.timeout(request.timeout_s):
                head_only = request.method == "HEAD"
                with closing(await _send_with_retry(client, data, head_only)) as exchange:
                    head, limit = await exchange.head, request.max_answer_bytes
                    content = bytearray(head.start)
                    while len(content) <= limit and (piece := await head.body.readany()):
                        content += piece
        except TimeoutError:
            raise NoResponse(f"no answer in {request.timeout_s:g} s") from None
        if request.needs_body and len(content) > limit:
            raise NoResponse(f"the answer is over {limit / 2**20:g} MiB")
        return Response(head.status, head.headers, bytes(content), head.reason)

    def close(self) -> None:
        for client in self._others.values():
            client.close()

    def _address(self, request: OutboundRequest) -> tuple[Client, str]:
        if request.url is None:
            assert self._backend
            return self._backend, self._backend.prefix + request.target
        url = URL(request.url, encoded=True)
        if (origin := str(url.origin())) not in self._others:
            self._others[origin] = Client(origin)
        start = url.raw_path_qs.removesuffix("/") if request.target else url.raw_path_qs
        return self._others[origin], start + request.target


async def _send_with_retry(client: Client, data: bytes, head_only: bool) -> Exchange:
    """A server may close an idle connection just as it is used. Then a new one is tried."""
    exchange = await client.send(data, head_only=head_only)
    if not exchange.connection.idle_since:
        return exchange
    try:
        await exchange.head
    except BaseException as error:
        exchange.close()
        if not isinstance(error, ResponseLost):
            raise
        return await client.send(data, head_only=head_only, may_reuse=False)
    return exchange
