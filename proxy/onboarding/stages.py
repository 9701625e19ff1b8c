"""A proxy with a file's rules and nothing else of it: no database, listener or event is shared."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from proxy.app import embedded
from proxy.app.startup import prepare
from proxy.app.worker import Worker
from proxy.config import Settings
from proxy.config.settings import DatabaseSection, Upstream
from proxy.onboarding.taps import Tap
from proxy.rules.rule import Mode, Rule
from proxy.store import Store


class Stage(NamedTuple):
    proxy_url: str
    tap: Tap
    store: Store


@contextmanager
def own_database() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="idempotency-verify-") as name:
        Path(name).chmod(0o711)  # under root, Postgres runs as another account
        with embedded.attached(Path(name, "data")) as url:
            yield url


def as_tried(rule: Rule) -> Rule:
    """Shadow counts as enforce. Errors keep the proxy's own words, so that they can be read."""
    mode: Mode = "off" if rule.mode == "off" else "enforce"
    return rule.with_changes(mode=mode, errors={}, error_body={})


@asynccontextmanager
async def staged(file: Settings, database_url: str, patience_s: float) -> AsyncIterator[Stage]:
    with (
        closing(Tap(file.upstream, patience_s)) as tap,
        socket.create_server(("127.0.0.1", 0)) as listening,
    ):
        await tap.start()
        own = {
            "rules": tuple(map(as_tried, file.rules)),
            "upstream": Upstream.model_validate({"url": tap.url, "host": file.upstream.host}),
            "database": DatabaseSection.model_validate({}),
            "notify": (),
            "tls": None,
        }
        settings = file.model_copy(update=own)
        with closing(Store.connect(database_url, settings)) as store:
            membership = await prepare(store, settings, accept_key_change=False)
            worker = Worker(settings, database_url, listening)
            running = asyncio.create_task(worker.run())
            try:
                await worker.open(membership)
                yield Stage(f"http://127.0.0.1:{listening.getsockname()[1]}", tap, store)
            finally:
                await worker.stop(0)
                await running
