"""Whether the database commits. It takes a real write to know, so those who ask share one."""

import asyncio
import time

from proxy.store import Store

_PAUSE_S = 0.2


class WriteCheck:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: asyncio.Task[bool] | None = None
        self._not_before = 0.0

    async def passes(self) -> bool:
        """Never an old result: one that is not due yet is waited for."""
        if self._latest is None or self._latest.done():
            self._latest = asyncio.create_task(self._write())
        return await asyncio.shield(self._latest)

    async def _write(self) -> bool:
        await asyncio.sleep(self._not_before - time.monotonic())
        try:
            return await self._store.health.is_writable()
        finally:
            self._not_before = time.monotonic() + _PAUSE_S
