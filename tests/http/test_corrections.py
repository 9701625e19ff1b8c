"""Ordinary requests that must pass, and HTTP's rules for answers."""

import ssl

import pytest

from proxy.errors import NoResponse
from proxy.http.client import Client, OutboundClient
from proxy.messages import OutboundRequest
from tests import rig
from tests.http.support import GUARDED, MIB, PATHS, UNGUARDED, post, reply_to, sending, soon
from tests.rig.certificates import Authority

REPEATABLE = ("User-Agent", "ETag", "Server", "Max-Forwards", "Content-Location", "Content-Range")


async def test_repeats_upgrades_and_dates(proxy, backend):
    types = ["application/json", "Application/JSON; charset=utf-8"]
    repeats = [
        (spell(name), value) for name in REPEATABLE for spell, value in ((str, 1), (str.lower, 2))
    ]
    for path in PATHS:
        request = post(path + "?q=é", [*repeats, *(("Content-Type", each) for each in types)])
        assert (await reply_to(proxy, request)).status == 201
        seen = backend.ledger[-1]
        assert seen.headers[2:14] == [(name.encode(), b"%d" % value) for name, value in repeats]
        assert (seen.target, seen.all("Content-Type")) == (path + "?q=é", types)

        for fatal in (
            [("Host", "other")],
            [("Content-Length", 2)] * 2,
            [("Transfer-Encoding", "chunked")] * 2,
            [("Content-Type", "application/json"), ("Content-Type", "text/plain")],
        ):
            reply = await reply_to(proxy, post(path, repeats + fatal))
            assert reply.code == "request_invalid" and reply.header("Date"), fatal

        backend.script(rig.answer(426, b"", {"Upgrade": "TLS/1.3", "Connection": "Upgrade"}))
        reply = await reply_to(proxy, post(path))
        assert (reply.all("Upgrade"), reply.all("Connection")) == (["TLS/1.3"], ["Upgrade"])
        backend.script(rig.answer(200, b"", {"Upgrade": "h2", "Connection": "Upgrade"}))
        assert not (await reply_to(proxy, post(path))).all("Upgrade")


async def test_an_answer_is_whole_after_a_half_close_in_its_middle(start, by_hand):
    proxy = await start(upstream={"url": by_hand.url}, limits={"response_body": "1KiB"})
    for path in PATHS:
        async with sending(proxy, post(path)) as caller:
            _, _, backend = await by_hand.next()
            backend.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n")
            backend.write(b"Content-Length: %d\r\n\r\n" % (8 * MIB))
            await soon(caller.reader.readuntil(b"\r\n\r\n"))
            caller.writer.write_eof()
            backend.write(bytes(8 * MIB))
            assert len(await soon(caller.reader.read())) == 8 * MIB


async def test_a_tls_answer_with_no_length_needs_close_notify(start, tmp_path):
    authority = Authority(tmp_path, "authority")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*authority.issue("backend").values())

    async def cut(exchange):
        exchange.writer.write(b'HTTP/1.1 201 Created\r\n\r\n{"id": "pa')
        exchange.writer.transport.abort()

    async with rig.Backend(ssl=context) as backend:
        proxy = await start(upstream={"url": backend.url, "ca_file": authority.file})
        backend.script(cut, rig.raw(b"HTTP/1.1 201 Created\r\n\r\nwhole"))
        codes = [(await proxy.pay("cut")).code for _ in range(2)]
        assert codes == ["upstream_failed", "outcome_unknown"]
        assert (await proxy.pay("whole")).body == b"whole"


async def test_a_backend_under_a_path_with_its_own_host(start, backend):
    proxy = await start(upstream={"url": backend.url + "/v1", "host": "rewrite"})
    for path in PATHS:
        for target in (f"{path}?a=/../b", f"http://elsewhere.example{path}?a=/../b"):
            assert (await reply_to(proxy, post(target))).status == 201
            seen = backend.ledger[-1]
            assert seen.target == f"/v1{path}?a=/../b"
            assert seen.all("Host") == [f"127.0.0.1:{backend.port}"]
    await proxy.request("OPTIONS", "*")
    assert backend.ledger[-1].target == "*"
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    backend.script(rig.answer(101, None, upgrade))
    assert (await proxy.request("GET", "/socket", upgrade)).status == 101
    assert backend.ledger[-1].target == "/v1/socket"

    backend.ledger.clear()
    for path in (UNGUARDED, GUARDED):
        for climb in ("/..", "/%2E%2e", "/a/..%2f..", "/..;x", "/a\\..\\.."):
            assert (await reply_to(proxy, post(climb + path))).code == "request_invalid", (
                climb + path
            )
    assert backend.ledger == []


async def test_questions(backend):
    client = Client(backend.url, keepalive_s=rig.PATIENCE)
    fetch = OutboundClient(client).fetch
    for odd in ("\r\nX: 1", "\n", "\r", "\0"):
        for target, headers in (
            ("/" + odd, []),
            ("/", [(b"X", odd.encode())]),
            ("/", [(b"X" + odd.encode(), b"")]),
        ):
            with pytest.raises(NoResponse):
                await fetch(OutboundRequest("GET", target, headers))
    assert backend.connections == 0

    backend.script(rig.charge, rig.reset, rig.charge, rig.reset, rig.reset)
    question = OutboundRequest("GET", "/", [], timeout_s=rig.PATIENCE)
    assert [(await fetch(question)).status for _ in range(2)] == [201, 201]
    with pytest.raises(NoResponse):  # a new connection is tried only once
        await fetch(question)
    assert len(backend.ledger) == 5
    client.close()
