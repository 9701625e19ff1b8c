"""The process that runs Postgres for as long as any other process holds USERS_LOCK.

It is started as a script, with the data folder, the folder of the binaries and, if it replaces a
keeper that died, the folder of that one's socket. It imports only the standard library, so that
it stays small. Its output is the cluster's log.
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
from pathlib import Path
from typing import NamedTuple

USERS_LOCK = "idempotency-proxy.lock"
CLUSTER = "pgdata"
ROLE = "idempotency"
PORT = 5432  # only names the socket file

_SETTINGS = {
    "listen_addresses": "",
    "port": PORT,
    "unix_socket_permissions": "0700",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": 200,
    "log_checkpoints": "off",
    # A failed statement's details would quote records.
    "log_error_verbosity": "terse",
    "log_min_error_statement": "panic",
}
# Both are arbitrary. The processes of a killed server may need a moment to exit.
_FIRST_START_TRIES = 10
_WATCH_SECONDS = 0.3


class Postmaster(NamedTuple):
    pid: int
    socket_dir: Path
    ready: bool


def listening_server(folder: Path) -> Postmaster | None:
    """What postmaster.pid says, if its socket proves that it is not left over from a crash."""
    pid_file = folder / CLUSTER / "postmaster.pid"
    try:
        lines = pid_file.read_text().split("\n")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(f"{lines[4]}/.s.PGSQL.{PORT}")
        if pid_file.read_text().split("\n") != lines:  # a new server wrote it meanwhile
            return None
        return Postmaster(int(lines[0]), Path(lines[4]), lines[7].strip() == "ready")
    except (OSError, IndexError):
        return None


class Keeper:
    def __init__(self, folder: Path, binaries: Path, socket_dir: Path | None = None) -> None:
        self._folder = folder
        self._previous_socket_dir = socket_dir
        self._cluster = folder / CLUSTER
        self._binaries = binaries
        self._owner = folder.stat()
        self._unused = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._await_last_user, daemon=True).start()
        if not self._cluster.exists():
            self._create_cluster()
        # If an earlier keeper was killed, its server is taken over as it stands.
        orphan = listening_server(self._folder)
        socket_dir = orphan.socket_dir if orphan else self._choose_socket_dir()
        try:
            self._keep_running(socket_dir)
        finally:
            if socket_dir != self._cluster:
                socket_dir.rmdir()

    def _await_last_user(self) -> None:
        # Held until this process ends, so that the next user waits for the shutdown.
        fcntl.flock(os.open(self._folder / USERS_LOCK, os.O_RDONLY), fcntl.LOCK_EX)
        self._unused.set()

    def _create_cluster(self) -> None:
        """Builds it aside and renames it, so that a half-made cluster is never used."""
        for abandoned in self._folder.glob(f"{CLUSTER}.new-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        fresh = self._private_dir(f"{CLUSTER}.new-", self._folder)
        options = [f"--username={ROLE}", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        if self._spawn("initdb", f"--pgdata={fresh}", *options).wait() != 0:
            sys.exit(1)
        fresh.rename(self._cluster)
        os.fsync(os.open(self._folder, os.O_RDONLY))

    def _choose_socket_dir(self) -> Path:
        if previous := self._previous_socket_dir:  # its users have a URL already
            if not previous.exists():
                self._private_dir(f"{previous.name}-", previous.parent).rename(previous)
            if previous.lstat().st_uid != self._owner.st_uid:
                sys.exit(f"{previous} now belongs to another account")
            return previous
        # A socket's path has room for about 100 bytes, and both Postgres and URLs split on commas.
        if re.fullmatch(r"[\w ./-]{1,85}", str(self._cluster), re.ASCII):
            return self._cluster
        return self._private_dir("idempotency-proxy-", Path("/tmp"))

    def _keep_running(self, socket_dir: Path) -> None:
        settings = {**_SETTINGS, "unix_socket_directories": socket_dir}
        options = [f"--{name}={value}" for name, value in settings.items()]
        child, tries, has_run = None, 0, False
        while not self._unused.is_set():
            server = listening_server(self._folder)
            has_run = has_run or bool(server and server.ready)
            if server is None and (child is None or child.poll() is not None):
                if tries >= _FIRST_START_TRIES and not has_run:
                    return
                child, tries = (
                    self._spawn("postgres", "-D", str(self._cluster), *options),
                    tries + 1,
                )
            self._unused.wait(_WATCH_SECONDS)
        self._stop(child)

    def _stop(self, child: subprocess.Popen[bytes] | None) -> None:
        """SIGINT is Postgres's fast shutdown, which does not wait for clients."""
        if child and child.poll() is None:
            child.send_signal(signal.SIGINT)
            child.wait()
        elif orphan := listening_server(self._folder):
            os.kill(orphan.pid, signal.SIGINT)
            while listening_server(self._folder):
                time.sleep(_WATCH_SECONDS)

    def _private_dir(self, prefix: str, parent: Path) -> Path:
        path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        if os.geteuid() == 0:
            os.chown(path, self._owner.st_uid, self._owner.st_gid, follow_symlinks=False)
        return path

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        as_root = os.geteuid() == 0
        try:
            return subprocess.Popen(
                [self._binaries / program, *arguments],
                # The proxy's own environment holds secrets, and perhaps another server's PG*.
                env={"PATH": os.defpath, "LC_ALL": "C"},
                user=self._owner.st_uid if as_root else None,
                group=self._owner.st_gid if as_root else None,
                extra_groups=[] if as_root else None,
            )
        except OSError as error:
            sys.exit(f"cannot run {self._binaries / program}: {error.strerror}")


if __name__ == "__main__":
    # A service manager signals every process at once, but the proxy has yet to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    Keeper(*map(Path, sys.argv[1:])).run()
