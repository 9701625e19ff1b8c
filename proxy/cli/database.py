"""Opens the store for a command that does one job and ends, such as `migrate` or `records`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

from proxy.config import Settings
from proxy.errors import SetupError
from proxy.store import Store, Unavailable
from proxy.telemetry import logs

Result = TypeVar("Result")


def with_store(settings: Settings, job: Callable[[Store], Awaitable[Result]]) -> Result:
    """Run `job`, starting the embedded Postgres if needed. An outage raises SetupError."""

    async def run(url: str) -> Result:
        try:
            with closing(Store.connect(url, settings)) as store:
                return await job(store)
        except Unavailable as error:
            fix = error.cure or "Check that it is running, and the address in database.url."
            raise SetupError(f"{error}. {fix}") from None

    logs.configure("text", "error")
    if settings.database.url:
        return asyncio.run(run(settings.database.url))
    from proxy.app import embedded

    with embedded.attached(settings.database.data_dir) as url:
        return asyncio.run(run(url))
