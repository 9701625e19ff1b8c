"""`demo`: a real proxy, its embedded Postgres and the sample backend, in a temporary folder."""

import asyncio
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import aiohttp
from aiohttp import web
from rich.console import Console

from proxy.app import embedded
from proxy.demo.backend import Payments
from proxy.demo.tour import CALLER, Tour, TourFailed
from proxy.errors import SetupError

_START_SECONDS = 60  # Arbitrary, and generous so that a slow machine can create the database.

_INVITATION = """
[bold]Your turn.[/] Run this twice, then change the amount:

  curl -i {proxy}/payments -H 'Idempotency-Key: order-7' \\
    -H 'Authorization: {caller}' -H 'Content-Type: application/json' \\
    -d '{{"amount": 500, "currency": "EUR", "reference": "order-7"}}'

With a new key and reference, add -H 'X-Demo-Drop: after' to lose the answer.

  Ledger    curl {proxy}/ledger
  Metrics   curl {admin}/metrics
  Console   {admin}/  (order-6 is waiting there)
  Token     {token}
  Log       {log}

New charges appear below. Ctrl-C stops the demo and deletes its data."""


def run(exit_after_tour: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="idempotency-demo-") as name:
        folder = Path(name)
        folder.chmod(0o711)  # under root, Postgres runs as another account
        # Attached here too, so that Postgres has stopped before its folder is deleted.
        with embedded.attached(folder / "data"), suppress(asyncio.CancelledError):
            asyncio.run(_run(folder, exit_after_tour))


@dataclass
class _Serve:
    """The `serve` child process."""

    process: asyncio.subprocess.Process
    url: str
    admin_url: str
    token: str
    log: Path

    async def ready(self, http: aiohttp.ClientSession) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while self.process.returncode is None:
                    with suppress(aiohttp.ClientError):
                        async with http.get(f"{self.admin_url}/readyz") as response:
                            if response.ok:
                                return
                    await asyncio.sleep(0.05)
        raise self.failure("The demo's proxy did not start")

    def failure(self, what: str) -> SetupError:
        last_lines = self.log.read_text().splitlines()[-10:]
        return SetupError("\n".join([f"{what}. The proxy's log ends:", *last_lines]))


async def _run(folder: Path, exit_after_tour: bool) -> None:
    _cancel_on_signals()
    console = Console(highlight=False, soft_wrap=True, emoji=False)
    payments = Payments()
    async with (
        _backend(payments) as backend_url,
        _proxy(folder, backend_url) as serve,
        aiohttp.ClientSession() as http,
    ):
        await serve.ready(http)
        console.print(f"The proxy at {serve.url} guards a backend that charges for every request.")
        try:
            await Tour(http, console, serve.url, backend_url).run()
        except TourFailed as error:
            raise serve.failure(f"The tour failed: {error}") from None
        if exit_after_tour:
            return
        payments.on_charge = lambda charge: console.out(f"  charged   {charge}", style="cyan")
        console.print(
            _INVITATION.format(
                proxy=serve.url,
                admin=serve.admin_url,
                token=serve.token,
                log=serve.log,
                caller=CALLER,
            )
        )
        if await serve.process.wait() != 0:
            raise serve.failure("The demo's proxy stopped")


def _cancel_on_signals() -> None:
    """Only the first signal counts, so that a second Ctrl-C does not cut the clean-up short."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


@asynccontextmanager
async def _backend(payments: Payments) -> AsyncIterator[str]:
    runner = web.AppRunner(payments.application(), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _proxy(folder: Path, backend_url: str) -> AsyncIterator[_Serve]:
    listen, admin_listen = _free_addresses(8080, 8081)
    token, log = secrets.token_hex(12), folder / "proxy.log"
    # The user's own settings could name a real database.
    env = {k: v for k, v in os.environ.items() if not k.startswith("IDEMPOTENCY_PROXY_")}
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", "from proxy.cli import main; main()", "serve"),
            f"--config={resources.files('proxy.demo') / 'proxy.yaml'}",
            f"--upstream={backend_url}",
            f"--data-dir={folder / 'data'}",
            f"--listen={listen}",
            f"--admin-listen={admin_listen}",
            env={**env, "DEMO_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        yield _Serve(process, f"http://{listen}", f"http://{admin_listen}", token, log)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def _free_addresses(*preferred_ports: int) -> list[str]:
    addresses = []
    with ExitStack() as held:
        for port in preferred_ports:
            try:
                trial = socket.create_server(("127.0.0.1", port))
            except OSError:
                trial = socket.create_server(("127.0.0.1", 0))
            addresses.append(f"127.0.0.1:{held.enter_context(trial).getsockname()[1]}")
    return addresses
