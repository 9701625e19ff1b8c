"""Forward-only migrations: the numbered files in migrations/, each applied once."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from proxy.shipped import MIGRATIONS
from proxy.store.citus import Nodes, distribution
from proxy.store.database import Connection, Contended, Unavailable
from proxy.telemetry.logs import log

LOCK_PATIENCE_S = 300.0
LOCK_PAUSE_S = 2.0  # payments catch up, having waited behind the last try
_TIMEOUT_S = 600
_COPY_TIMEOUT_S = 24 * 3600

_HAS_LEDGER = "SELECT to_regclass('idempotency_migrations') IS NOT NULL"
_APPLIED = "SELECT name FROM idempotency_migrations"
_CREATE_LEDGER = """
CREATE TABLE IF NOT EXISTS idempotency_migrations (
    name text PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
)"""


def shipped() -> list[Path]:
    return sorted(MIGRATIONS.glob("*.sql"))


class Schema:
    def __init__(self, database: Nodes) -> None:
        self._database = database

    async def applied_migrations(self) -> set[str]:
        [[has_ledger]] = await self._database.fetch(_HAS_LEDGER)
        return {name for (name,) in await self._database.fetch(_APPLIED)} if has_ledger else set()

    async def pending_migrations(self) -> list[Path]:
        """A later release's migrations are no obstacle, so a rolling upgrade can run both."""
        done = await self.applied_migrations()
        return [file for file in shipped() if file.stem not in done]

    async def migrate(self) -> list[str]:
        """Returns the names of those that it applied. With none to apply, it needs no privilege."""
        if not await self.pending_migrations():
            return []
        return await self._change(_apply_pending)

    async def distribute(self, shards: int | None = None) -> list[str]:
        """Spreads the tables over Citus's workers, and returns the names of those it moved."""

        async def spread(connection: Connection) -> list[str]:
            await distribution.prepare(connection)
            return await distribution.distribute(connection, shards)

        return await self._change(spread, _COPY_TIMEOUT_S)

    async def _change(
        self, change: Callable[[Connection], Awaitable[list[str]]], timeout_s: float = _TIMEOUT_S
    ) -> list[str]:
        give_up = time.monotonic() + LOCK_PATIENCE_S
        while True:
            try:
                async with self._database.exclusive(timeout_s) as connection:
                    names = await change(connection)
            except Contended:
                if time.monotonic() > give_up:
                    raise Unavailable(
                        "A long transaction keeps a lock on the proxy's tables",
                        cure="Find it in pg_stat_activity, and try again once it has ended.",
                    ) from None
                log.warning("a migration gave way to a lock, and will try again")
                await asyncio.sleep(LOCK_PAUSE_S)
            else:
                await self._database.learn()
                return names


async def _apply_pending(connection: Connection) -> list[str]:
    if is_distributed := await distribution.is_distributed(connection):
        await distribution.prepare(connection)
    await connection.execute(_CREATE_LEDGER)
    done = {name for (name,) in await connection.fetch(_APPLIED)}
    files = [file for file in shipped() if file.stem not in done]
    for file in files:
        await connection.execute(file.read_text(encoding="utf-8"))
        await connection.execute("INSERT INTO idempotency_migrations VALUES ($1)", file.stem)
    if is_distributed:  # new tables go beside the records
        await distribution.distribute(connection, shards=None)
    return [file.stem for file in files]
