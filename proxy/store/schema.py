"""Creates and changes the tables: migrations, and distribution over a Citus cluster.

The migrations are the numbered files in migrations/. Each is applied once, and none is ever undone.
sql/schema.sql shows the tables that result.

They are applied in one transaction, except those whose names end in `_index`. These build an index
on the records with CONCURRENTLY, which no transaction allows, and so they run last.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from proxy.errors import SetupError, Unavailable
from proxy.shipped import MIGRATIONS
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.database import SETUP_TIMEOUT_S, Connection
from proxy.store.errors import Contended
from proxy.telemetry.logs import log

SQL, CITUS = statements.load("migrations"), statements.load("citus")

# All three are arbitrary.
LOCK_PATIENCE_S = 300.0  # How long a change keeps trying to get its locks.
LOCK_PAUSE_S = 2.0  # Lets the payments that queued behind one try catch up before the next.
_COPY_TIMEOUT_S = 24 * 3600

# Up to the next semicolon that is not in a comment, a string or a function's body.
_STATEMENT = re.compile(r"(?:--.*|'[^']*'|\$\$(?s:.*?)\$\$|[^;])+")


def shipped() -> list[Path]:
    return sorted(MIGRATIONS.glob("*.sql"))


class Schema:
    def __init__(self, database: Nodes) -> None:
        self._database = database

    async def applied_migrations(self) -> set[str]:
        [[has_table]] = await self._database.fetch(*SQL["has_table"]())
        rows = await self._database.fetch(*SQL["applied"]()) if has_table else []
        return {name for (name,) in rows}

    async def pending_migrations(self) -> list[Path]:
        """A later release's migrations are no obstacle, so a rolling upgrade can run both."""
        done = await self.applied_migrations()
        return [file for file in shipped() if file.stem not in done]

    async def migrate(self) -> list[str]:
        """Returns the names of those that it applied. With none to apply, it needs no privilege."""
        if not await self.pending_migrations():
            return []
        applied = await self._change(_apply_pending)
        return applied + await self._change(self._build_indexes, _COPY_TIMEOUT_S)

    async def distribute(self, shards: int | None = None) -> list[str]:
        """Spreads the tables over Citus's workers, and returns the names of those it moved."""

        async def spread(connection: Connection) -> list[str]:
            await _prepare_citus(connection)
            return await _distribute_tables(connection, shards)

        return await self._change(spread, _COPY_TIMEOUT_S)

    async def _build_indexes(self, connection: Connection) -> list[str]:
        """Payments go on meanwhile. The transaction only keeps other proxies from building too."""
        files = await _pending(connection)
        # This also closes the portal of the query above, whose snapshot the build would wait for.
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        for file in files:
            for statement in _statements_in(file):
                await self._database.run_outside_transaction(statement, _COPY_TIMEOUT_S)
        for file in files:  # A build would wait for this transaction once it had written.
            await connection.execute(*SQL["note_applied"](name=file.stem))
        return [file.stem for file in files]

    async def _change(
        self,
        change: Callable[[Connection], Awaitable[list[str]]],
        timeout_s: float = SETUP_TIMEOUT_S,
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


def _statements_in(file: Path) -> list[str]:
    """Each is sent alone. Citus passes an ALTER on to its workers with all the text around it."""
    pieces = _STATEMENT.findall(file.read_text(encoding="utf-8"))
    return [each for each in pieces if re.sub("--.*", "", each).strip()]


async def _pending(connection: Connection) -> list[Path]:
    done = {name for (name,) in await connection.fetch(*SQL["applied"]())}
    return [file for file in shipped() if file.stem not in done]


async def _apply_pending(connection: Connection) -> list[str]:
    [[was_distributed]] = await connection.fetch(*CITUS["was_ever_distributed"]())
    if was_distributed:
        await _prepare_citus(connection)
    await connection.execute(*SQL["create_table"]())
    files = [file for file in await _pending(connection) if not file.stem.endswith("_index")]
    for file in files:
        for statement in _statements_in(file):
            await connection.execute(statement)
        await connection.execute(*SQL["note_applied"](name=file.stem))
    # New tables are colocated with the records, unless an operator has undistributed those.
    if was_distributed and await connection.fetch(*CITUS["distribution"]()):
        await _distribute_tables(connection, shards=None)
    return [file.stem for file in files]


async def _prepare_citus(connection: Connection) -> None:
    """Must come before any change to the tables, in the same transaction."""
    [[has_extension]] = await connection.fetch(*CITUS["has_extension"]())
    if not has_extension:
        raise SetupError(
            "This database does not have the Citus extension. Point database.url at a Citus "
            "coordinator, and run CREATE EXTENSION citus in this database on every node."
        )
    await connection.execute(*CITUS["prepare_to_distribute"]())


async def _distribute_tables(connection: Connection, shards: int | None) -> list[str]:
    """Returns the tables that it moved. With no `shards`, Citus's own setting applies."""
    tables = await connection.fetch(*CITUS["tables_to_distribute"]())
    # Like a migration, it gives way to a long transaction and does not queue payments behind it.
    await connection.execute("SET LOCAL lock_timeout = '1s'")
    for name, _ in tables:
        await connection.execute(f"LOCK TABLE {name}")
    await connection.execute(*CITUS["create_guard"]())
    await connection.execute(*CITUS["distribute_functions"]())
    for name, column in tables:
        if name == "idempotency_records":
            await connection.execute(*CITUS["distribute_records"](shards=shards))
        else:
            await connection.execute(*CITUS["distribute_beside_records"](name=name, by=column))
        await connection.execute(*CITUS["drop_local_copy"](name=name))
    return [name for name, _ in tables]
