"""The servers of these tests. Each starts when it is first asked for, and is then shared."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests import rig
from tests.stacks import recipes
from tests.stacks.apps.ledger import Ledger

NODE = Path(__file__).with_name("node")
WEBHOOK_SECRET = "whsec_for_the_tests_and_long_enough_for_hs256"
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  %s
}
"""


class Server(NamedTuple):
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


class Stage:
    def __init__(self, folder, server_url):
        self.ledger = Ledger(folder)
        self._cleanup = contextlib.AsyncExitStack()
        self._folder, self._server_url = folder, server_url
        self._started = {}
        # Each test's loop ends with it, and would take the databases' contexts along.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def close(self):
        with self._runner:
            self._runner.run(self._cleanup.aclose())

    async def django(self):
        # Preloaded, so that a killed worker is replaced at once.
        options = "--preload --no-control-socket --workers 2 --log-level error --bind 127.0.0.1:{}"
        return await self._application(f"gunicorn {options} tests.stacks.apps.shop")

    async def fastapi(self):
        return await self._application(
            "uvicorn --log-level error --port {} tests.stacks.apps.api:app"
        )

    async def fastify(self, port):
        """A new process each time, since the tests restart it."""
        assert (NODE / "node_modules").is_dir(), "scripts/test installs the Node packages"
        return await self._serve(port, ["node", NODE / "service.js", str(port)])

    async def haproxy(self, server):
        """The recipe's HAProxy before `server`, and the port of its runtime API."""
        name = f"haproxy {server.port}"
        if name not in self._started:
            port, api_port = rig.free_port(), rig.free_port()
            swap = {":80": f"127.0.0.1:{port}", "10.0.0.1:9000": f"127.0.0.1:{server.port}"}
            file = self._folder / f"haproxy-{port}.cfg"
            file.write_text(
                f"global\n  maxconn 100\n  stats socket ipv4@127.0.0.1:{api_port} level admin\n"
                + recipes.block("HAProxy", "haproxy", swap=swap)
            )
            program = shutil.which("haproxy") or "/usr/sbin/haproxy"
            self._started[name] = await self._serve(port, [program, "-db", "-f", file]), api_port
        return self._started[name]

    async def nginx(self, configuration):
        """`configuration` is the inside of the `http` block, and says `listen 80`."""
        if configuration not in self._started:
            port, folder = rig.free_port(), Path(tempfile.mkdtemp(dir=self._folder))
            own = configuration.replace("listen 80;", f"listen 127.0.0.1:{port};")
            assert own != configuration
            (folder / "nginx.conf").write_text(NGINX % own)
            program = shutil.which("nginx") or "/usr/sbin/nginx"
            command = [program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
            self._started[configuration] = await self._serve(port, command)
        return self._started[configuration]

    async def nginx_before_django(self):
        return await self.nginx(
            f"server {{ listen 80; location / {{ proxy_pass {(await self.django()).url}; }} }}"
        )

    async def proxy(self, backend, recipe=None):
        """With no recipe, it has only the defaults."""
        name = json.dumps([backend.url, recipe])
        if name not in self._started:
            database_url = await self._enter(rig.fresh_database(self._server_url))
            fields = {"routes": None, **(recipe or {})}
            fields["defaults"] = {"wait": None, **fields.get("defaults", {})}  # not the rig's 0s
            self._started[name] = await self._enter(rig.Proxy(backend.url, database_url, **fields))
        return self._started[name]

    async def recipe(self, heading):
        """The page's rules, with the addresses of this stage."""
        match heading:
            case "JWT":
                keys = f"{(await self.fastapi()).url}/keys"
                return recipes.fields(heading, swap={"https://id.example/keys": keys})
            case "Forms":
                return recipes.fields("Cookie sessions") | recipes.fields(heading)
            case "Browsers":
                storefront = (await self.django()).url
                return recipes.fields(heading, swap={"https://shop.example": storefront})
            case "Calling a provider":
                provider = (await self.fastapi()).url
                return recipes.fields(heading, swap={"https://api.provider.example": provider})
        return recipes.fields(heading)

    async def _enter(self, context):
        return await asyncio.to_thread(self._runner.run, self._cleanup.enter_async_context(context))

    async def _application(self, arguments):
        if arguments not in self._started:
            port = rig.free_port()
            command = [sys.executable, "-m", *arguments.format(port).split()]
            self._started[arguments] = await self._serve(port, command)
        return self._started[arguments]

    async def _serve(self, port, command):
        env = {**os.environ, "STACK_FOLDER": str(self._folder), "WEBHOOK_SECRET": WEBHOOK_SECRET}
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.terminate)

        def listens():
            assert process.poll() is None, f"{command} ended"
            with socket.socket() as trial:
                return trial.connect_ex(("127.0.0.1", port)) == 0

        await rig.eventually(listens, 2 * rig.PATIENCE)
        return Server(port, process)


async def has_a_waiter(proxy):
    """Whether a retry has joined the one payment that is running."""
    return await proxy.metric("idempotency_in_flight") == 2
