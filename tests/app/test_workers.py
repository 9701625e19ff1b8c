"""`workers: 2`."""

import asyncio
import contextlib
import os
import shutil
from signal import SIGCONT, SIGHUP, SIGKILL, SIGSTOP

from tests.rig import Gate, eventually, run


async def workers_of(proxy):
    listed = await run("-P", proxy.process.pid, "-f", "worker_process", command="pgrep")
    return [int(pid) for pid in listed.stdout.split()]


@contextlib.contextmanager
def paused(pid):
    """Meanwhile the other worker gets every connection."""
    os.kill(pid, SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, SIGCONT)


async def test_workers_share_the_port_the_keys_the_metrics_and_reloads(start, backend):
    proxy = await start(workers=2)
    workers = await workers_of(proxy)
    proxy.configure(routes=[{"name": "new", "path": "/new"}])
    os.killpg(proxy.process.pid, SIGHUP)
    await eventually(lambda: proxy.logged("reloaded"))
    replies = []
    for pid in workers:
        with paused(pid):
            replies.append(await proxy.pay("k", path="/new"))
            await proxy.pay(None, path="/new")
    assert [reply.replayed for reply in replies] == [False, True]
    assert await proxy.metric("idempotency_requests_total", outcome="key_missing") == 2
    assert await proxy.metric("idempotency_request_duration_seconds_count", route="new") == 4
    assert await proxy.metric("idempotency_config_last_reload_successful") == 1
    assert await workers_of(proxy) == workers


async def test_health_checks_fail_only_while_every_worker_is_frozen(start):
    proxy = await start(workers=2)
    first, second = await workers_of(proxy)

    async def checks_say(status):
        replies = [await proxy.api("GET", path) for path in ("/healthz", "/readyz")]
        return {reply.status for reply in replies} == {status}

    with paused(first):
        with paused(second):
            await eventually(lambda: checks_say(503))
        await eventually(lambda: checks_say(200))
        assert (await proxy.pay("k")).status == 201
    assert await workers_of(proxy) == [first, second]


async def test_a_dead_worker_is_replaced_with_the_rules_in_force(start, backend):
    proxy = await start(workers=2, database={"lease": "1s"})
    await proxy.reconfigure(defaults={"max_key_length": 4})
    await proxy.pay("paid")
    backend.script(gate := Gate())
    lost = asyncio.create_task(proxy.pay("lost"))
    await gate.reached()
    assert await proxy.metric("idempotency_in_flight") == 1
    for pid in await workers_of(proxy):
        os.kill(pid, SIGKILL)
    await asyncio.gather(lost, return_exceptions=True)

    assert (await proxy.pay("paid")).replayed
    assert (await proxy.pay("too long")).code == "key_invalid"
    await eventually(lambda: proxy.metric("idempotency_in_doubt"))
    assert await proxy.metric("idempotency_in_flight") == 0
    assert await proxy.metric("idempotency_worker_restarts_total") == 2
    assert await proxy.metric("idempotency_requests_total", outcome="forwarded") == 1


async def test_workers_drain_and_end_if_the_main_process_is_killed(start, backend):
    proxy = await start(workers=2)
    workers = await workers_of(proxy)
    backend.script(gate := Gate())
    call = asyncio.create_task(proxy.pay("k"))
    await gate.reached()
    await proxy.stop(SIGKILL)
    gate.open()
    assert (await call).status == 201

    async def have_ended():
        states = await run("-o", "state=", "-p", ",".join(map(str, workers)), command="ps")
        return set(states.stdout.split()) <= {"Z"}

    await eventually(have_ended)


async def test_counts_outlive_their_folder_and_health_follows_the_workers(start, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    env = {"TMPDIR": str(temporary), "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "absent")}
    proxy = await start(workers=2, env=env)

    async def forwarded():
        return await proxy.metric("idempotency_requests_total", outcome="forwarded")

    async def is_unhealthy():
        replies = [await proxy.api("GET", path) for path in ("/healthz", "/readyz")]
        return {(each.status, each.body) for each in replies} == {(503, b"no worker is running\n")}

    await proxy.pay("first")
    shutil.rmtree(temporary)
    await proxy.pay("second")
    assert await forwarded() == 2

    shutil.rmtree(temporary)
    for pid in await workers_of(proxy):
        os.kill(pid, SIGKILL)
    await eventually(is_unhealthy)
    await proxy.ready()
    assert (await proxy.pay("third")).status == 201
    assert await forwarded() == 3
    assert await proxy.metric("idempotency_request_duration_seconds_count") == 3
    assert await proxy.metric("idempotency_request_duration_seconds_bucket", le="+Inf") == 3
    assert await proxy.metric("idempotency_worker_restarts_total") == 2
    owners = {int(path.stem.rpartition("_")[2]) for path in temporary.glob("*/*.db")}
    assert owners and owners <= set(await workers_of(proxy))

    assert await proxy.stop() == 0
    assert [line["event"] for line in proxy.logged()][-2:] == ["draining", "stopped"]
    assert not list(temporary.iterdir())
