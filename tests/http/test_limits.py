"""Each of `limits` holds, and nothing that a caller does holds anything for ever."""

import asyncio
import contextlib
import gzip
import os
import resource
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests import rig
from tests.http.support import (
    GUARDED,
    MIB,
    PATHS,
    UNGUARDED,
    how_it_ends,
    memory,
    new_key,
    post,
    reply_to,
    sending,
    soon,
)

CHUNKED = [("Transfer-Encoding", "chunked")]
JSON = {"Content-Type": "application/json"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")


async def test_sizes(start, backend):
    limits = {"header": "1KiB", "request_body": "1KiB", "response_body": "1KiB"}
    proxy = await start(limits=limits)
    for path in PATHS:
        assert (await reply_to(proxy, post(path, [("X", "s" * 1024)]))).status == 201
        served = len(backend.ledger)
        for request, fault in (
            (post(path, [("X", "s" * 1025)]), "size limit"),
            (post(f"{path}?{'s' * 1024}"), "size limit"),
            (post(path, [("X", "s" * 1000)] * 300), "size limit"),
            (b"POST / HTTP/1.1\r\nX: " + b"s" * 8 * MIB, "size limit"),
            (post(path, [("X", "s")] * 512), "more than 512 headers"),
            (post(path, CHUNKED, b"1;" + b"s" * 8 * MIB), "malformed"),
            (post(path, CHUNKED, b"0\r\n" + b"X: %b\r\n" % (b"s" * 1000) * 5000), "malformed"),
        ):
            reply = await reply_to(proxy, request)
            assert (reply.status, reply.code) == (400, "request_invalid")
            assert fault in reply.json["detail"]
        assert len(backend.ledger) == served
    assert "ssss" not in proxy.log

    backend.ledger.clear()
    for headers, body in (
        ([], bytes(1025)),
        ([], bytes(8 * MIB)),  # the refusal is not lost although the caller still sends
        (CHUNKED, b"1\r\nx\r\n" * 1025),
        ([("Content-Length", 2**62)], b""),
        ([("Content-Length", 1025), ("Expect", "100-continue")], b""),
    ):
        reply = await reply_to(proxy, post(GUARDED, headers, body, key="key"))
        assert (reply.status, reply.code) == (413, "body_too_large")
    assert backend.ledger == []
    assert (await reply_to(proxy, post(GUARDED, body=bytes(1024), key="key"))).status == 201

    for size, retried in ((1024, 201), (1025, 410), (3 * MIB, 410)):
        body = os.urandom(size)
        for behaviour in (rig.answer(201, body), rig.raw(b"HTTP/1.1 201 X\r\n\r\n" + body)):
            backend.script(behaviour)
            key = new_key()
            assert (await proxy.pay(key)).body == body
            assert (await proxy.pay(key)).status == retried
            assert len(backend.received(key)) == 1


async def test_in_flight_and_buffered(start, backend):
    proxy = await start(limits={"in_flight": 3, "buffered": "1MiB"}, defaults={"wait": "30s"})
    for keys, body, refused in (("aab", b"{}", b"{}"), ("c", bytes(600_000), bytes(600_000))):
        backend.on(GUARDED, gate := rig.Gate())
        held = [asyncio.create_task(proxy.pay(key, body)) for key in keys]

        async def all_are_held(count=len(keys)):  # noqa: B008
            return await proxy.metric("idempotency_in_flight") == count

        await rig.eventually(all_are_held)
        reply = await proxy.pay(key := new_key(), refused)
        assert (reply.status, reply.code, reply.header("Retry-After")) == (503, "overloaded", "1")
        assert (await proxy.pay(None, refused, path=UNGUARDED)).status == 201
        gate.open()
        assert {(await each).status for each in held} == {201}
        assert (await proxy.pay(key, refused)).status == 201
        assert len(backend.received(key)) == 1

    # Answers cannot be refused: together they are over the limit, and they take turns.
    large = os.urandom(2 * MIB)
    backend.on(GUARDED, gate := rig.Gate(then=rig.answer(201, large)))
    payments = asyncio.gather(*(proxy.pay(key) for key in "xyz"))
    await gate.reached(3)
    gate.open()
    assert [reply.body == large for reply in await payments] == [True] * 3
    assert (await proxy.pay("x")).body == large

    # One that stalls over the limit keeps new requests out, but holds up no other answer.
    stalling = rig.raw(b"HTTP/1.1 201 X\r\n\r\n" + large, close=False)
    backend.on(GUARDED, gate := rig.Gate(then=rig.answer(201, large)))
    whole = asyncio.create_task(proxy.pay("whole"))
    await gate.reached()
    backend.on(GUARDED, stalling)
    async with sending(proxy, post(GUARDED)):

        async def is_full():
            return (await proxy.pay(None, b"")).code == "overloaded"

        await rig.eventually(is_full)
        gate.open()
        assert (await whole).body == large


async def trickle(proxy, start, drop):
    """The answer to a request that never ends, though it never falls silent either."""
    async with sending(proxy, start) as connection:
        reply = asyncio.create_task(connection.reply())
        while not reply.done():
            connection.writer.write(drop)
            await asyncio.wait([reply], timeout=0.05)
        return reply.result()


async def despite_pauses(attempt):
    """A pause of the machine can make a prompt caller look slow, so it may try again."""

    async def succeeds():
        with contextlib.suppress(ConnectionError, EOFError):
            return await attempt()

    return await rig.eventually(succeeds)


async def test_slow_senders(start, backend):
    proxy = await start(limits={"read_timeout": "1s"})
    endless = [("Content-Length", MIB)]

    async def second_head():
        async with sending(proxy, post(UNGUARDED) + b"POST /") as connection:
            await connection.reply()
            return await connection.reply()

    async with (
        sending(proxy, b"") as silent,
        rig.Connection(proxy.admin_port) as admin,
    ):
        admin.writer.write(b"GET /healthz HTTP/1.1\r\n")
        replies = await asyncio.gather(
            trickle(proxy, b"POST /payments HTTP/1.1\r\nX: ", b"x"),
            trickle(proxy, post(GUARDED, endless, key="key"), b"x"),
            trickle(proxy, post(GUARDED, CHUNKED, b"1;", key="key"), b"x"),
            reply_to(proxy, post(UNGUARDED, endless)),
            second_head(),
        )
        assert [(each.status, each.code) for each in replies] == [(408, "request_timeout")] * 5
        await how_it_ends(silent.reader)
        await how_it_ends(admin.reader)

    # Neither an idle connection nor an unguarded upload that keeps moving is cut off. Each lasts
    # longer than the timeout however fast the machine is, so a proxy that cuts them never passes.
    async def idles_and_uploads():
        async with sending(proxy, post(UNGUARDED)) as kept:
            await kept.reply()
            await asyncio.sleep(1.5)
            kept.writer.write(post(UNGUARDED, [("Content-Length", 30)], b""))
            for _ in range(30):
                kept.writer.write(b"x")
                await asyncio.sleep(0.05)
            return (await kept.reply()).status == 201

    await despite_pauses(idles_and_uploads)
    assert (await reply_to(proxy, post(GUARDED, key="key"))).status == 201
    assert len(backend.received("key")) == 1


async def test_slow_readers(start, backend):
    proxy = await start(limits={"read_timeout": "1s"})
    large = os.urandom(9 * MIB)
    backend.default = rig.answer(201, large)
    for path in PATHS:
        async with rig.Connection(proxy.port) as deaf:
            raw = deaf.writer.get_extra_info("socket")
            deaf.writer.transport.pause_reading()
            deaf.writer.write(post(path, key="key"))
            await rig.eventually(lambda raw=raw: raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
    assert await proxy.metric("idempotency_in_flight") == 0

    # One that left at once looks like one that has only shut its sending side.
    backend.script(gate := rig.Gate())
    async with sending(proxy, post(UNGUARDED)) as gone:
        await gate.reached()
        gone.writer.write_eof()
        assert await how_it_ends(backend.ledger[-1].reader) == "reset"
    retry = await despite_pauses(lambda: reply_to(proxy, post(GUARDED, key="key")))
    assert retry.replayed and retry.body == large


async def test_idle_connections_lock_no_payment_out(start, backend, tmp_path):
    command = tmp_path / "with-few-files"
    command.write_text(f'#!/bin/sh\nulimit -n 124\nexec "{rig.COMMAND}" "$@"\n')  # 20 connections
    command.chmod(0o755)
    proxy = await start(command=command)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(150):
            await stack.enter_async_context(sending(proxy, b"POST /"))
            await proxy.api("GET", "/healthz")  # so that they come one by one
        assert (await proxy.pay("key")).status == 201

        backend.default = gate = rig.Gate()
        held = []
        for count in range(1, 21):
            path = UNGUARDED if count <= 15 else GUARDED
            held.append(asyncio.create_task(proxy.pay(new_key(), path=path)))
            await gate.reached(count)
            if count == 15:  # the rest is kept for payments
                assert (await proxy.request("GET", UNGUARDED)).code == "overloaded"
        assert (await proxy.pay("key")).code == "overloaded"
        gate.open()
        assert {(await each).status for each in held} == {201}
        assert (await proxy.pay("key")).replayed


@linux_only
async def test_under_a_cap_on_memory(start, backend):
    routes = [{"path": GUARDED}, {"path": "/keyed-in-body", "key": "body:key"}]
    proxy = await start(limits={"buffered": "16MiB", "request_body": "4MiB"}, routes=routes)
    gzipped = {"Content-Encoding": "gzip", **JSON}
    bomb = gzip.compress(bytes(16 * MIB), 9) * 64  # 1 GiB, if it were inflated
    await proxy.pay("warm")
    cap = memory(proxy.process, "VmData") + 96 * MIB
    resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (cap, cap))

    for path in PATHS:
        assert (await proxy.pay(new_key(), bomb, path=path, headers=gzipped)).status == 201
        assert backend.ledger[-1].body == bomb

    # 320 MiB at once, of which each body lacks its last byte.
    unfinished = bytes(4 * MIB - 1)
    async with contextlib.AsyncExitStack() as stack:
        replies = []
        for _ in range(80):
            head = post(GUARDED, [("Content-Length", 4 * MIB)], b"")
            connection = await stack.enter_async_context(sending(proxy, head))
            connection.writer.write(unfinished)
            replies.append(asyncio.create_task(connection.reply()))
            stack.callback(replies[-1].cancel)
        await rig.eventually(lambda: sum(reply.done() for reply in replies) >= 76)
        assert {reply.result().code for reply in replies if reply.done()} == {"overloaded"}

    async def is_served():
        return (
            await proxy.pay(new_key(), b'["%b"]' % (b"x" * 3 * MIB), headers=JSON)
        ).status == 201

    await rig.eventually(is_served)

    vast_key = {"key": f'"{"k" * 3 * MIB}"'}
    assert (await proxy.pay(None, vast_key, path="/keyed-in-body")).status == 400

    # Parsed whole, a body of this shape would not fit.
    costly = b"[%b0]" % (b"[[[[]]]]," * 400_000)
    assert (await proxy.pay("costly", costly, headers=JSON)).status == 201
    assert (await proxy.pay("warm")).replayed


def helpers_of(proxy):
    """The processes in which large bodies are read."""
    tasks = Path(f"/proc/{proxy.process.pid}/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    return [
        int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]


@linux_only
async def test_a_large_body_stalls_neither_payments_nor_leases(start, backend, database_url):
    proxy = await start(database={"lease": "2s"})
    large = b"[%b0]" % (b"[[]]," * 40_000)
    deep = b"[" * MIB
    assert (await proxy.pay("deep", deep, headers=JSON)).status == 201
    backend.script(gate := rig.Gate())
    held = asyncio.create_task(proxy.pay("held"))
    await gate.reached()

    # However long that work takes: here it takes until the test says so.
    [helper] = helpers_of(proxy)
    os.kill(helper, signal.SIGSTOP)
    stuck = asyncio.create_task(proxy.pay("large", large, headers=JSON))
    leases = set()

    async def is_renewed_twice():
        assert (await proxy.pay(new_key())).status == 201
        query = "SELECT lease_until FROM idempotency_records WHERE key = 'held'"
        leases.add((await rig.sql(database_url, query))[0][0])
        return len(leases) == 3

    await rig.eventually(is_renewed_twice)
    assert not stuck.done()
    gate.open()
    assert (await held).status == 201

    os.kill(helper, signal.SIGKILL)  # as when memory runs out
    assert (await soon(stuck)).code == "overloaded"
    assert (await proxy.pay("large", large, headers=JSON)).status == 201
    assert len(backend.received("large")) == 1


@linux_only
async def test_abandoned_bodies_do_not_pile_up(start, backend):
    proxy = await start()
    await proxy.pay("warm")
    before = memory(proxy.process)
    for _ in range(100):
        async with sending(proxy, post(GUARDED, [("Content-Length", 9 * MIB)], b"")) as connection:
            connection.writer.write(bytes(8 * MIB))
            connection.writer.write_eof()
            await how_it_ends(connection.reader)
    assert memory(proxy.process) - before < 400 * MIB  # of 800


@linux_only
async def test_a_full_log_costs_no_caller_an_answer(start, backend):
    proxy = await start()
    limit = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (1, limit[1]))
    assert (await proxy.pay("paid")).status == 201
    assert (await proxy.pay("paid")).replayed
    await backend.stop()
    for _ in range(2):  # it warns, and frees the key
        assert (await proxy.pay("unsent")).code == "upstream_unreachable"

    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, limit)
    await proxy.pay("later")
    await rig.eventually(lambda: proxy.logged(event="request", key="later"))
