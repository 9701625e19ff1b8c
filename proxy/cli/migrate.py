"""`migrate`: brings the database's schema up to date."""

from typing import Annotated

import typer

from proxy.cli.database import with_store
from proxy.cli.options import ConfigOption, DatabaseUrlOption, DataDirOption
from proxy.config import load
from proxy.store import Store


def migrate(
    config: ConfigOption = None,
    database_url: DatabaseUrlOption = None,
    data_dir: DataDirOption = None,
    distribute: Annotated[
        bool,
        typer.Option(
            "--distribute",
            help="Spread the tables over a Citus cluster. Payments pause while records are copied.",
        ),
    ] = False,
    shards: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=64000,
            help="How many shards the first --distribute makes. By default, citus.shard_count.",
        ),
    ] = None,
) -> None:
    """Create the proxy's tables, or bring them up to date."""
    if shards and not distribute:
        raise typer.BadParameter("it needs --distribute", param_hint="--shards")

    async def run(store: Store) -> None:
        for name in await store.schema.migrate():
            typer.echo(f"Applied {name}.")
        if distribute:
            moved = await store.schema.distribute(shards)
            for name in moved:
                typer.echo(f"Distributed {name}.")
            if not moved:
                typer.echo("The tables were distributed already, and keep their shards.")

    flags = {"database_url": database_url, "data_dir": data_dir}
    with_store(load(config, flags, needs_upstream=False), run)
    typer.echo("The schema is up to date.")
