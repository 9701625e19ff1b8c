"""The arguments and help of every command except `records`.

Each function imports its implementation only when it is called. Importing all of them takes most
of a second, which `--help`, `--version` and every shell completion would otherwise have to pay.
"""

from pathlib import Path
from typing import Annotated

import typer

from proxy.cli.options import (
    ConfigOption,
    DatabaseUrlOption,
    DataDirOption,
    EditionOption,
    PresetOption,
    UpstreamOption,
)


def demo(
    exit_after_tour: Annotated[
        bool, typer.Option("--exit", help="End after the tour instead of serving on.")
    ] = False,
) -> None:
    """Show the proxy at work before a sample payments backend, then let you try it."""
    from proxy.cli.demo import run

    run(exit_after_tour)


def init(
    upstream: Annotated[str, typer.Option(metavar="URL", help="The backend's address.")],
    openapi: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="OpenAPI 2 or 3, in one file: JSON or YAML, up to 32 MiB. "
            "YAML may hold a million values.",
        ),
    ] = None,
    preset: PresetOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file, in place of stdout."),
    ] = None,
) -> None:
    """Write a short file of rules, from your API's description if it has one."""
    from proxy.onboarding.init import run

    run(upstream, preset, openapi, output)


def check(
    method: Annotated[str | None, typer.Argument(help="A request's method, such as POST.")] = None,
    path: Annotated[str | None, typer.Argument(help="Its path, such as /v1/refunds.")] = None,
    config: ConfigOption = None,
    edition: EditionOption = None,
    preset: PresetOption = None,
    upstream: UpstreamOption = None,
    database_url: DatabaseUrlOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Validate the configuration. With METHOD and PATH, show the rule that a request gets."""
    from proxy.cli.check import run

    flags = {
        "edition": edition,
        "preset": preset,
        "upstream": upstream,
        "database_url": database_url,
        "data_dir": data_dir,
    }
    run(config, flags, method, path)


def verify(
    request: Annotated[
        Path, typer.Option(metavar="FILE", help="A .http file with {{key}} in place of the key.")
    ],
    config: ConfigOption = None,
    other_credential: Annotated[
        str | None,
        typer.Option(metavar="'NAME: VALUE'", help="A header, such as the caller's next token."),
    ] = None,
    other_caller: Annotated[
        str | None,
        typer.Option(metavar="'NAME: VALUE'", help="A header that makes it another customer."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Agree to make real payments.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    upstream: UpstreamOption = None,
    edition: EditionOption = None,
    preset: PresetOption = None,
) -> None:
    """Repeat a real payment on a staging backend, without and with the rules, and count.

    Exits with 1 if the rules let one through twice or show it to another customer, or if the probe
    is wrong. Exits with 2 if the sample is refused.
    """
    from proxy.onboarding.verify import run

    flags = {"upstream": upstream, "edition": edition, "preset": preset}
    raise typer.Exit(
        run(config, flags, request, other_credential, other_caller, yes=yes, as_json=as_json)
    )


def serve(
    config: ConfigOption = None,
    upstream: UpstreamOption = None,
    edition: EditionOption = None,
    preset: PresetOption = None,
    database_url: DatabaseUrlOption = None,
    data_dir: DataDirOption = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where callers connect.")
    ] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Health, metrics, API and console.")
    ] = None,
    workers: Annotated[
        str | None, typer.Option(metavar="N", help="How many processes serve callers.")
    ] = None,
    accept_key_change: Annotated[
        bool,
        typer.Option(
            "--accept-key-change",
            envvar="IDEMPOTENCY_PROXY_ACCEPT_KEY_CHANGE",
            help="Forget earlier key schemes, and with them their live keys.",
        ),
    ] = False,
) -> None:
    """Run the proxy. SIGHUP reloads the configuration; SIGTERM drains and stops."""
    from proxy.app import service

    flags = {
        "upstream": upstream,
        "edition": edition,
        "preset": preset,
        "database_url": database_url,
        "data_dir": data_dir,
        "listen": listen,
        "admin_listen": admin_listen,
        "workers": workers,
    }
    service.serve(service.Start(config, flags, accept_key_change))


def doctor(
    config: ConfigOption = None,
    edition: EditionOption = None,
    preset: PresetOption = None,
    upstream: UpstreamOption = None,
    database_url: DatabaseUrlOption = None,
    data_dir: DataDirOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Show this check's findings as notes. Repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    scan_seconds: Annotated[
        int, typer.Option(min=0, help="How long to count records by encryption key.")
    ] = 5,
) -> None:
    """Check the database, the backend and the rules. Changes nothing; exits with 1 on an error."""
    from proxy.config import load
    from proxy.doctor import run

    flags = {
        "edition": edition,
        "preset": preset,
        "upstream": upstream,
        "database_url": database_url,
        "data_dir": data_dir,
    }
    passed = run(load(config, flags), scan_seconds, accept or [], strict=strict, as_json=as_json)
    raise typer.Exit(0 if passed else 1)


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
    from proxy.cli.database import with_store
    from proxy.config import load
    from proxy.store import Store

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
