"""The sample backend, and the tour that `demo` gives."""

import asyncio
import contextlib
import io
import os
import re
import subprocess
import sys
from signal import SIGINT, SIGKILL

import pytest
from rich.console import Console

from proxy.cli.demo import _address
from proxy.demo.backend import Payments
from proxy.demo.tour import Tour, TourFailed
from tests.rig import COMMAND, eventually, free_port, request, run
from tests.rig.proxy import PAYMENT, environment


@pytest.fixture
async def sample(aiohttp_client):
    return await aiohttp_client(Payments().application())


async def test_the_backend_runs_by_itself_and_charges_for_every_request():
    port = free_port()

    async def listening():
        with contextlib.suppress(OSError):
            return await request(port, "GET", "/ledger")

    command = [sys.executable, "-m", "proxy.demo", "--listen", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            await eventually(listening)
            paid = [await request(port, "POST", "/payments", body=PAYMENT) for _ in range(2)]
            await request(port, "POST", "/payments", body={**PAYMENT, "reference": "\x1b[2J"})
            found = await request(port, "GET", "/payments?reference=order-1")
        finally:
            process.terminate()
        printed = process.stdout.read()
    assert found.json == {"data": [reply.json for reply in paid]}
    assert printed.count("charged") == 3
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("headers", "body", "field"),
    [
        ({}, b"{", "body"),
        ({}, {**PAYMENT, "amount": "ten"}, "amount"),
        ({"x-demo-delay": "soon"}, PAYMENT, "X-Demo-Delay"),
        ({"X-Demo-Drop": "yes"}, PAYMENT, "X-Demo-Drop"),
    ],
)
async def test_the_backend_names_bad_input_and_charges_nothing(sample, headers, body, field):
    reply = await request(sample.port, "POST", "/payments", headers, body)
    assert reply.status == 400
    assert reply.json["error"]["message"].startswith(field)
    assert (await request(sample.port, "GET", "/ledger")).json == {"data": []}


async def test_the_tour_fails_if_nothing_guards_the_backend(aiohttp_client):
    payments = Payments()
    sample = await aiohttp_client(payments.application())
    url = f"http://127.0.0.1:{sample.port}"
    with pytest.raises(TourFailed, match="One charge"):
        await Tour(sample.session, Console(file=io.StringIO()), url, url, payments).run()


def test_a_busy_port_is_avoided(backend):
    free = free_port()
    assert _address(backend.port) == "127.0.0.1:0"
    assert _address(free) == f"127.0.0.1:{free}"


async def test_the_demo_serves_what_it_prints_until_ctrl_c(folder):
    output, scratch = folder / "output", folder / "tmp"
    scratch.mkdir()
    scratch.chmod(0o755)
    # The demo must not use a database that the user has set for their own proxy.
    own_database = f"postgresql://127.0.0.1:{free_port()}/real"
    env = environment({"TMPDIR": str(scratch), "IDEMPOTENCY_PROXY_DATABASE_URL": own_database})
    with output.open("w") as file:
        demo = subprocess.Popen(
            [COMMAND, "demo"], stdout=file, stderr=file, env=env, process_group=0
        )
    try:
        await eventually(lambda: "Ctrl-C" in output.read_text() or demo.poll() is not None, 90)
        text = output.read_text()
        assert demo.poll() is None, text

        curl = re.search(r"curl -i .*?}'", text, re.DOTALL)[0]
        first, retry = [(await run("-c", curl, command="sh")).stdout for _ in range(2)]
        assert ("Replayed" in first, "Idempotent-Replayed: true" in retry) == (False, True)
        await eventually(lambda: re.search(r"charged .* order-7", output.read_text()))

        admin_port = int(re.search(r"Console +http://127.0.0.1:(\d+)", text)[1])
        token = {"Authorization": "Bearer " + re.search(r"Token +(\S+)", text)[1]}
        doubts = await request(admin_port, "GET", "/api/records?state=in_doubt", token)
        assert [record["key"] for record in doubts.json["records"]] == ["order-6"]

        os.killpg(demo.pid, SIGINT)
        assert await asyncio.to_thread(demo.wait, 30) == 0, output.read_text()
    finally:
        if demo.poll() is None:
            os.killpg(demo.pid, SIGKILL)
    assert not list(scratch.iterdir())
