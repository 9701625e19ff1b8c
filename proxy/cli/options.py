"""The options that say where a command's settings come from.

Each one overrides a field of the configuration file. The loader reads their environment variables.
"""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

Command = Callable[..., None]

DATABASE = ("database_url", "data_dir")
BACKEND = ("upstream", "preset", "edition")

_CONFIG = typer.Option("--config", "-c", envvar="IDEMPOTENCY_PROXY_CONFIG", help="The YAML file.")
OPTIONS = {
    "upstream": typer.Option(metavar="URL", help="The backend's address."),
    "preset": typer.Option(metavar="NAME", help="A provider's rules."),
    # It has no effect, but scripts that were written for release 2 pass `--edition 2`.
    "edition": typer.Option(hidden=True),
    "database_url": typer.Option(metavar="DSN", help="Postgres. Without it, an embedded one."),
    "data_dir": typer.Option(metavar="DIR", help="The embedded Postgres's folder."),
    "listen": typer.Option(metavar="HOST:PORT", help="Where callers connect."),
    "admin_listen": typer.Option(metavar="HOST:PORT", help="Health, metrics, API and console."),
    "workers": typer.Option(metavar="N", help="How many processes serve callers."),
}


class Source(NamedTuple):
    """The first two arguments of `proxy.config.load`."""

    config: Path | None
    flags: dict[str, str | None]


def reads_settings(*names: str) -> Callable[[Command], Command]:
    """Gives a command `--config` and the named options. Its first argument is their `Source`."""
    types: dict[str, Any] = {"config": Annotated[Path | None, _CONFIG]}
    types |= {name: Annotated[str | None, OPTIONS[name]] for name in names}
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in types.items()
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_source(config: Path | None, **given: Any) -> None:
            flags = {name: given.pop(name) for name in names}
            command(Source(config, flags), **given)

        # Typer reads a command's options from its signature.
        _source, *own = signature(command).parameters.values()
        own = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in own]
        vars(with_source)["__signature__"] = Signature(shared + own)
        return with_source

    return decorate
