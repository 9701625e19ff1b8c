"""What the admin listener knows of the running proxy."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from proxy.admin.write_check import WriteCheck
from proxy.config import Settings
from proxy.store import Store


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


CONTEXT = web.AppKey("context", Context)
