"""Spreading the tables over a Citus cluster. Each step can be repeated."""

from proxy.errors import SetupError
from proxy.store.citus.nodes import SQL
from proxy.store.database import Connection


async def is_distributed(connection: Connection) -> bool:
    return bool(await connection.fetchval(*SQL["is_distributed"]()))


async def prepare(connection: Connection) -> None:
    """Before any change to the tables, in the same transaction."""
    if not await connection.fetchval(*SQL["has_extension"]()):
        raise SetupError(
            "This database does not have the Citus extension. Point database.url at a Citus "
            "coordinator, and run CREATE EXTENSION citus in this database on every node."
        )
    await connection.execute(*SQL["prepare_to_distribute"]())


async def distribute(connection: Connection, shards: int | None) -> list[str]:
    """The tables that were not yet distributed. With no `shards`, Citus's own setting counts."""
    tables = await connection.fetch(*SQL["tables_to_distribute"]())
    # Like a migration, it gives way to a long transaction and does not queue payments behind it.
    await connection.execute("SET LOCAL lock_timeout = '1s'")
    for name, _ in tables:
        await connection.execute(f"LOCK TABLE {name}")
    await connection.execute(*SQL["create_guard"]())
    await connection.execute(*SQL["distribute_functions"]())
    for name, column in tables:
        if name == "idempotency_records":
            await connection.execute(*SQL["distribute_records"](shards=shards))
        else:
            await connection.execute(*SQL["distribute_beside_records"](name=name, by=column))
        await connection.execute(*SQL["drop_local_copy"](name=name))
    return [name for name, _ in tables]
