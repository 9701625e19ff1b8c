"""Options that several commands share. The loader reads each one's environment variable."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", "-c", envvar="IDEMPOTENCY_PROXY_CONFIG", help="The YAML file."),
]
UpstreamOption = Annotated[
    str | None, typer.Option("--upstream", metavar="URL", help="The backend's address.")
]
# It has no effect, but scripts that were written for release 2 pass `--edition 2`.
EditionOption = Annotated[str | None, typer.Option("--edition", hidden=True)]
PresetOption = Annotated[
    str | None, typer.Option("--preset", metavar="NAME", help="A provider's rules.")
]
DatabaseUrlOption = Annotated[
    str | None,
    typer.Option("--database-url", metavar="DSN", help="Postgres. Without it, an embedded one."),
]
DataDirOption = Annotated[
    str | None, typer.Option("--data-dir", metavar="DIR", help="The embedded Postgres's folder.")
]
