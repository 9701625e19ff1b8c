"""What must be true of the database before the first key is claimed."""

import asyncio

from proxy.config import Settings
from proxy.errors import SetupError
from proxy.store import Store, Unavailable
from proxy.store.route_tables import Membership
from proxy.telemetry.logs import log

_RETRY_PAUSE_S = 0.5  # arbitrary


async def prepare(store: Store, settings: Settings, *, accept_key_change: bool) -> Membership:
    """Waits for a database that is down. Raises SetupError if waiting would not help."""
    store.log_cures(False)
    while True:
        try:
            await _check_schema(store, settings)
            membership = await store.route_tables.join(
                settings.rules, forget_others=accept_key_change
            )
            await _warn_if_not_durable(store)
            store.log_cures(True)
            return membership
        except Unavailable as error:
            if error.cure:
                raise SetupError(f"{error}. {error.cure}") from None
        await asyncio.sleep(_RETRY_PAUSE_S)


async def _check_schema(store: Store, settings: Settings) -> None:
    if settings.database.migrate:
        for name in await store.schema.migrate():
            log.info("applied a migration", name=name)
    elif pending := await store.schema.pending_migrations():
        raise SetupError(
            f"The database lacks the migration {pending[0].stem}, and database.migrate is false. "
            "Run `idempotency-proxy migrate` first."
        )


async def _warn_if_not_durable(store: Store) -> None:
    """Each write turns synchronous_commit on for itself. Nothing can make up for fsync."""
    if not await store.health.flushes_to_disk():
        log.error(
            "commits are not durable: Postgres runs with fsync off, so a power cut can forget keys "
            "and a retry would then be charged again"
        )
