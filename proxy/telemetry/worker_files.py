"""The files in which workers count, as the main process keeps them.

They lie in a temporary folder, which a cleaner may remove at any time. A worker counts on in a
file that has lost its name, so each is held open here, and is copied back when it is needed.
"""

import fnmatch
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.multiprocess import MultiProcessCollector

from proxy.telemetry import WORKERS_FOLDER_VARIABLE
from proxy.telemetry.metrics import summed


class WorkerFiles:
    """Its methods touch the disk, so call them in a thread."""

    def __init__(self) -> None:
        self._folder = _new_folder()
        self._live: dict[str, int] = {}  # descriptors, by name
        self._ended: list[Metric] = []  # the sum of dead workers' counts, which must never fall
        self._lock = threading.Lock()

    def environment(self) -> dict[str, str]:
        """For a new worker."""
        with self._lock:
            return {**os.environ, WORKERS_FOLDER_VARIABLE: str(self._mended_folder())}

    def hold(self, pid: int) -> bool:
        """Once that worker has made its files. False if they are lost already."""
        with self._lock:
            paths = list(self._folder.glob(f"*_{pid}.db"))
            with suppress(FileNotFoundError):
                for path in paths:
                    self._live[path.name] = os.open(path, os.O_RDONLY)
                return bool(paths)
            return False

    def retire(self, pid: int) -> None:
        with self._lock:
            for name in fnmatch.filter(self._live, f"gauge*_{pid}.db"):
                os.close(self._live.pop(name))
            counts = fnmatch.filter(self._live, f"*_{pid}.db")
            self._ended = summed([*self._ended, *self._read(counts)])  # if it fails, they stay held
            for name in counts:
                os.close(self._live.pop(name))
            for path in self._folder.glob(f"*_{pid}.db"):
                path.unlink(missing_ok=True)

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return summed([*self._ended, *self._read(list(self._live))])

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, names: list[str]) -> list[Metric]:
        folder = self._mended_folder()
        for name in names:
            descriptor = self._live[name]
            if not (os.fstat(descriptor).st_nlink and (folder / name).exists()):
                (folder / name).unlink(missing_ok=True)
                (folder / name).write_bytes(_content(descriptor))
        paths = [str(folder / name) for name in names]
        return list(MultiProcessCollector.merge(paths))  # type: ignore[no-untyped-call]

    def _mended_folder(self) -> Path:
        """Never the old name again, which another account may have taken."""
        if not self._folder.exists() or self._folder.lstat().st_uid != os.geteuid():
            self._folder = _new_folder()
        return self._folder


def _new_folder() -> Path:
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="idempotency-metrics-"))


def _content(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
