"""One process of a WorkerPool. It obeys the pool's orders, and drains if the pool is gone."""

import asyncio
import pickle
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import uvloop

from proxy.app.worker import Worker
from proxy.telemetry import logs


async def _serve(control: socket.socket, listening: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=control)

    async def next_order() -> Any:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))

    async def obey() -> None:
        with suppress(EOFError, OSError):
            while True:
                writer.write(b".")
                name, *arguments = await next_order()
                await getattr(worker, name)(*arguments)
        await worker.stop(settings.drain)

    settings, database_url, membership = await next_order()
    logs.configure(settings.log.format, settings.log.level)
    worker = Worker(settings, database_url, listening)
    if membership:
        await worker.open(membership)
    async with asyncio.TaskGroup() as tasks:
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, lambda: tasks.create_task(worker.stop(settings.drain))
        )
        obeying = tasks.create_task(obey())
        await worker.run()
        obeying.cancel()


if __name__ == "__main__":
    # A terminal sends these to the whole group. The main process decides what they mean.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    uvloop.run(_serve(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
