"""Reaches the database, and runs each check of it whose groundwork is there."""

from collections.abc import AsyncIterator
from contextlib import closing, nullcontext

from proxy.app import embedded
from proxy.app.embedded.keeper import CLUSTER
from proxy.config import Settings
from proxy.core.records import NEVER_S
from proxy.doctor import durability, encryption, key_change, schema
from proxy.doctor.findings import Finding, error, note, ok, warning
from proxy.errors import SetupError
from proxy.store import Store, Unavailable


async def examine(settings: Settings, scan_s: float) -> AsyncIterator[Finding]:
    url, data_dir = settings.database.url, settings.database.data_dir
    if not url:
        yield warning(
            "database-embedded",
            "With no database.url the records stay on this machine. A second proxy would not see "
            "them, and they end with this disk.",
            "For production, set database.url to a Postgres that every proxy shares.",
        )
        folder = (data_dir or embedded.default_data_dir()).expanduser()
    try:
        if not url and not (folder / CLUSTER).exists():
            embedded.find_binaries()
            yield note("database", f"{folder} holds no database yet.", "`serve` will create it.")
            return
        with (
            nullcontext(url) if url else embedded.attached(data_dir) as found,
            closing(Store.connect(found, settings)) as store,
        ):
            async for finding in _examine(store, settings, scan_s):
                yield finding
    except (SetupError, OSError) as fault:
        yield error("database", "The database cannot be used, and was not checked.", str(fault))
    except Unavailable as fault:
        yield error(
            "database",
            f"{str(fault).rstrip('.')}. Its remaining checks did not run.",
            fault.cure or "Check that it is running, and that database.url names the primary.",
        )


async def _examine(store: Store, settings: Settings, scan_s: float) -> AsyncIterator[Finding]:
    server = await store.inspection.server_facts()
    yield ok("database", f"Postgres {server.major} answers and is the primary.")
    for finding in durability.examine(server):
        yield finding
    for node, facts in (await store.inspection.worker_facts()).items():
        for finding in durability.examine_worker(node, facts):
            yield finding
    if await store.inspection.is_distributed_by_hand():
        yield warning(
            "citus",
            "The records were distributed by hand, so each payment goes through the coordinator: "
            "that is slow, and one dead worker stops every key.",
            "Run `idempotency-proxy migrate --distribute`.",
        )

    role = await store.inspection.role_facts()
    missing = await store.inspection.missing_privileges(
        prunes_audit=settings.retention.audit < NEVER_S
    )
    if settings.database.url:  # the embedded cluster's one role is the proxy's own
        yield schema.privileges(role, missing)
    if any("SELECT" in grant for grant in missing):
        yield note(
            "unchecked",
            "The schema's version, rule changes and encryption keys were not checked.",
            "Grant what the role lacks, and run this again.",
        )
        return

    applied = await store.schema.applied_migrations()
    yield schema.version(applied, role, migrates=settings.database.migrate)
    if applied and not await store.schema.pending_migrations():
        for finding in await key_change.examine(store, settings.rules):
            yield finding
    if applied:
        census = await store.inspection.census(scan_s)
        for finding in encryption.examine(census, settings.encryption.keys):
            yield finding
