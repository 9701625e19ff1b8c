"""Where this machine keeps its Postgres server."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from proxy.errors import SetupError

# Debian, the project's own RPMs, and Homebrew on both kinds of Mac.
_USUAL_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)


def find_binaries(major: str | None = None) -> Path:
    """The folder that holds initdb and postgres, of the given major version if there is one."""
    other = None
    for folder in _candidates():
        if not all(os.access(folder / name, os.X_OK) for name in ("initdb", "postgres")):
            continue
        if major is None or (other := _major_version(folder)) == major:
            return folder
    if other:
        raise SetupError(
            f"The data folder was made by Postgres {major}, but this machine has Postgres {other}. "
            f"Install Postgres {major}, or convert the folder with pg_upgrade."
        )
    raise SetupError(
        "No Postgres server is installed. Install one (`apt install postgresql` or "
        "`brew install postgresql@17`), or name a database with --database-url."
    )


def _candidates() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        yield Path(_output(pg_config, "--bindir"))
    for pattern in _USUAL_FOLDERS:
        yield from sorted(Path("/").glob(pattern), key=_numbers, reverse=True)


def _major_version(folder: Path) -> str:
    return str(_numbers(_output(folder / "postgres", "--version"))[0])


def _numbers(text: Path | str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(text))]


def _output(*command: Path | str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
