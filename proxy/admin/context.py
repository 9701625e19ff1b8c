"""What the admin listener knows of the running proxy."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.config import Settings
from proxy.store import Store

# The least time between two writes, however often /readyz is asked. The value is arbitrary.
_PAUSE_S = 0.2


class WriteCheck:
    """Whether the database accepts writes. Only a real write tells, so checks share one."""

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


@dataclass
class Context:
    settings: Settings  # A reload replaces them.
    store: Store  # It has its own connections, so that browsing never delays a claim.
    has_worker: Callable[[], bool] = lambda: True
    is_open: bool = False  # The schema and the rules have been checked, and workers are serving.
    is_draining: bool = False
    # Scrapes of /metrics take turns, so that many at once cannot fill the thread pool.
    scraping: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        self.write_check = WriteCheck(self.store)

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self.store.apply(settings)
