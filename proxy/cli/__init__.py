"""The `idempotency-proxy` command.

`commands.py` declares each command's arguments and calls its implementation: `check.py` and
`demo.py` here, `proxy.onboarding` for `init` and `verify`, `proxy.doctor`, and `proxy.app` for
`serve`. `records` has subcommands of its own, in `records.py`. `options.py` has the options that
override the configuration file, `database.py` opens the store for the commands that need it, and
`tables.py` aligns their output.

An implementation is imported only when its command runs, so that the others start quickly. A
command reports a problem that its user can fix by raising `SetupError`, which `main` prints without
a traceback.
"""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from proxy.cli import commands
from proxy.errors import SetupError

# Each command, in the order of use, with the arguments of its example.
_COMMANDS: dict[Callable[..., None], str] = {
    commands.demo: "--exit",
    commands.init: "--upstream http://127.0.0.1:9000 --openapi openapi.yaml --output proxy.yaml",
    commands.check: "--config proxy.yaml POST /payments",
    commands.verify: "--config proxy.yaml --request payment.http --yes",
    commands.serve: "--config proxy.yaml --listen 0.0.0.0:8080",
    commands.doctor: "--config proxy.yaml --strict",
    commands.migrate: "--config proxy.yaml",
}


class _LoadsRecordsOnDemand(TyperGroup):
    """Replaces the empty `records` group with the real one when a command line names it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] == "records":
            from proxy.cli.records import records

            self.add_command(get_group(records))
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LoadsRecordsOnDemand,
    help="Makes a payments backend safe to retry.",
    epilog="Example: idempotency-proxy demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show the values of variables
)
for _command, _example in _COMMANDS.items():
    app.command(epilog=f"Example: idempotency-proxy {_command.__name__} {_example}")(_command)
app.add_typer(typer.Typer(), name="records", help="Look at records, and settle those in doubt.")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"idempotency-proxy {version('idempotency-proxy')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    # A quarter of a short command's time would go to searching imported modules for garbage, as
    # they load and again at the exit. The threshold is arbitrary; the default is 700.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Pydantic would read the metadata of every installed package in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        app()
    except SetupError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
