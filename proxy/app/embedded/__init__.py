"""A private Postgres, run from the machine's own binaries, for when no database URL is given.

Three file locks, which the kernel drops however a process ends, hold it together:

- every process that uses the cluster shares USERS_LOCK;
- one keeper (keeper.py) holds KEEPER_LOCK, and runs Postgres until no user is left. If it
  dies, a user starts another;
- `serve` also holds SERVE_LOCK, so that a second one is refused.
"""

import fcntl
import os
import pwd
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

import platformdirs

from proxy.app.embedded import keeper
from proxy.errors import SetupError
from proxy.telemetry.logs import log

_SERVE_LOCK = "serve.lock"
_KEEPER_LOCK = "keeper.lock"
_LOG = "postgres.log"

# These times are arbitrary.
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 1
_HANDOVER_SECONDS = 2  # a proxy that was just killed may not have let go yet
_START_SECONDS = 600  # recovery after a crash can be slow
_STOP_SECONDS = 60


_NAME = "idempotency-proxy"
_IGNORED_FILES = {"lost+found", ".DS_Store"}


def default_data_dir() -> Path:
    if os.geteuid() != 0:
        return platformdirs.user_data_path(_NAME)
    # Postgres will not run as root, and no other account can enter root's home.
    return (
        platformdirs.site_data_path(_NAME) if sys.platform == "darwin" else Path("/var/lib", _NAME)
    )


def unprivileged_account() -> pwd.struct_passwd:
    """The account that runs Postgres when the proxy runs as root."""
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise SetupError("Postgres will not run as root. Add an account named postgres for it.")


@dataclass(frozen=True)
class Folder:
    """The data folder. Postgres runs as the account that owns it."""

    path: Path

    @classmethod
    def prepare(cls, data_dir: Path | None) -> Self:
        folder = cls((data_dir or default_data_dir()).expanduser().resolve())
        try:
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder._refuse_if_foreign()
            if os.geteuid() == 0:
                folder._hand_to_unprivileged_account()
            with folder.open(keeper.USERS_LOCK):  # the first file, which marks the folder as ours
                return folder
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise SetupError(
                f"The data folder {folder.path} cannot be used ({cause}). "
                "Choose another with --data-dir."
            ) from None

    @contextmanager
    def open(self, name: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        # Root writes here too, so it must not follow a link that the folder's owner made.
        descriptor = os.open(self.path / name, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if os.geteuid() == 0:
                os.fchown(descriptor, self.path.stat().st_uid, -1)
            yield descriptor
        finally:
            os.close(descriptor)

    def _refuse_if_foreign(self) -> None:
        names = {entry.name for entry in self.path.iterdir()} - _IGNORED_FILES
        if names and keeper.USERS_LOCK not in names:
            raise SetupError(
                f"The data folder {self.path} holds files that are not the proxy's. "
                "Choose an empty or a new folder with --data-dir."
            )

    def _hand_to_unprivileged_account(self) -> None:
        status = self.path.stat()
        uid, gid = status.st_uid, status.st_gid
        if uid == 0:
            account = unprivileged_account()
            uid, gid = account.pw_uid, account.pw_gid
        enter = ["/bin/sh", "-c", 'test -x "$0"', str(self.path.parent)]
        if subprocess.run(enter, user=uid, group=gid, extra_groups=[]).returncode != 0:
            raise SetupError(
                f"Postgres will not run as root, and its own account has no permission to reach "
                f"{self.path}. Choose a folder whose parents anyone may enter, such as "
                f"{default_data_dir()}, with --data-dir, or run the proxy as another user."
            )
        os.chown(self.path, uid, gid)


@contextmanager
def running(data_dir: Path | None) -> Iterator[str]:
    """The cluster's URL, for the one `serve` of this folder."""
    folder = _folder(data_dir)
    with folder.open(_SERVE_LOCK) as lock:
        if not any(_try_lock(lock, fcntl.LOCK_EX) for _ in _polls(_HANDOVER_SECONDS)):
            raise SetupError(
                f"Another proxy is already using the data folder {folder.path}. Stop it, choose "
                "another folder with --data-dir, or give both one database with --database-url."
            )
        with _using(folder) as url:
            yield url


@contextmanager
def attached(data_dir: Path | None) -> Iterator[str]:
    """The URL of the running cluster, or of one that is started for the moment."""
    with _using(_folder(data_dir)) as url:
        yield url


def _folder(data_dir: Path | None) -> Folder:
    find_binaries()  # with no Postgres at all, that is the error to report
    return Folder.prepare(data_dir)


@contextmanager
def _using(folder: Folder) -> Iterator[str]:
    started: subprocess.Popen[bytes] | None = None
    try:
        with folder.open(keeper.USERS_LOCK) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # waits while a keeper is stopping
            for _ in _polls(_START_SECONDS):
                if started is None:
                    started = _start_keeper(folder)
                elif started.poll() is not None:
                    raise _start_failure(folder)
                server = keeper.listening_server(folder.path)
                if server and server.ready:
                    break
            else:
                raise _start_failure(folder)
            host = quote(str(server.socket_dir))
            with _replacing_keepers(folder, server.socket_dir):
                yield f"postgresql://{keeper.ROLE}@/postgres?host={host}&port={keeper.PORT}"
    finally:
        for _ in _polls(_STOP_SECONDS):
            if _is_free(folder, _KEEPER_LOCK, fcntl.LOCK_EX) or _has_users(folder):
                break
        if started:
            started.poll()


@contextmanager
def _replacing_keepers(folder: Folder, socket_dir: Path) -> Iterator[None]:
    def watch() -> None:
        while not done.wait(_WATCH_SECONDS):
            with suppress(OSError, SetupError):
                # A cluster that is gone stays gone: an empty one would forget every key.
                if (folder.path / keeper.CLUSTER).exists() and _start_keeper(folder, socket_dir):
                    log.error("the embedded Postgres lost its keeper, and is being started again")

    done, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _start_keeper(folder: Folder, *socket_dir: Path) -> subprocess.Popen[bytes] | None:
    """None if there is one already."""
    with folder.open(_KEEPER_LOCK) as lock:
        if not _try_lock(lock, fcntl.LOCK_EX):
            return None
        binaries = _binaries_for(folder)
        with folder.open(_LOG, os.O_WRONLY | os.O_TRUNC | os.O_APPEND) as output:
            return subprocess.Popen(
                [sys.executable, "-I", keeper.__file__, folder.path, binaries, *socket_dir],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock],
                cwd="/",
                # Ctrl-C must not reach Postgres: the proxy needs it in order to drain.
                start_new_session=True,
            )


def _binaries_for(folder: Folder) -> Path:
    version = folder.path / keeper.CLUSTER / "PG_VERSION"
    return find_binaries(version.read_text().strip() if version.exists() else None)


def _start_failure(folder: Folder) -> SetupError:
    path = folder.path / _LOG
    lines = path.read_text(errors="replace").strip().splitlines() or ["no message"]
    cause = next((line for line in lines if "FATAL" in line or "error:" in line), lines[-1])
    return SetupError(
        f"The embedded Postgres did not start ({cause.strip()}). See {path}, or use another "
        "database with --database-url."
    )


def _has_users(folder: Folder) -> bool:
    """Users share their lock, while a keeper that is stopping has it alone."""
    held = not _is_free(folder, keeper.USERS_LOCK, fcntl.LOCK_EX)
    return held and _is_free(folder, keeper.USERS_LOCK, fcntl.LOCK_SH)


def _is_free(folder: Folder, name: str, mode: int) -> bool:
    try:
        with folder.open(name) as lock:
            return _try_lock(lock, mode)
    except FileNotFoundError:  # the folder was deleted meanwhile
        return True


def _try_lock(lock: int, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _polls(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_SECONDS)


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
