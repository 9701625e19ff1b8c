"""Takes connections off a listening socket, in batches.

uvloop's own server takes one for each turn of the loop. When turns are long, new callers would
wait in the kernel until they give up.
"""

import asyncio
import errno
import socket
import time
from collections.abc import Callable

from proxy.telemetry.logs import log

# A batch grows with the length of the loop's last turn. A busy worker thus keeps up, while idle
# workers on one socket take small batches and share a burst. The rate is roughly what a worker can
# serve, and the two bounds are arbitrary.
_MIN_BATCH, _MAX_BATCH, _BATCH_PER_SECOND = 2, 1024, 5000
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_PAUSE_S = 0.05  # after running out of resources; arbitrary


class Acceptor:
    def __init__(self, listening: socket.socket, take: Callable[[socket.socket], bool]) -> None:
        """`take` owns each new socket, and returns False to end the batch."""
        self._listening, self._take = listening, take
        self._loop = asyncio.get_running_loop()
        self._backlogged_at: float | None = None
        self._resuming: asyncio.TimerHandle | None = None
        self._has_warned = False
        listening.setblocking(False)
        self._listen()

    def close(self) -> None:
        if self._resuming is not None:
            self._resuming.cancel()
        if self._listening.fileno() >= 0:
            self._loop.remove_reader(self._listening.fileno())
            self._listening.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listening.fileno(), self._accept_batch)

    def _accept_batch(self) -> None:
        turn_s = time.monotonic() - self._backlogged_at if self._backlogged_at else 0
        for _ in range(min(_MIN_BATCH + int(turn_s * _BATCH_PER_SECOND), _MAX_BATCH)):
            try:
                accepted, _ = self._listening.accept()
            except BlockingIOError:
                self._backlogged_at, self._has_warned = None, False
                return
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    self._pause(error)
                    return
                continue  # that one connection has failed already
            if not self._take(accepted):
                break
        self._backlogged_at = time.monotonic()

    def _pause(self, error: OSError) -> None:
        """The socket stays readable, so trying again at once would spin."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("new connections have to wait", cause=error.strerror)
        self._loop.remove_reader(self._listening.fileno())
        self._resuming = self._loop.call_later(_PAUSE_S, self._listen)
