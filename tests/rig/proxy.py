"""A real `idempotency-proxy serve` process, with a configuration file made from keywords.

    async with Proxy(backend.url, database_url, defaults={"wait": "5s"}) as proxy:
        reply = await proxy.pay("key")

Keywords are the file's top-level fields. Mappings merge into the rig's own, and None removes a
field. With neither `routes` nor `preset`, the one route is POST /payments, named "payments".
With no `preset`, `wait` is 0s, so that a duplicate of a running request gets its 409 at once.
`flags` are added to the command line and `env` to the environment.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from signal import SIGHUP, SIGKILL, SIGTERM

from prometheus_client.parser import text_string_to_metric_families

from tests.rig.client import request
from tests.rig.support import PATIENCE, eventually, free_port
from tests.rig.wire import pairs

COMMAND = str(Path(sys.executable).with_name("idempotency-proxy"))
TOKEN = "alices-token-for-the-tests"  # the operator "alice"
PAYMENT = {"amount": 1000, "currency": "EUR", "reference": "order-1"}


async def run(*arguments, command=COMMAND, env=None, timeout=PATIENCE, **options):
    """Runs a command to its end, and returns the CompletedProcess with its output as text."""
    return await asyncio.to_thread(
        subprocess.run,
        [command, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def environment(extra=None):
    """This process's, without any settings that the developer has for a proxy of their own."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("IDEMPOTENCY_PROXY_")}
    return {**kept, **(extra or {})}


class Proxy:
    def __init__(
        self, upstream_url, database_url, *, flags=(), env=None, command=COMMAND, **fields
    ):
        self.port, self.admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        self.command, self.flags, self.env = command, list(flags), env
        self.process = None
        self.config = {
            "listen": f"127.0.0.1:{self.port}",
            "admin": {"listen": f"127.0.0.1:{self.admin_port}", "tokens": {"alice": TOKEN}},
            "upstream": {"url": upstream_url},
            "database": {"url": database_url},
            "defaults": None if "preset" in fields else {"wait": "0s"},
            "routes": None if "preset" in fields else [{"name": "payments", "path": "/payments"}],
        }
        self._folder = tempfile.TemporaryDirectory(prefix="rig-")
        self.config_path = Path(self._folder.name, "proxy.yaml")
        self.log_path = Path(self._folder.name, "log")
        self.configure(**fields)

    async def __aenter__(self):
        try:
            return await self.start()
        except BaseException:
            await self.close()
            raise

    async def __aexit__(self, *_):
        await self.close()

    # The process

    async def start(self, *, ready=True):
        with self.open_log() as log:
            self.process = subprocess.Popen(
                [self.command, "serve", "--config", self.config_path, *self.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(self.env),
                process_group=0,
            )
        if ready:
            await self.ready()
        return self

    def open_log(self):
        return self.log_path.open("a")

    async def ready(self, path="/readyz"):
        async def answers():
            assert self.process.poll() is None, f"the proxy ended:\n{self.log}"
            with contextlib.suppress(OSError, EOFError):
                return (await self.api("GET", path)).status == 200

        await eventually(answers)

    def signal(self, number):
        self.process.send_signal(number)

    async def ended(self, timeout=PATIENCE):
        """Waits for the exit status."""
        await eventually(lambda: self.process.poll() is not None, timeout)
        return self.process.returncode

    async def stop(self, how=SIGTERM):
        self.signal(how)
        return await self.ended()

    async def kill(self):
        """SIGKILL for it and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, SIGKILL)
        await self.ended()

    async def restart(self, how=SIGTERM, **fields):
        await self.stop(how)
        self.configure(**fields)
        await self.start()

    async def close(self):
        if self.process and self.process.poll() is None:
            await self.kill()
        self._folder.cleanup()

    # Its configuration

    def configure(self, **fields):
        """Changes the file, and tells nobody."""
        self.config = _merged(self.config, fields)
        draft = self.config_path.with_suffix(".new")
        draft.write_text(json.dumps(self.config, indent=2, default=str, ensure_ascii=False))
        draft.replace(self.config_path)

    async def reconfigure(self, **fields):
        """Changes the file and sends SIGHUP. Returns the log's next line about a reload."""
        seen = len(self.logged("reload"))
        self.configure(**fields)
        self.signal(SIGHUP)
        return (await eventually(lambda: self.logged("reload")[seen:]))[0]

    async def cli(self, *arguments):
        """Runs another command, such as `records list`, with the same configuration."""
        arguments = (*arguments, "--config", self.config_path)
        return await run(*arguments, command=self.command, env=self.env)

    # Requests

    async def request(self, method, target, headers=(), body=None, **options):
        return await request(self.port, method, target, headers, body, **options)

    async def pay(
        self, key, body=PAYMENT, *, path="/payments", caller="shop", headers=(), **options
    ):
        """A POST. A `key` or `caller` of None leaves that header out, and `headers` win."""
        own = {"Idempotency-Key": key, "Authorization": caller and f"Bearer {caller}"}
        given = pairs(headers)
        kept = [pair for pair in own.items() if pair[0] not in dict(given)]
        return await self.request("POST", path, kept + given, body, **options)

    async def api(self, method, target, body=None, *, token=TOKEN):
        """A request to the admin listener."""
        headers = {"Authorization": token and f"Bearer {token}"}
        return await request(self.admin_port, method, target, headers, body)

    # What it reports

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels; 0 if there are none."""
        text = (await self.api("GET", "/metrics")).body.decode()
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    @property
    def log(self):
        """All that it has printed, across restarts."""
        return self.log_path.read_text(errors="replace")

    def logged(self, text="", **fields):
        """The JSON log lines whose event holds `text`, in any case, and that have these fields."""
        lines = [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [
            line
            for line in lines
            if text.lower() in line.get("event", "").lower() and fields.items() <= line.items()
        ]


def _merged(old, new):
    merged = {**old, **new}
    for name, value in merged.items():
        if isinstance(value, dict):
            before = old.get(name)
            merged[name] = _merged(before if isinstance(before, dict) else {}, value)
    return {name: value for name, value in merged.items() if value is not None}
