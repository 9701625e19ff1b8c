"""The arguments and help of every command except `records`.

Each function imports its implementation only when it is called. Importing all of them takes most
of a second, which `--help`, `--version` and every shell completion would otherwise have to pay.
"""

from pathlib import Path
from typing import Annotated

import typer

from proxy.cli.options import BACKEND, DATABASE, OPTIONS, Source, reads_settings

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def demo(
    exit_after_tour: Annotated[
        bool, typer.Option("--exit", help="End after the tour instead of serving on.")
    ] = False,
) -> None:
    """Show the proxy at work before a sample payments backend, then let you try it."""
    from proxy.cli.demo import run

    run(exit_after_tour)


def init(
    upstream: Annotated[str, OPTIONS["upstream"]],
    openapi: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="OpenAPI 2 or 3, in one file: JSON or YAML, up to 32 MiB. "
            "YAML may hold a million values.",
        ),
    ] = None,
    preset: Annotated[str | None, OPTIONS["preset"]] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file, in place of stdout."),
    ] = None,
) -> None:
    """Write a short file of rules, from your API's description if it has one."""
    from proxy.onboarding.init import run

    run(upstream, preset, openapi, output)


@reads_settings(*BACKEND, *DATABASE)
def check(
    source: Source,
    method: Annotated[str | None, typer.Argument(help="A request's method, such as POST.")] = None,
    path: Annotated[str | None, typer.Argument(help="Its path, such as /v1/refunds.")] = None,
) -> None:
    """Validate the configuration. With METHOD and PATH, show the rule that a request gets."""
    from proxy.cli.check import run

    run(*source, method, path)


@reads_settings(*BACKEND)
def verify(
    source: Source,
    request: Annotated[
        Path, typer.Option(metavar="FILE", help="A .http file with {{key}} in place of the key.")
    ],
    other_credential: Annotated[
        str | None,
        typer.Option(metavar="'NAME: VALUE'", help="A header, such as the caller's next token."),
    ] = None,
    other_caller: Annotated[
        str | None,
        typer.Option(metavar="'NAME: VALUE'", help="A header that makes it another customer."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Agree to make real payments.")] = False,
    as_json: AsJson = False,
) -> None:
    """Repeat a real payment on a staging backend, without and with the rules, and count.

    Exits with 1 if the rules let one through twice or show it to another customer, or if the probe
    is wrong. Exits with 2 if the sample is refused.
    """
    from proxy.onboarding.verify import run

    status = run(*source, request, other_credential, other_caller, yes=yes, as_json=as_json)
    raise typer.Exit(status)


@reads_settings(*BACKEND, *DATABASE, "listen", "admin_listen", "workers")
def serve(
    source: Source,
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

    service.serve(*source, accept_key_change)


@reads_settings(*BACKEND, *DATABASE)
def doctor(
    source: Source,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Show this check's findings as notes. Repeatable."),
    ] = None,
    as_json: AsJson = False,
    scan_seconds: Annotated[
        int, typer.Option(min=0, help="How long to count records by encryption key.")
    ] = 5,
) -> None:
    """Check the database, the backend and the rules. Changes nothing; exits with 1 on an error."""
    from proxy.config import load
    from proxy.doctor import run

    passed = run(load(*source), scan_seconds, accept or [], strict=strict, as_json=as_json)
    raise typer.Exit(0 if passed else 1)


@reads_settings(*DATABASE)
def migrate(
    source: Source,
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

    with_store(load(*source, needs_upstream=False), run)
    typer.echo("The schema is up to date.")
