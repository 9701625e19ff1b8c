"""`serve`: runs the proxy."""

from typing import Annotated

import typer

from proxy.app import service
from proxy.cli.options import (
    ConfigOption,
    DatabaseUrlOption,
    DataDirOption,
    EditionOption,
    PresetOption,
    UpstreamOption,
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
