"""The command line: one module for each command."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from proxy.cli.check import check
from proxy.cli.demo import demo
from proxy.cli.doctor import doctor
from proxy.cli.init import init
from proxy.cli.migrate import migrate
from proxy.cli.records import records
from proxy.cli.serve import serve
from proxy.cli.verify import verify
from proxy.errors import SetupError

# Each command, in the order of use, with the arguments of its example.
_COMMANDS: dict[Callable[..., None], str] = {
    demo: "--exit",
    init: "--upstream http://127.0.0.1:9000 --openapi openapi.yaml --output proxy.yaml",
    check: "--config proxy.yaml POST /payments",
    verify: "--config proxy.yaml --request payment.http --yes",
    serve: "--config proxy.yaml --listen 0.0.0.0:8080",
    doctor: "--config proxy.yaml --strict",
    migrate: "--config proxy.yaml",
}

app = typer.Typer(
    help="Makes a payments backend safe to retry.",
    epilog="Example: idempotency-proxy demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show the values of variables
)
for _command, _example in _COMMANDS.items():
    app.command(epilog=f"Example: idempotency-proxy {_command.__name__} {_example}")(_command)
app.add_typer(
    records, name="records", epilog="Example: idempotency-proxy records list --state in_doubt"
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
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
    try:
        app()
    except SetupError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
