"""What a worker needs from the machine and from Python: open files, and garbage collection.

The limit on open files is shared out in advance, so that callers can never take them all.
"""

import gc
import resource
import sys
from contextlib import suppress
from typing import NamedTuple

from proxy.background import Job
from proxy.config import Settings
from proxy.http.sockets import METER
from proxy.telemetry.logs import log

_FILES_IF_UNLIMITED = 2**20  # Linux's default for fs.nr_open
_RESERVED = 256  # a generous guess for the database, the admin listener, probes, events and Python
_FILES_PER_CONNECTION = 3  # its own socket, and up to two descriptors for the backend's
# Idle and unguarded connections need room beyond `limits.in_flight`. Both numbers are arbitrary.
_MIN_CONNECTIONS = 8192
_CONNECTIONS_PER_REQUEST = 4


class FileBudget(NamedTuple):
    """For one worker."""

    files: int
    connections: int
    in_flight: int


def raise_limit() -> None:
    """The usual soft limit, 1024, is less than `limits.in_flight` needs."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = _FILES_IF_UNLIMITED if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def budget_for(settings: Settings) -> FileBudget:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = settings.limits.in_flight
    fitting = max((files - min(_RESERVED, files // 2)) // _FILES_PER_CONNECTION, 1)
    connections = min(max(_CONNECTIONS_PER_REQUEST * wanted, _MIN_CONNECTIONS), fitting)
    # A forwarded request keeps its socket to the backend even after its caller has left.
    return FileBudget(files, connections, min(wanted, connections))


def warn_if_short(settings: Settings) -> None:
    budget, wanted = budget_for(settings), settings.limits.in_flight
    if budget.in_flight < wanted:
        needed = _RESERVED + _FILES_PER_CONNECTION * wanted
        log.warning(
            "limits were lowered to fit the limit on open files",
            **budget._asdict(),
            cure=f"Raise the hard limit (ulimit -Hn) to {needed} or more, "
            "or lower limits.in_flight.",
        )


_COLLECT_EVERY_BYTES = 32 * 1024 * 1024  # Arbitrary, and small next to a worker's memory.


def tune_interpreter() -> None:
    gc.freeze()  # what start-up made is never garbage, and need not be searched again
    # By default it would search the open requests again and again. See also `collection_job`.
    gc.set_threshold(500_000)
    # While a thread scrapes or reloads, the loop waits this long after each of its system calls.
    sys.setswitchinterval(0.0005)


def collection_job() -> Job:
    """Collects garbage after every so many received bytes.

    Python paces collection by the number of objects, but here a few objects can hold megabytes: an
    exception that a stream or a future keeps refers to stack frames, and they refer to a request.
    """
    collected_at = METER.received_bytes

    async def collect_if_due() -> None:
        nonlocal collected_at
        if METER.received_bytes - collected_at >= _COLLECT_EVERY_BYTES:
            collected_at = METER.received_bytes
            gc.collect()

    # With thousands of connections a collection is slow, so it gets about 5% of the time at most.
    return Job(collect_if_due, every_s=0.05, rest=20)
