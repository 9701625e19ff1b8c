"""Real clients and real servers see the same exchange with the proxy as without it."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import rig
from tests.http import clients
from tests.http.support import PATHS, new_key

# Method, query, body, and whether it is sent in chunks.
EXCHANGES = [
    ("POST", "a=%2F+%C3%A9&a=2", '{"name": "España"}', False),
    ("POST", "stream", "x" * 100_000, True),
    ("POST", "gzip", "y" * 1_100_000, False),  # curl asks for 100 Continue at this size
    ("POST", "empty", "{}", False),
    ("POST", "moved", "{}", False),
    ("GET", "gzip-stream", None, False),
    ("HEAD", "", None, False),
]

# What a hop may change, and what the proxy is documented to add.
NOT_COMPARED = {
    *("connection", "keep-alive", "content-length", "transfer-encoding", "expect", "date"),
    *("upgrade", "http2-settings", "x-forwarded-for", "x-forwarded-proto", "x-idempotency-attempt"),
}

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off; client_max_body_size 0; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {
    listen 127.0.0.1:%d; listen unix:%s/nginx.sock;
    location / { proxy_pass http://127.0.0.1:%d; proxy_set_header Host $http_host; }
  }
}
"""


@contextlib.asynccontextmanager
async def running(port, *command):
    with subprocess.Popen(command, cwd=Path(__file__).parent) as process:

        async def answers():
            assert process.poll() is None
            with contextlib.suppress(OSError, EOFError):
                return (await rig.request(port, "GET", "/")).status == 201

        try:
            await rig.eventually(answers)
            yield
        finally:
            process.terminate()


@contextlib.asynccontextmanager
async def gunicorn(port, folder):
    options = ["--bind", f"127.0.0.1:{port}", "--no-control-socket", "mirror:wsgi"]
    async with running(port, sys.executable, "-Pm", "gunicorn", *options):
        yield f"http://127.0.0.1:{port}"


@contextlib.asynccontextmanager
async def uvicorn(port, folder):
    options = ["--host", "127.0.0.1", "--port", str(port), "--lifespan", "off", "mirror:asgi"]
    async with running(port, sys.executable, "-Pm", "uvicorn", "--no-access-log", *options):
        yield f"http://127.0.0.1:{port}"


@contextlib.asynccontextmanager
async def nginx(port, folder):
    """Before gunicorn. The proxy reaches it by its Unix socket."""
    inner, program = rig.free_port(), shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    (folder / "nginx.conf").write_text(NGINX % (port, folder, inner))
    async with (
        gunicorn(inner, folder),
        running(port, program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"),
    ):
        yield f"unix:{folder}/nginx.sock"


def comparable(headers, *also_left_out):
    left_out = NOT_COMPARED.union(also_left_out)
    named = [(name.lower(), value) for name, value in headers if name.lower() not in left_out]
    return sorted(named, key=lambda field: field[0])


def observe(client, port, path, keys):
    """What the client and the application each saw of every exchange."""
    calls = [
        clients.Call(
            method,
            f"http://127.0.0.1:{port}{path}?{query}",
            {"Idempotency-Key": key, "Cookie": "c=1", "Content-Type": "application/json"},
            *body,
        )
        for (method, query, *body), key in zip(EXCHANGES, keys, strict=True)
    ]
    observed = []
    for status, headers, body in client(calls):
        seen = json.loads(body) if body else {"headers": []}
        fields = [(name, value.replace(f":{port}", ":PORT")) for name, value in seen["headers"]]
        seen["headers"] = comparable(fields, *["accept-encoding"] * (path == "/payments"))
        observed.append((status, comparable(headers), seen))
    return observed


async def compare(client, proxy, port):
    for path in PATHS:
        keys = [new_key() for _ in EXCHANGES]
        direct = await asyncio.to_thread(observe, client, port, path, keys)
        assert [status for status, _, _ in direct] == [201, 201, 201, 204, 303, 201, 201]
        through = await asyncio.to_thread(observe, client, proxy.port, path, keys)
        assert through == direct, (client.__name__, path)
        if path == "/payments":
            again = await asyncio.to_thread(observe, client, proxy.port, path, keys)
            for (status, headers, seen), replay in zip(direct[:4], again, strict=False):
                assert ("idempotent-replayed", "true") in replay[1]
                assert (replay[0], replay[2]) == (status, seen)
                assert comparable(replay[1], "idempotent-replayed", "age") == comparable(
                    headers, "set-cookie"
                )


@pytest.mark.parametrize("server", [gunicorn, uvicorn, nginx])
async def test_each_client_with(server, start, folder):
    port = rig.free_port()
    async with server(port, folder) as url:
        proxy = await start(upstream={"url": url})
        for client in clients.ALL:
            await compare(client, proxy, port)
