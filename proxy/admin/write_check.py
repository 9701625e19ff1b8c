"""Whether the database accepts writes. Only a real write tells, so concurrent checks share one."""

import asyncio
import time

from proxy.store import Store

# The least time between two writes, however often /readyz is asked. The value is arbitrary.
_PAUSE_S = 0.2


class WriteCheck:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: asyncio.Task[bool] | None = None
        self._not_before = 0.0

    async def passes(self) -> bool:
        """Waits for the running write or for the next one. It never reuses an old result."""
        if self._latest is None or self._latest.done():
            self._latest = asyncio.create_task(self._write())
        return await asyncio.shield(self._latest)

    async def _write(self) -> bool:
        await asyncio.sleep(self._not_before - time.monotonic())
        try:
            return await self._store.health.is_writable()
        finally:
            self._not_before = time.monotonic() + _PAUSE_S
