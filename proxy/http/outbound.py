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

    async def fetch(self, question: OutboundRequest) -> Response:
        """Raises Unanswered."""
        client, target = self._address(question)
        headers, body = question.headers, question.body
        if not (_WORD.fullmatch(question.method) and _WORD.fullmatch(target)):
            raise NotSent("its target is not printable ASCII")
        if any(not _NAME.fullmatch(name) or _BREAK.search(value) for name, value in headers):
            raise NotSent("one of its headers is malformed")
        if not joined(headers, b"host"):
            headers = [(b"Host", client.host), *headers]
        if body is not None or question.method in ("POST", "PUT", "PATCH"):
            headers = [*headers, (b"Content-Length", b"%d" % len(body or b""))]
        line = f"{question.method} {target} HTTP/1.1\r\n".encode()
        request = b"%b%b\r\n%b" % (line, serialize(headers), body or b"")
        try:
            async with asyncio.timeout(question.timeout_s):
                head_only = question.method == "HEAD"
                with closing(await _ask(client, request, head_only)) as exchange:
                    head, most = await exchange.head, question.max_answer_bytes
                    content = bytearray(head.start)
                    while len(content) <= most and (data := await head.body.readany()):
                        content += data
        except TimeoutError:
            raise NoResponse(f"no answer in {question.timeout_s:g} s") from None
        if question.needs_body and len(content) > most:
            raise NoResponse(f"the answer is over {most / 2**20:g} MiB")
        return Response(head.status, head.headers, bytes(content), head.reason)

    def close(self) -> None:
        for client in self._others.values():
            client.close()

    def _address(self, question: OutboundRequest) -> tuple[Client, str]:
        if question.url is None:
            assert self._backend
            return self._backend, self._backend.prefix + question.target
        url = URL(question.url, encoded=True)
        if (origin := str(url.origin())) not in self._others:
            self._others[origin] = Client(origin)
        start = url.raw_path_qs.removesuffix("/") if question.target else url.raw_path_qs
        return self._others[origin], start + question.target


async def _ask(client: Client, request: bytes, head_only: bool) -> Exchange:
    """A server may close an idle connection just as it is used. Then a new one is tried."""
    exchange = await client.send(request, head_only=head_only)
    if not exchange.connection.idle_since:
        return exchange
    try:
        await exchange.head
    except BaseException as error:
        exchange.close()
        if not isinstance(error, ResponseLost):
            raise
        return await client.send(request, head_only=head_only, may_reuse=False)
    return exchange
