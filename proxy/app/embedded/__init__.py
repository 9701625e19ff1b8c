"""A private Postgres, run from the machine's own binaries, for when no database URL is given.

Several processes can use the cluster at once, such as `serve` and `records`. Three file locks,
which the kernel drops however a process ends, keep track of them:

- every process that uses the cluster shares USERS_LOCK;
- one keeper (keeper.py) holds KEEPER_LOCK, and runs Postgres until no user is left. If either of
  the two dies, a user finds that lock free and starts another keeper;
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
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import platformdirs

from proxy.app.embedded import keeper
from proxy.errors import SetupError
from proxy.telemetry.logs import log

_SERVE_LOCK = "serve.lock"
_KEEPER_LOCK = "keeper.lock"
_LOG = "postgres.log"

# These limits are arbitrary.
_HANDOVER_S = 2  # A proxy that was just killed may not have let go of its lock yet.
_START_TRIES = 10  # The processes of a killed server may need a moment to exit.
_START_S = 600  # Recovery after a crash can be slow.
_STOP_S = 60


@contextmanager
def running(data_dir: Path | None) -> Iterator[str]:
    """The cluster's URL, for the one `serve` of this folder."""
    folder = _prepare_folder(data_dir)
    with _open(folder / _SERVE_LOCK) as lock:
        if not any(_try_lock(lock, fcntl.LOCK_EX) for _ in _polls(_HANDOVER_S)):
            raise SetupError(
                f"Another proxy is already using the data folder {folder}. Stop it, choose "
                "another folder with --data-dir, or give both one database with --database-url."
            )
        with attached(folder) as url:
            yield url


@contextmanager
def attached(data_dir: Path | None) -> Iterator[str]:
    """The URL of the running cluster, or of one that is started for the moment."""
    folder, done = _prepare_folder(data_dir), threading.Event()
    watcher = threading.Thread(target=_restart_until, args=(folder, done), daemon=True)
    try:
        with _open(folder / keeper.USERS_LOCK) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # This waits while a keeper is stopping.
            host = quote(str(_start(folder).socket_dir))
            watcher.start()
            try:
                yield f"postgresql://{keeper.ROLE}@/postgres?host={host}&port={keeper.PORT}"
            finally:
                done.set()
                watcher.join()
    finally:
        for _ in _polls(_STOP_S):  # The last user waits until Postgres has stopped.
            if _is_free(folder / _KEEPER_LOCK) or _has_users(folder):
                break


# Starting and restarting


def _start(folder: Path) -> keeper.Postmaster:
    tries = 0
    for _ in _polls(_START_S):
        if tries < _START_TRIES:
            tries += _start_keeper(folder, empties_log=True)
        elif _is_free(folder / _KEEPER_LOCK):
            break
        server = keeper.listening_server(folder)
        if server and server.ready:
            return server
    lines = (folder / _LOG).read_text(errors="replace").strip().splitlines() or ["no message"]
    cause = next((line for line in lines if "FATAL" in line or "error:" in line), lines[-1])
    raise SetupError(
        f"The embedded Postgres did not start ({cause.strip()}). See {folder / _LOG}, or use "
        "another database with --database-url."
    )


def _restart_until(folder: Path, done: threading.Event) -> None:
    while not done.wait(keeper.WATCH_S):
        with suppress(OSError, SetupError):
            # A cluster that is gone stays gone, because an empty one would forget every key.
            if (folder / keeper.CLUSTER).exists() and _start_keeper(folder, empties_log=False):
                log.error("the embedded Postgres or its keeper ended, and is being started again")


def _start_keeper(folder: Path, *, empties_log: bool) -> bool:
    """Returns False if there is one already."""
    with _open(folder / _KEEPER_LOCK) as lock, _open(folder / _LOG) as output:
        if not _try_lock(lock, fcntl.LOCK_EX):
            return False
        version = folder / keeper.CLUSTER / "PG_VERSION"
        binaries = find_binaries(version.read_text().strip() if version.exists() else None)
        if empties_log:
            output.truncate(0)
        process = subprocess.Popen(
            [sys.executable, "-I", keeper.__file__, folder, binaries],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            cwd="/",
            # Ctrl-C must not reach Postgres, because the proxy needs it in order to drain.
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return True


def _polls(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(keeper.POLL_S)


# The data folder and its locks


def default_data_dir() -> Path:
    if os.geteuid() != 0:
        return platformdirs.user_data_path("idempotency-proxy")
    # Postgres will not run as root, and no other account can enter root's home.
    if sys.platform == "darwin":
        return platformdirs.site_data_path("idempotency-proxy")
    return Path("/var/lib/idempotency-proxy")


def unprivileged_account() -> pwd.struct_passwd:
    """The account that runs Postgres when the proxy runs as root."""
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise SetupError("Postgres will not run as root. Add an account named postgres for it.")


def _prepare_folder(data_dir: Path | None) -> Path:
    find_binaries()  # With no Postgres at all, that is the error to report.
    folder = (data_dir or default_data_dir()).expanduser().resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = {entry.name for entry in folder.iterdir()} - {"lost+found", ".DS_Store"}
        if names and keeper.USERS_LOCK not in names:
            raise SetupError(
                f"The data folder {folder} holds files that are not the proxy's. "
                "Choose an empty or a new folder with --data-dir."
            )
        if os.geteuid() == 0:
            _hand_to_unprivileged_account(folder)
        _open(folder / keeper.USERS_LOCK).close()  # This first file marks the folder as ours.
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(
            f"The data folder {folder} cannot be used ({cause}). Choose another with --data-dir."
        ) from None
    return folder


def _hand_to_unprivileged_account(folder: Path) -> None:
    uid, gid = folder.stat().st_uid, folder.stat().st_gid
    if uid == 0:
        account = unprivileged_account()
        uid, gid = account.pw_uid, account.pw_gid
    enter = ["/bin/sh", "-c", 'test -x "$0"', str(folder.parent)]
    if subprocess.run(enter, user=uid, group=gid, extra_groups=[]).returncode != 0:
        raise SetupError(
            f"Postgres will not run as root, and its own account has no permission to reach "
            f"{folder}. Choose a folder whose parents anyone may enter, such as "
            f"{default_data_dir()}, with --data-dir, or run the proxy as another user."
        )
    os.chown(folder, uid, gid)


def _open(path: Path) -> BinaryIO:
    """Opens or creates a file in the data folder, which then belongs to the folder's owner."""
    # Root writes here too, so it must not follow a link that the folder's owner made.
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.geteuid() == 0:
        os.fchown(descriptor, path.parent.stat().st_uid, -1)
    return os.fdopen(descriptor, "ab")


def _has_users(folder: Path) -> bool:
    """Users share their lock, while a keeper that is stopping has it alone."""
    lock = folder / keeper.USERS_LOCK
    return not _is_free(lock) and _is_free(lock, fcntl.LOCK_SH)


def _is_free(path: Path, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        with _open(path) as lock:
            return _try_lock(lock, mode)
    except FileNotFoundError:  # The folder was deleted meanwhile.
        return True


def _try_lock(lock: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


# The binaries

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
        if major is None:
            return folder
        other = str(_numbers(_output(folder / "postgres", "--version"))[0])
        if other == major:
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


def _numbers(text: Path | str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(text))]


def _output(*command: Path | str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
