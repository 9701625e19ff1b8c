"""Which connections are open, and which gives way when there are too many."""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable

from proxy.errors import Overloaded
from proxy.http.server_connection import ServerConnection
from proxy.http.sockets import has_left_already

_Line = OrderedDict[ServerConnection, None]  # the longest waiting first


class ConnectionLimiter:
    """At the limit the longest idle one is closed, so that silent ones lock nobody out.

    If none is idle, the new one gets a refusal. A TLS handshake counts as an idle connection.
    """

    def __init__(self, new_connection: Callable[[], ServerConnection], limit: int) -> None:
        self.admitted: set[ServerConnection] = set()
        self.idle: _Line = OrderedDict()
        self.refused: _Line = OrderedDict()  # open until they have read their refusal
        self._new_connection, self._limit = new_connection, limit
        self._loop = asyncio.get_running_loop()
        self._opening: dict[ServerConnection, asyncio.Task[None]] = {}
        # Closing and refusing take a few turns of the loop, and hold a file until then.
        self._max_surplus, self._surplus = max(limit // 8, 4), 0

    def take(self, accepted: socket.socket, tls: ssl.SSLContext | None, handshake_s: float) -> bool:
        """False when no more should be taken in this turn of the loop."""
        if has_left_already(accepted):
            accepted.close()
            return True
        connection = self._new_connection()
        is_full = len(self.admitted) >= self._limit
        if not is_full or self._drop_first(self.idle):
            self.admitted.add(connection)
        opening = self._open(connection, accepted, tls, handshake_s)
        self._opening[connection] = self._loop.create_task(opening)
        self._surplus = (self._surplus + 1) % self._max_surplus if is_full else 0
        return not is_full or self._surplus > 0

    def forget(self, connection: ServerConnection) -> None:
        self.admitted.discard(connection)
        self.idle.pop(connection, None)
        self.refused.pop(connection, None)

    def close(self) -> None:
        for opening in self._opening.values():
            opening.cancel()
        for connection in (*self.admitted, *self.refused):
            if connection.is_serving:
                connection.break_off()
            else:
                connection.close()

    async def _open(
        self,
        connection: ServerConnection,
        accepted: socket.socket,
        tls: ssl.SSLContext | None,
        handshake_s: float,
    ) -> None:
        is_admitted = connection in self.admitted
        if not is_admitted:
            connection.refuse_when_made(Overloaded("connections"))
        try:
            if tls:
                self._line_up(connection, is_admitted)
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=tls,
                ssl_handshake_timeout=handshake_s if tls else None,
            )
            await asyncio.sleep(0)  # it is not idle before it has been read once
            if not tls and connection.transport is not None and not connection.is_serving:
                self._line_up(connection, is_admitted)
        except OSError:
            self.forget(connection)
        finally:
            del self._opening[connection]

    def _line_up(self, connection: ServerConnection, is_admitted: bool) -> None:
        if not is_admitted and len(self.refused) >= self._max_surplus:
            self._drop_first(self.refused)
        (self.idle if is_admitted else self.refused)[connection] = None

    def _drop_first(self, line: _Line) -> bool:
        if not line:
            return False
        connection, _ = line.popitem(last=False)
        self.admitted.discard(connection)
        if connection.transport is not None:
            connection.transport.abort()
        elif opening := self._opening.get(connection):
            opening.cancel()
        return True
