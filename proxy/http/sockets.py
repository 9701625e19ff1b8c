"""What the connections on both sides of the proxy have in common."""

import asyncio
import re
import socket
import struct
import sys
from contextlib import suppress
from typing import cast

from proxy.http.internals import StreamSource

# TCP cannot tell a caller that only shut its sending side from one that left. Tools such as nc
# half-close right after the request, while a caller that gives up does so later. The value is a
# guess that lies between the two.
HALF_CLOSE_S = 0.25

# From Linux's `struct tcp_info`: the state, then the ms since the last data and the last ACK.
_TCP_INFO = struct.Struct("B51xII")
_CLOSE_WAIT = 8  # the state in which the peer has shut its side
_EMPTY_LINE = re.compile(rb"\n\r?\n")


class _Meter:
    """Counts what this process receives on both sides, which paces garbage collection."""

    received_bytes = 0


METER = _Meter()


class Peer(StreamSource):
    """A connection with back-pressure both ways. Writing to a closed one does nothing."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._flushed = asyncio.Event()
        self._flushed.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)  # The loop has set TCP_NODELAY.
        self.transport.set_write_buffer_limits(1, 0)  # so that `drain` leaves nothing unsent
        if transport.get_extra_info("sslcontext"):
            # uvloop drops what it has not yet decrypted when the socket ends, so it must not
            # read ahead while the stream is paused.
            transport.set_read_buffer_limits(1, 0)  # type: ignore[attr-defined]

    def connection_lost(self, exc: BaseException | None) -> None:
        self.transport = None
        self._flushed.set()

    def write(self, data: bytes | memoryview) -> None:
        if self.transport is not None and not self.transport.is_closing():
            self.transport.write(data)

    async def drain(self) -> None:
        await self._flushed.wait()

    def close(self) -> None:
        if self.transport is not None:
            self.transport.close()

    def break_off(self) -> None:
        """Drop what is unsent and send RST, so that the peer sees an error and not a clean end."""
        if self.transport is None:
            return
        with suppress(OSError):
            if self.is_open and (raw := self.transport.get_extra_info("socket")):
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def pause_writing(self) -> None:
        self._flushed.clear()

    def resume_writing(self) -> None:
        self._flushed.set()


def silence_before_end_s(raw: socket.socket) -> float | None:
    """How long the peer was silent before it shut its side, however late the proxy looks.

    None if it is open, or if the kernel does not say. The peer's FIN counts as its last ACK.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            info = raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            state, since_data_ms, since_ack_ms = _TCP_INFO.unpack(info)
            if state == _CLOSE_WAIT:
                return float(since_data_ms - since_ack_ms) / 1000
    return None


def after_empty_line(data: bytes, searched: int = 0) -> int:
    """Where the first empty line ends, or 0. An earlier call has `searched` that many bytes."""
    found = _EMPTY_LINE.search(data, searched - 2)
    return found.end() if found else 0


def chunk(data: bytes) -> bytes:
    """One piece of a chunked body; an empty one ends the body (RFC 9112, section 7.1)."""
    return b"%x\r\n%b\r\n" % (len(data), data)
