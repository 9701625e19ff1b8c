"""A database that lasts as long as one command, for `verify` and `demo`."""

import asyncio
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proxy.app import embedded


@contextmanager
def temporary_database(prefix: str) -> Iterator[tuple[Path, str]]:
    """Run an embedded Postgres in a new folder, and yield its data directory and its URL.

    From now on, a signal to stop cancels the current task, so that the folder is still deleted.
    Only the first signal counts, so that a second Ctrl-C does not cut the clean-up short.
    """
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    with tempfile.TemporaryDirectory(prefix=prefix) as folder:
        Path(folder).chmod(0o711)  # Under root, Postgres runs as another account.
        data_dir = Path(folder, "data")
        with embedded.attached(data_dir) as url:
            yield data_dir, url
