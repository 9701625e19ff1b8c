"""`check`: validates a configuration, and shows the rule that a request would get."""

import re
from typing import Annotated

import typer

from proxy.cli.check_text import explanation, summary
from proxy.cli.options import (
    ConfigOption,
    DatabaseUrlOption,
    DataDirOption,
    EditionOption,
    PresetOption,
    UpstreamOption,
)
from proxy.config.faults import printable
from proxy.config.loader import trace
from proxy.messages import HEADER_NAME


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
    request = None if method is None else _request(method, path)
    flags = {
        "edition": edition,
        "preset": preset,
        "upstream": upstream,
        "database_url": database_url,
        "data_dir": data_dir,
    }
    # A preset can be looked at with no backend in mind.
    traced = trace(config, flags, needs_upstream=config is not None or preset is None)
    for warning in traced.settings.warnings:
        typer.echo(f"warning: {warning}", err=True)
    for line in explanation(traced, *request) if request else summary(traced):
        typer.echo(printable(line))


def _request(method: str, target: str | None) -> tuple[str, str]:
    if target is None or not HEADER_NAME.fullmatch(method):
        raise typer.BadParameter(
            "expected a method and a path, as in: check --config FILE POST /v1/refunds"
        )
    path = re.split(r"[?#]", re.sub(r"^https?://[^/?#]*/?", "/", target))[0]
    if not path.startswith("/"):
        raise typer.BadParameter("expected a PATH that starts with /")
    return method.upper(), path
