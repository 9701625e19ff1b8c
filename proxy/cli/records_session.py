"""What every `records` command shares: its options, its actor, and how it ends."""

import json
import os
import pwd
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from proxy.admin.operators import Operator
from proxy.admin.refusals import Refusal
from proxy.admin.views import View
from proxy.cli import records_text
from proxy.cli.database import with_store
from proxy.config import load
from proxy.config.admin import RESERVED_ACTORS
from proxy.config.faults import printable
from proxy.errors import SetupError
from proxy.store import Store

Shown = TypeVar("Shown", bound=View)

Reason = Annotated[str, typer.Option(help="What you checked. It stays in the audit trail.")]
Route = Annotated[str | None, typer.Option(help="A route's name.")]
Header = Annotated[
    list[str] | None, typer.Option("--header", "-H", help="'Name: value'. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, as the API would.")]


def run(
    job: Callable[[Operator], Awaitable[Shown]],
    as_json: bool,
    config: Path | None,
    database_url: str | None,
    data_dir: str | None,
) -> Shown:
    flags = {"database_url": database_url, "data_dir": data_dir}
    settings = load(config, flags, needs_upstream=False)

    async def as_system_user(store: Store) -> Shown:
        if await store.schema.pending_migrations():
            raise SetupError(
                "This database lacks the proxy's tables, or their latest changes. Check that it "
                "is the one that the proxy uses, and if so run `idempotency-proxy migrate`."
            )
        return await job(Operator(_system_user(), "decide", store, settings))

    try:
        view = with_store(settings, as_system_user)
    except Refusal as refusal:
        if refusal.code == "database_unavailable":
            raise SetupError(refusal.detail) from None
        typer.echo(refusal.body() if as_json else printable(refusal.detail), err=not as_json)
        raise typer.Exit(2 if refusal.code == "invalid" else 1) from None
    # json.dumps escapes all but printable ASCII, so this too is safe on a terminal.
    lines = [json.dumps(view.model_dump(mode="json"))] if as_json else records_text.lines(view)
    typer.echo("\n".join(lines))
    return view


def headers_of(lines: list[str] | None) -> dict[str, str]:
    headers = {}
    for name, colon, value in (line.partition(":") for line in lines or ()):
        if not colon or name in headers:
            raise Refusal("invalid", "headers: expected 'Name: value', and each name once")
        headers[name] = value
    return headers


def _system_user() -> str:
    """By the process's id, not by $USER, which anyone can set."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in many containers
        return f"uid {os.getuid()}"
    return f"user {name}" if name in RESERVED_ACTORS else name  # Debian has one called proxy
