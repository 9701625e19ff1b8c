"""Tuning Python for a worker: its garbage collector, and the turns that threads take."""

import gc
import sys

from proxy.background import Job, run
from proxy.http.sockets import METER

_COLLECT_EVERY_BYTES = 32 * 1024 * 1024  # Arbitrary, and small next to a worker's memory.


def tune() -> None:
    gc.freeze()  # what start-up made is never garbage, and need not be searched again
    gc.set_threshold(20_000)  # by default it would search the open requests again and again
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


async def keep_collecting() -> None:
    await run([collection_job()])
