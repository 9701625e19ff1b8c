"""The server alone, in this process, so that a test can hold its loop still."""

import asyncio
import contextlib
import errno
import socket
import ssl
import sys
import time

import pytest
import uvloop

from proxy.http.server import Server
from proxy.http.server_connection import Bounds
from proxy.http.sockets import HALF_CLOSE_S
from proxy.messages import Response
from tests import rig
from tests.http.support import MIB, post, soon
from tests.rig.certificates import Authority

READ_TIMEOUT_S = 60
STATUSES = {"overloaded": 503, "request_timeout": 408}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_INFO and MSG_MORE")


class Listening(socket.socket):
    failures = 0

    def accept(self):
        if self.failures:
            self.failures -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        return super().accept()


class Stage:
    """Sheds /shed at once, and holds other requests until `go`."""

    def __init__(self, stack):
        self.callers, self.go, self._stack = {}, asyncio.Event(), stack
        self.listening = Listening()
        self.listening.bind(("127.0.0.1", 0))
        self.listening.listen(1024)
        self.port = self.listening.getsockname()[1]

    async def start(self, limit=1000, tls=None):
        server = Server(
            self._handle,
            lambda problem: Response(STATUSES[problem.code], [], b""),
            Bounds(1024, READ_TIMEOUT_S),
            limit,
        )
        await server.start(self.listening, tls)
        for step in (server.close, server.stop_accepting, self.go.set):
            self._stack.callback(step)

    def send(self, data):
        """Without giving the loop a turn."""
        raw = self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port)))
        raw.sendall(data)
        raw.setblocking(False)
        return raw

    async def _handle(self, caller):
        self.callers[caller.path] = caller
        if caller.path != "/shed":
            await self.go.wait()
        caller.respond(Response(503 if caller.path == "/shed" else 200, [], b""))


def staged(test):
    async def run(*arguments):
        with contextlib.ExitStack() as stack:
            await test(Stage(stack), *arguments)

    def on_uvloop(tmp_path):
        uvloop.run(run(tmp_path))

    on_uvloop.__name__ = test.__name__
    return on_uvloop


async def status_on(raw):
    return (await soon(asyncio.get_running_loop().sock_recv(raw, 4096)))[9:12]


@staged
async def test_a_slow_loop_takes_a_burst_in_few_turns(stage, _):
    await stage.start()
    for number in range(300):
        stage.send(post(f"/{number}"))
    for _ in range(15):
        time.sleep(0.02)
        await asyncio.sleep(0)
    assert len(stage.callers) == 300


@staged
async def test_a_burst_past_the_limit_is_refused_aloud(stage, _):
    await stage.start(limit=40)
    burst = [stage.send(post(f"/{number}")) for number in range(200)]
    assert {await status_on(raw) for raw in burst[40:]} == {b"503"}
    assert [caller.may_stream for caller in stage.callers.values()].count(True) == 30
    stage.go.set()
    assert {await status_on(raw) for raw in burst[:40]} == {b"200"}
    assert await status_on(stage.send(post("/later"))) == b"200"  # an idle one gave way


@staged
async def test_silent_handshakes_give_way(stage, tmp_path):
    authority = Authority(tmp_path, "authority")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*authority.issue("listener").values())
    await stage.start(limit=8, tls=context)
    silent = [stage.send(b"") for _ in range(30)]
    stage.go.set()
    trust = authority.client_context()
    reader, writer = await soon(asyncio.open_connection("127.0.0.1", stage.port, ssl=trust))
    writer.write(post("/"))
    assert b" 200 " in await soon(reader.readline())
    assert await status_on(silent[0]) == b""
    writer.transport.abort()


@staged
async def test_accepting_goes_on_after_the_files_ran_out(stage, _):
    stage.listening.failures = 2
    await stage.start()
    assert await status_on(stage.send(post("/shed"))) == b"503"
    assert stage.listening.failures == 0


def send_and_half_close(raw, data):
    """The data and the FIN share one segment, so no pause of this process can come between them."""
    raw.sendall(data, socket.MSG_MORE)
    raw.shutdown(socket.SHUT_WR)


@linux_only
@staged
async def test_a_half_closed_caller_gets_one_timeout_while_its_response_streams(stage, _):
    await stage.start()
    send_and_half_close(stage.send(b""), post("/"))
    connection = (await rig.eventually(lambda: stage.callers.get("/"))).connection
    connection.on_lost = lambda: None  # as the gateway sets it for a stream
    connection.drop_if_stalled(asyncio.get_running_loop().time())
    assert connection.is_open

    def is_dropped():
        connection.drop_if_stalled(asyncio.get_running_loop().time() + 2 * READ_TIMEOUT_S)
        return not connection.is_open

    await rig.eventually(is_dropped)


@staged
async def test_an_idle_connection_outlasts_the_read_timeout_but_a_begun_head_does_not(stage, _):
    await stage.start()
    raw = stage.send(post("/shed"))
    assert await status_on(raw) == b"503"
    connection = stage.callers["/shed"].connection
    now = asyncio.get_running_loop().time
    connection.drop_if_stalled(now() + 2 * READ_TIMEOUT_S)
    assert connection.is_open

    raw.sendall(b"POST /")
    await rig.eventually(lambda: connection.requests.unread)
    connection.drop_if_stalled(now() + 2 * READ_TIMEOUT_S)
    assert await status_on(raw) == b"408"


@linux_only
@staged
async def test_who_left_while_the_loop_stood_still(stage, _):
    await stage.start()
    left, stays = accepted = [stage.send(post("/shed")) for _ in range(2)]
    for raw in accepted:
        await status_on(raw)
    left.sendall(post("/left"))
    send_and_half_close(stays, post("/stays"))
    queued = stage.send(post("/queued-left"))
    send_and_half_close(stage.send(b""), post("/queued-stays"))
    time.sleep(2 * HALF_CLOSE_S)
    left.close()
    queued.close()

    await rig.eventually(lambda: {"/left", "/queued-stays"} <= stage.callers.keys())
    await rig.eventually(lambda: not stage.callers["/left"].connection.is_open)
    assert "/queued-left" not in stage.callers
    assert all(stage.callers[path].connection.is_open for path in ("/stays", "/queued-stays"))


@staged
async def test_a_shed_body_is_skipped_up_to_a_bound(stage, _):
    await stage.start()
    smuggled = post("/smuggled")
    async with rig.Connection(stage.port) as caller:
        for size in (len(smuggled), 900_000):
            caller.writer.write(post("/shed", [("Content-Length", size)], b""))
            assert (await caller.reply()).header("Connection") is None
            caller.writer.write(smuggled.ljust(size))
        caller.writer.write(post("/shed", body=bytes(8 * MIB)))
        assert (await caller.reply()).header("Connection") == "close"
    async with rig.Connection(stage.port) as caller:
        caller.writer.write(post("/shed", [("Content-Length", 2), ("Expect", "100-continue")], b""))
        assert (await caller.reply()).header("Connection") == "close"
    assert list(stage.callers) == ["/shed"]
