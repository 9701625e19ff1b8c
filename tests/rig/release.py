"""The earlier releases, installed from the project's own history.

Each gets its own environment in `.release/`, which borrows this one's dependencies, so nothing
is downloaded. It is made once, however many processes ask at the same moment.
"""

import fcntl
import hashlib
import io
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

COMMITS = {1: "5d1397d", 2: "21e3cfe"}
ROOT = Path(__file__).parents[2]

_CACHE = ROOT / ".release"
_CHECKOUT = hashlib.sha256(f"{ROOT}{sys.prefix}".encode()).hexdigest()[:8]
_SCRIPT = """#!/bin/sh
exec "$(dirname "$0")/python" -P -c '
import sys
from proxy.cli import main
sys.argv[0] = "idempotency-proxy"
main()' "$@"
"""


class NoHistory(Exception):
    """A release cannot be had here. The message says why."""


def command(number):
    """The path of that release's `idempotency-proxy`. Raises NoHistory."""
    script = _CACHE / f"{COMMITS[number]}-{_CHECKOUT}" / "bin" / "idempotency-proxy"
    _CACHE.mkdir(exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not script.exists():
            _install(number, script)
    return str(script)


def _install(number, script):
    home = script.parents[1]
    (_CACHE / ".gitignore").write_text("*\n")
    archive = _archive(number)
    shutil.rmtree(home, ignore_errors=True)  # what an interrupted run left
    venv.create(home, symlinks=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        files.extractall(home / "source")
    # The source comes first, so that it hides this code even where that is installed as a wheel.
    folders = (home / "source", sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    [packages] = home.glob("lib/python*/site-packages")
    (packages / "release.pth").write_text("".join(f"{folder}\n" for folder in folders))
    draft = script.with_suffix(".new")
    draft.write_text(_SCRIPT)
    draft.chmod(0o755)
    draft.rename(script)


def _archive(number):
    try:
        return subprocess.run(
            ["git", "archive", COMMITS[number]], cwd=ROOT, capture_output=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        raise NoHistory(
            f"git cannot find release {number} (commit {COMMITS[number]}) here, as in a shallow "
            "clone or a source archive; `git fetch --unshallow` brings it"
        ) from None
