"""An open-loop load: callers pay on a schedule, whether or not earlier ones were answered.

It uses bare sockets, never copies a body, and makes two system calls for a small payment. So the
machine's time goes to the contender.
"""

import errno
import re
import resource
import selectors
import socket
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from benchmarks.harness import payment

PATIENCE_S, PAUSE_S, TRIES = 5, 1, 3
MAX_CONNECTIONS = 8000

_TICK_S = 0.005
_MAX_LAG_S = 0.1  # what could not be sent for longer than this is not offered
_RETRIED = (b"409", b"429", b"500", b"502", b"503", b"504")
_HEAD = (
    f"POST {payment.GUARDED_PATH} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    f"Authorization: {payment.CALLER}\r\nContent-Type: application/json\r\n"
    "Idempotency-Key: %b\r\nContent-Length: %d\r\n\r\n%b%b"
).encode()
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")


def allow_connections(count):
    """Raises the limit on open files, for this process and those that it starts afterwards."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 3 * count if most == resource.RLIM_INFINITY else min(3 * count, most)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, most))


@dataclass(slots=True)
class _Try:
    number: int
    count: int
    key: bytes
    began: float
    unsent: list
    connection: socket.socket | None  # None once it is over
    received: bytes = b""
    events: int = selectors.EVENT_READ  # those that its connection is registered for


class Crowd:
    """A retry takes the place of a new payment, so the offered load is what the schedule says."""

    def __init__(
        self,
        port,
        patience_s=PATIENCE_S,
        pause_s=PAUSE_S,
        *,
        tries=TRIES,
        bodies=None,
        max_connections=MAX_CONNECTIONS,
    ):
        self.seconds = defaultdict(Counter)  # what happened in each second of the run
        self.latencies = defaultdict(list)
        self.payments, self.is_stopped = 0, False
        self._address, self._series = ("127.0.0.1", port), payment.new_series()
        self._patience_s, self._pause_s = patience_s, pause_s
        self._tries, self._max_connections = tries, max_connections
        place = payment.PLACE_OF_KEY.encode()
        self._bodies = [body.encode().split(place) for body in bodies or payment.payouts()]
        self._selector = selectors.DefaultSelector()
        self._idle, self._open, self._retries = {}, deque(), deque()
        self._busy = {}  # each connection's try
        self._began = self._now = 0.0

    def run(self, rates):
        """Offers each rate for one second."""
        self._began = began = time.monotonic()
        owed = 0.0
        try:
            while not self.is_stopped and (now := time.monotonic() - began) < len(rates):
                rate = rates[int(now)]
                owed = min(owed + rate * (now - self._now), 1 + rate * _MAX_LAG_S)
                self._now = now
                for ready, events in self._selector.select(0):
                    if this := self._busy.get(ready.fileobj):
                        self._serve(this, events)
                    else:  # The contender has closed an idle connection.
                        del self._idle[ready.fileobj]
                        self._close(ready.fileobj)
                while owed >= 1 and len(self._busy) < self._max_connections:
                    self._begin()
                    owed -= 1
                while self._open and self._open[0].began + self._patience_s < now:
                    if (late := self._open.popleft()).connection:
                        self._end(late, "gave_up")
                time.sleep(max(began + now + _TICK_S - time.monotonic(), 0))
        finally:
            for connection in (*self._idle, *self._busy):
                connection.close()
            self._selector.close()

    def _begin(self):
        if self._retries and self._retries[0][0] <= self._now:
            _, number, count = self._retries.popleft()
        else:
            number, count = self.payments, 0
            self.payments += 1
        key = (payment.KEY % (self._series, number)).encode()
        start, rest = self._bodies[number % len(self._bodies)]
        head = _HEAD % (key, len(start) + len(key) + len(rest), start, key)
        unsent = [memoryview(head), memoryview(rest)]
        connection = self._connection()
        # By the real clock, so that a stall of this process does not use up a caller's patience.
        this = _Try(number, count + 1, key, time.monotonic() - self._began, unsent, connection)
        self._open.append(this)
        self._busy[connection] = this
        self.seconds[int(self._now)]["offered"] += 1
        self._serve(this, selectors.EVENT_WRITE)

    def _connection(self):
        if self._idle:
            return self._idle.popitem()[0]
        connection = socket.socket()
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.connect_ex(self._address)  # a failure shows when it is used
        self._selector.register(connection, selectors.EVENT_READ)
        return connection

    def _close(self, connection):
        self._selector.unregister(connection)
        connection.close()

    def _serve(self, this, events):
        try:
            if events & selectors.EVENT_READ:
                self._receive(this)
            else:
                self._send(this)
        except OSError:
            self._end(this, "broken")

    def _send(self, this):
        try:
            sent = this.connection.sendmsg(this.unsent)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                raise
            sent = 0
        while this.unsent and sent >= len(this.unsent[0]):
            sent -= len(this.unsent.pop(0))
        if this.unsent:
            this.unsent[0] = this.unsent[0][sent:]
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if this.unsent else 0)
        if events != this.events:
            self._selector.modify(this.connection, events)
            this.events = events

    def _receive(self, this):
        if not (data := this.connection.recv(65536)):
            raise ConnectionError
        this.received += data
        head, _, body = this.received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head := head.lower())
        if not length or len(body) < int(length[1]):
            return
        status, keep = head[9:12], not this.unsent and b"connection: close" not in head
        if int(status) == payment.STATUS and body == payment.ANSWER.encode() % this.key:
            self.latencies[int(self._now)].append(time.monotonic() - self._began - this.began)
            self._end(this, "answered", keep=keep)
        else:
            self._end(this, "refused" if status in _RETRIED else "wrong", keep=keep)

    def _end(self, this, how, *, keep=False):
        self.seconds[int(self._now)][how] += 1
        del self._busy[this.connection]
        if keep:
            self._idle[this.connection] = None
        else:
            self._close(this.connection)
        this.connection = None
        if how not in ("answered", "wrong") and this.count < self._tries:
            self._retries.append((self._now + self._pause_s, this.number, this.count))
