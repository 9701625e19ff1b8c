"""A WorkerPool's process. It carries out the pool's commands, and drains if the pool dies."""

import asyncio
import pickle
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import uvloop

from proxy import background
from proxy.app.worker import Worker
from proxy.app.worker_pool import DONE, HEARTBEAT, HEARTBEAT_EVERY_S
from proxy.telemetry import logs


async def _serve(control: socket.socket, listening: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=control)

    async def next_command() -> Any:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))

    async def report(message: bytes = HEARTBEAT) -> None:
        if not writer.is_closing():
            writer.write(message)

    async def obey() -> None:
        with suppress(EOFError, OSError):
            while True:
                await report(DONE)
                name, *arguments = await next_command()
                await getattr(worker, name)(*arguments)
        await worker.stop(settings.drain)

    settings, database_url, membership = await next_command()
    logs.configure(settings.log.format, settings.log.level)
    worker = Worker(settings, database_url, listening)
    if membership:
        await worker.open(membership)
    async with asyncio.TaskGroup() as tasks:
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, lambda: tasks.create_task(worker.stop(settings.drain))
        )
        obeying = tasks.create_task(obey())
        beating = tasks.create_task(background.run([background.Job(report, HEARTBEAT_EVERY_S)]))
        await worker.run()
        beating.cancel()
        obeying.cancel()


if __name__ == "__main__":
    # A terminal sends these to the whole group. The main process decides what they mean.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    uvloop.run(_serve(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
