"""The log's reader pauses, leaves or is shared, and payments go on."""

import asyncio
import fcntl
import json
import os
import subprocess

from prometheus_client import REGISTRY

from proxy.telemetry import logs
from proxy.telemetry.logs import Sink
from tests.rig import COMMAND, Proxy, eventually
from tests.rig.proxy import environment


def dropped():
    return REGISTRY.get_sample_value("idempotency_log_dropped_lines_total")


async def test_a_full_buffer_drops_and_counts_and_the_rest_arrive_in_order(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING_BYTES", 100_000)
    (reader, writer), reports, before = os.pipe(), [], dropped()
    os.set_blocking(writer, False)  # as Node leaves a pipe that it shares
    log = Sink(writer, reports.append)
    for number in range(5000):
        log.write(b"%099d\n" % number, may_wait=True)
    lost = dropped() - before
    assert 3000 < lost < 4000

    with os.fdopen(reader, "rb") as pipe:
        numbers = await asyncio.to_thread(
            lambda: [int(pipe.readline()) for _ in range(5000 - int(lost))]
        )
        assert numbers == sorted(set(numbers))
        await eventually(lambda: sum(reports) == lost)
    log.write(b"to nobody\n")
    await eventually(lambda: dropped() - before == lost + 1)
    os.close(writer)


async def test_a_file_gets_a_turns_first_line_at_once_and_the_rest_at_its_end(tmp_path):
    with (path := tmp_path / "log").open("ab") as file:
        log = Sink(file.fileno(), print)
        for line in (b"a\n", b"b\n", b"c\n"):
            log.write(line, may_wait=True)
        assert path.read_text() == "a\n"
        await asyncio.sleep(0)
        assert path.read_text() == "a\nb\nc\n"


def test_any_text_gives_one_short_line_of_json():
    line = logs._as_json("info", "request", {"key": "a\nb\udcff", "path": "é" * 9000})
    assert (line.count(b"\n"), len(line) <= 4096) == (1, True)
    assert json.loads(line)["key"] == "a\nb\udcff"


async def test_workers_pay_and_stop_while_the_reader_sleeps(backend, database_url):
    reader, writer = os.pipe()
    if hasattr(fcntl, "F_SETPIPE_SZ"):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    proxy = Proxy(backend.url, database_url, workers=2, routes=[{"path": "/**"}])
    proxy.log_path.touch()
    proxy.process = subprocess.Popen(
        [COMMAND, "serve", "--config", proxy.config_path],
        stderr=writer,
        env=environment(),
        process_group=0,
    )
    os.close(writer)

    async def pay(prefix):
        paths = ["/" + "p" * length for length in range(100, 7000, 100)]
        replies = await asyncio.gather(
            *(proxy.pay(prefix + p[:9] + str(len(p)), path=p) for p in paths)
        )
        assert {reply.status for reply in replies} == {201}
        return len(paths)

    def read_requests(count):
        lines = (json.loads(line) for line in pipe)
        requests = (line for line in lines if line["event"] == "request")
        return {next(requests)["key"] for _ in range(count)}

    with os.fdopen(reader, "rb") as pipe:
        try:
            await proxy.ready()
            count = await pay("first")
            assert len(await asyncio.to_thread(read_requests, count)) == count
            await pay("second")
            assert await proxy.stop() == 0
        finally:
            await proxy.close()
