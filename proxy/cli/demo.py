"""`demo`: a real proxy, its embedded Postgres and the sample backend, in a temporary folder."""

import asyncio
import json
import os
import re
import secrets
import socket
import sys
from asyncio.subprocess import Process
from contextlib import AsyncExitStack, suppress
from importlib import resources
from pathlib import Path

import aiohttp
from aiohttp import web
from rich.console import Console

from proxy.demo.backend import Payments
from proxy.demo.tour import CALLER, Tour, TourFailed
from proxy.errors import SetupError
from proxy.onboarding.sandbox import temporary_database

_START_SECONDS = 60  # Arbitrary, and generous so that a slow machine can create the database.

_INVITATION = """
[bold]Your turn.[/] Run this twice, then change the amount:

  curl -i {url}/payments -H 'Idempotency-Key: order-7' \\
    -H 'Authorization: {caller}' -H 'Content-Type: application/json' \\
    -d '{{"amount": 500, "currency": "EUR", "reference": "order-7"}}'

With a new key and reference, add -H 'X-Demo-Drop: after' to lose the response.

  Ledger    curl {url}/ledger
  Metrics   curl {admin}/metrics
  Console   {admin}/  (order-6 is waiting there)
  Token     {token}
  Log       {log}

New charges appear below. Ctrl-C stops the demo and deletes its data."""


def run(exit_after_tour: bool) -> None:
    with suppress(asyncio.CancelledError):  # This is how Ctrl-C ends it.
        asyncio.run(_run(exit_after_tour))


async def _run(exit_after_tour: bool) -> None:
    console, payments = Console(highlight=False, soft_wrap=True, emoji=False), Payments()
    async with AsyncExitStack() as stack:
        data_dir, _ = stack.enter_context(temporary_database("idempotency-demo-"))
        backend_url = await _start_backend(stack, payments)
        token, log = secrets.token_hex(12), data_dir.with_name("proxy.log")
        flags = [f"--upstream={backend_url}", f"--data-dir={data_dir}"]
        flags += [f"--listen={_address(8080)}", f"--admin-listen={_address(8081)}"]
        proxy = await _start_proxy(stack, flags, token, log)
        url, admin = await _urls_once_ready(proxy, log)

        http = await stack.enter_async_context(aiohttp.ClientSession())
        console.print(f"The proxy at {url} guards a backend that charges for every request.")
        try:
            await Tour(http, console, url, backend_url, payments).run()
        except TourFailed as error:
            raise _failure(f"The tour failed: {error}", log) from None
        if exit_after_tour:
            return
        payments.on_charge = lambda charge: console.out(f"  charged   {charge}", style="cyan")
        console.print(_INVITATION.format(url=url, admin=admin, token=token, log=log, caller=CALLER))
        if await proxy.wait() != 0:
            raise _failure("The demo's proxy stopped", log)


async def _start_backend(stack: AsyncExitStack, payments: Payments) -> str:
    runner = web.AppRunner(payments.application(), shutdown_timeout=0.1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


async def _start_proxy(stack: AsyncExitStack, flags: list[str], token: str, log: Path) -> Process:
    command = [sys.executable, "-P", "-c", "from proxy.cli import main; main()", "serve"]
    command += [f"--config={resources.files('proxy.demo') / 'proxy.yaml'}", *flags]
    # The user's own settings could name a real database.
    env = {k: v for k, v in os.environ.items() if not k.startswith("IDEMPOTENCY_PROXY_")}
    env["DEMO_TOKEN"] = token
    with log.open("w") as file:
        process = await asyncio.create_subprocess_exec(*command, env=env, stdout=file, stderr=file)

    @stack.push_async_callback
    async def stop() -> None:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()

    return process


async def _urls_once_ready(process: Process, log: Path) -> tuple[str, str]:
    """The proxy's URLs for callers and for operators, which it logs when it is ready."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            while process.returncode is None:
                if line := re.search(r'^.*"event":"ready".*\n', log.read_text(), re.MULTILINE):
                    ready = json.loads(line[0])
                    return ready["listen"], ready["admin"]
                await asyncio.sleep(0.05)
    raise _failure("The demo's proxy did not start", log)


def _failure(what: str, log: Path) -> SetupError:
    last_lines = log.read_text().splitlines()[-10:]
    return SetupError("\n".join([f"{what}. The proxy's log ends:", *last_lines]))


def _address(preferred_port: int) -> str:
    """With port 0 the proxy picks a free one itself, so nothing else can take it first."""
    with suppress(OSError), socket.create_server(("127.0.0.1", preferred_port)):
        return f"127.0.0.1:{preferred_port}"
    return "127.0.0.1:0"
