"""The process that runs Postgres, and stops it once no other process holds USERS_LOCK.

It is a process of its own so that Postgres is stopped even if the proxy is killed. It exits when
Postgres does. It is started as a script, with the data folder and the folder of the binaries, and
imports only the standard library, so that it stays small. Its output is the cluster's log.
"""

import fcntl
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

USERS_LOCK = "idempotency-proxy.lock"
CLUSTER = "pgdata"
_SOCKET_LINK = "sockets"  # It leads to the folder of the socket, while that is in /tmp.
ROLE = "idempotency"
PORT = 5432  # It only names the socket file.

# Both are arbitrary.
WATCH_S = 0.3  # How often to look whether a process that should be running still is.
POLL_S = 0.02  # How often to look while waiting for something that should happen soon.

_SETTINGS = (
    "--listen_addresses=",
    f"--port={PORT}",
    "--unix_socket_permissions=0700",
    "--fsync=on",
    "--synchronous_commit=on",
    "--max_connections=200",
    "--log_checkpoints=off",
    # A failed statement's details would quote records.
    "--log_error_verbosity=terse",
    "--log_min_error_statement=panic",
)


class Postmaster(NamedTuple):
    pid: int
    socket_dir: Path
    ready: bool


def listening_server(folder: Path) -> Postmaster | None:
    """What postmaster.pid says, if its socket proves that it is not left over from a crash."""
    pid_file = folder / CLUSTER / "postmaster.pid"
    try:
        lines = pid_file.read_text().split("\n")
        server = Postmaster(int(lines[0]), Path(lines[4]), lines[7].strip() == "ready")
        if server.socket_dir.lstat().st_uid != pid_file.stat().st_uid:
            return None  # Since the crash, another account has taken that name in /tmp.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(f"{server.socket_dir}/.s.PGSQL.{PORT}")
        is_unchanged = pid_file.read_text().split("\n") == lines  # A new server would rewrite it.
        return server if is_unchanged else None
    except (OSError, IndexError, ValueError):
        return None


def _keep(folder: Path, binaries: Path) -> None:
    # The thread ends when it gets the lock, which is when the last user has left. The lock is then
    # held until this process exits, so that the next user waits for the shutdown.
    users_lock = os.open(folder / USERS_LOCK, os.O_RDONLY)
    in_use = threading.Thread(target=fcntl.flock, args=(users_lock, fcntl.LOCK_EX), daemon=True)
    in_use.start()

    cluster = folder / CLUSTER
    if not cluster.exists():
        _create_cluster(folder, binaries)
    socket_dir = _make_socket_dir(cluster)
    child = None
    if orphan := listening_server(folder):  # Its keeper was killed, so this one takes it over.
        pid = orphan.pid
    else:
        sockets = f"--unix_socket_directories={socket_dir}"
        child = _spawn(binaries / "postgres", "-D", str(cluster), sockets, *_SETTINGS)
        pid = child.pid

    def is_running() -> bool:
        return child.poll() is None if child else listening_server(folder) is not None

    while in_use.is_alive():
        in_use.join(WATCH_S)
        if in_use.is_alive() and not is_running():
            return  # A user will start another keeper.
    while is_running():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGINT)  # This is the fast shutdown, which waits for no client.
        time.sleep(POLL_S)
    if socket_dir != cluster:
        (folder / _SOCKET_LINK).unlink()
        shutil.rmtree(socket_dir)


def _create_cluster(folder: Path, binaries: Path) -> None:
    """Builds it aside and renames it, so that a half-made cluster is never used."""
    for abandoned in folder.glob(f"{CLUSTER}.new-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    fresh = tempfile.mkdtemp(prefix=f"{CLUSTER}.new-", dir=folder)
    options = [f"--username={ROLE}", "--auth=trust", "--encoding=UTF8", "--locale=C"]
    if _spawn(binaries / "initdb", f"--pgdata={fresh}", *options).wait() != 0:
        sys.exit(1)
    Path(fresh).rename(folder / CLUSTER)
    os.fsync(os.open(folder, os.O_RDONLY))


def _make_socket_dir(cluster: Path) -> Path:
    """A keeper that replaces another keeps its folder, so that a user's URL outlasts a restart."""
    # A socket's path has room for about 100 bytes, and both Postgres and URLs split on commas.
    if re.fullmatch(r"[\w ./-]{1,85}", str(cluster), re.ASCII):
        return cluster
    link = cluster.with_name(_SOCKET_LINK)
    with suppress(OSError):
        earlier = link.readlink()
        earlier.mkdir(mode=0o700, exist_ok=True)
        if earlier.lstat().st_uid == os.geteuid():
            return earlier
    # The name is random, so that no other account can block the start by taking it first.
    link.unlink(missing_ok=True)
    link.symlink_to(tempfile.mkdtemp(prefix="idempotency-proxy-", dir="/tmp"))
    return link.readlink()


def _spawn(program: Path, *arguments: str) -> subprocess.Popen[bytes]:
    try:
        # The proxy's own environment holds secrets, and perhaps another server's PG* variables.
        return subprocess.Popen([program, *arguments], env={"PATH": os.defpath, "LC_ALL": "C"})
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    # A service manager signals every process at once, but the proxy has yet to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if os.geteuid() == 0:  # Postgres will not run as root, so become the data folder's owner.
        owner = Path(sys.argv[1]).stat()
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)
    _keep(*map(Path, sys.argv[1:]))
