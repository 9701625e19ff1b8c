"""Few files, many routes, and a database that reads but cannot commit."""

import asyncio
import contextlib
import gc
import weakref
from unittest.mock import AsyncMock

from proxy import background
from proxy.admin.context import WriteCheck
from proxy.app import admin_listener, resources
from proxy.http.sockets import METER
from proxy.store import Store
from tests.rig import COMMAND, Cluster, Connection, Gate, eventually, sql


async def test_with_few_files_health_checks_and_the_database_keep_theirs(start, backend, tmp_path):
    (command := tmp_path / "limited").write_text(f'#!/bin/sh\nulimit -n 256\nexec "{COMMAND}" "$@"')
    command.chmod(0o755)
    proxy = await start(command=command)
    [warning] = proxy.logged("open files")
    assert (warning["files"], "ulimit" in warning["cure"]) == (256, True)

    backend.default = gate = Gate()
    calls = [asyncio.create_task(proxy.pay(f"k{n}", caller=f"c{n}")) for n in range(150)]
    await eventually(lambda: gate.arrived + sum(call.done() for call in calls) == len(calls))
    assert 0 < gate.arrived <= warning["in_flight"]
    async with contextlib.AsyncExitStack() as held:
        silent = [
            await held.enter_async_context(Connection(proxy.admin_port))
            for _ in range(3 * admin_listener.MAX_CONNECTIONS)
        ]
        assert (await proxy.api("GET", "/readyz")).status == 200
        assert await silent[0].reader.read() == b""
    gate.open()
    replies = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(getattr(reply, "status", None) == 201 for reply in replies) == len(backend.ledger)
    assert await proxy.stop() == 0
    assert not proxy.logged(level="error")
    assert [line["event"] for line in proxy.logged()][-2:] == ["draining", "stopped"]


async def test_readiness_sees_that_the_synchronous_standby_is_gone(start):
    async with Cluster() as cluster:
        proxy = await start(database={"url": cluster.url, "timeout": "1s"})

        async def require(standby, status):
            await sql(cluster.url, f"ALTER SYSTEM SET synchronous_standby_names = '{standby}'")
            await sql(cluster.url, "SELECT pg_reload_conf()")

            async def has_status():
                return (await proxy.api("GET", "/readyz")).status == status

            await eventually(has_status)

        await require("gone", 503)
        assert (await proxy.api("GET", "/healthz")).status == 200
        await require("", 200)


async def test_a_crowd_of_checkers_shares_one_write(proxy, database_url):
    with contextlib.closing(Store(database_url, timeout_s=30, lease_s=30)) as store:
        store.health.is_writable = write = AsyncMock(wraps=store.health.is_writable)
        check = WriteCheck(store)
        assert all(await asyncio.gather(*(check.passes() for _ in range(50))))
        assert write.await_count == 1


async def test_received_bytes_bring_a_collection_on():
    class Request:
        pass

    request = Request()
    request.cycle, alive = request, weakref.ref(request)
    collecting = asyncio.create_task(background.run([resources.collection_job()]))
    gc.disable()
    try:
        del request
        await asyncio.sleep(0)
        assert alive()
        METER.received_bytes += 64 * 1024 * 1024
        await eventually(lambda: alive() is None)
    finally:
        gc.enable()
        collecting.cancel()
