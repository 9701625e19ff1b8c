"""Floods, and what they may cost. The rates are in the benchmark; this is the behaviour."""

import asyncio
import contextlib
import re
import resource
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

from proxy.errors import Overloaded
from proxy.gateway.gateway import _refusal
from tests.rig import Connection, Gate, answer, eventually, raw, sql

MIB = 2**20


@pytest.fixture(autouse=True)
def enough_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def peak_mib(proxy):
    status = Path(f"/proc/{proxy.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


async def test_a_flood_is_refused_cheaply_and_a_quiet_tenant_gets_through(start, backend):
    proxy = await start(limits={"in_flight": 400})  # One tenant can have 358 of these.
    backend.default = gate = Gate()
    admitted = [asyncio.create_task(proxy.pay(f"k{n}", caller="loud")) for n in range(358)]
    await gate.reached(358)

    async def flood(name):
        async with Connection(proxy.port) as connection:
            for number in range(500):
                headers = {"Authorization": "Bearer loud", "Idempotency-Key": f"{name}-{number}"}
                connection.send("POST", "/payments", headers, {"amount": 1})
            return {(await connection.reply()).code for _ in range(500)}

    began = time.monotonic()
    floods = asyncio.gather(*map(flood, range(16)))
    admitted.append(asyncio.create_task(proxy.pay("k", caller="quiet")))
    await gate.reached(359)
    assert await floods == [{"overloaded"}] * 16
    assert await proxy.metric("idempotency_requests_total", outcome="overloaded") == 8000
    assert len(proxy.logged("request", outcome="overloaded")) < 500 * (time.monotonic() - began + 2)
    gate.open()
    assert [(await each).status for each in admitted] == [201] * len(backend.ledger)


async def test_a_calm_burst_is_all_served(proxy):
    async with contextlib.AsyncExitStack() as held:
        callers = [await held.enter_async_context(Connection(proxy.port)) for _ in range(1500)]
        for number, each in enumerate(callers):
            each.send("POST", "/payments", {"Authorization": "a", "Idempotency-Key": f"k{number}"})
        assert [(await each.reply()).status for each in callers] == [201] * 1500


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs Linux")
@pytest.mark.parametrize(
    "respond",
    [answer(201, bytes(2 * MIB)), raw(b"HTTP/1.1 201 Created\r\n\r\n" + bytes(2 * MIB))],
    ids=["with a length", "with none"],
)
async def test_large_responses_wait_in_their_sockets(start, backend, database_url, respond):
    proxy = await start(limits={"buffered": "8MiB"})
    backend.default = gate = Gate(respond)

    async def size_of(number):
        return len((await proxy.pay(f"k{number}")).body)

    sizes = asyncio.gather(*map(size_of, range(150)))
    await gate.reached(150)
    before = peak_mib(proxy)
    gate.open()
    assert await sizes == [2 * MIB] * 150
    assert peak_mib(proxy) - before < 75
    assert not await sql(database_url, "SELECT FROM idempotency_records WHERE state = 'in_doubt'")


def test_a_refusal_does_not_keep_its_request_for_the_garbage_collector():
    class Request:
        pass

    def refuse(_request):
        try:
            raise Overloaded("parsing")
        except Overloaded as error:
            reply = _refusal(error, SimpleNamespace(headers={}), None)
        return reply

    alive = weakref.ref(request := Request())
    reply = refuse(request)
    del request
    assert (reply.outcome, alive()) == ("overloaded", None)


async def test_large_heads_share_half_of_buffered_and_give_it_back(start):
    proxy, padding = await start(limits={"buffered": "4MiB"}), {"X-Padding": "x" * 60_000}
    unfinished = b"POST /payments HTTP/1.1\r\n" + b"X-Padding: %b\r\n" % (b"x" * 60_000) * 4

    async def are_shed():
        return await proxy.metric("idempotency_shed_total", reason="buffered") >= 40 - 9

    async def is_paid():
        return (await proxy.pay("large", headers=padding)).status == 201

    async with contextlib.AsyncExitStack() as held:
        for _ in range(40):
            (await held.enter_async_context(Connection(proxy.port))).writer.write(unfinished)
        await eventually(are_shed)
        assert (await proxy.pay("ordinary")).status == 201
    for _ in range(30):
        await eventually(is_paid)
