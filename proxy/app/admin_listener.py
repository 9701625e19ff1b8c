"""Serves the admin application, on so few connections that it cannot use up the open files.

At the limit, the oldest idle connection is closed, so that silent ones cannot lock out a health
check. If all are busy, new ones wait. aiohttp has no such limit, and it would learn of a connection
only after the TLS handshake, so connections are accepted here and then handed to it.
"""

import asyncio
import socket
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.admin.application import application
from proxy.admin.context import Context
from proxy.app.sockets import tls_context

# All three are arbitrary.
MAX_CONNECTIONS = 64
_GRACE_S = 0.05  # A new connection has this long to send its request before it counts as idle.
_POLL_S = 0.005


async def serve(context: Context, listening: socket.socket) -> None:
    """Runs until it is cancelled."""
    loop, timeout_s = asyncio.get_running_loop(), context.settings.limits.read_timeout
    tls = tls_context(context.settings.admin.tls, "admin.tls")
    accepted_at: dict[socket.socket, float] = {}  # oldest first
    busy: set[int] = set()  # the file descriptors of those that have a request

    @web.middleware
    async def note_busy(request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.get_extra_info("socket")
        descriptor = connection.fileno() if connection else -1
        busy.add(descriptor)
        try:
            return await handler(request)
        finally:
            busy.discard(descriptor)

    def make_room() -> bool:
        for closed in [each for each in accepted_at if each.fileno() < 0]:
            del accepted_at[closed]
        if len(accepted_at) < MAX_CONNECTIONS:
            return True
        for connection, at in accepted_at.items():
            if connection.fileno() not in busy and at < loop.time() - _GRACE_S:
                del accepted_at[connection]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # Its transport then closes it.
                return True
        return False

    async def hand_over(connection: socket.socket) -> None:
        assert runner.server
        with suppress(OSError):
            await loop.connect_accepted_socket(
                runner.server, connection, ssl=tls, ssl_handshake_timeout=timeout_s if tls else None
            )

    app = application(context)
    app.middlewares.append(note_busy)
    # The keep-alive timeout also limits how long a request's head may take.
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, keepalive_timeout=timeout_s, shutdown_timeout=1
    )
    await runner.setup()
    listening.setblocking(False)
    try:
        async with asyncio.TaskGroup() as handshakes:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listening)
                except OSError:  # It was reset already, or no file is left.
                    await asyncio.sleep(_GRACE_S)
                    continue
                while not make_room():
                    await asyncio.sleep(_POLL_S)
                accepted_at[connection] = loop.time()
                handshakes.create_task(hand_over(connection))
                await asyncio.sleep(0)  # A flood of connections must not starve other work.
    finally:
        await runner.cleanup()
