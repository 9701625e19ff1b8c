"""The connection to a backend's own Postgres, for a probe with `sql`. It only ever reads."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import asyncpg

from proxy.errors import NoResponse, SetupError
from proxy.store.address import DatabaseAddress
from proxy.store.errors import cause

# These limits are arbitrary, and docs/doubt.md promises the first three. They keep a wrong query
# from burdening either the backend's database or the proxy.
MAX_CONNECTIONS = 4
MAX_ROWS = 100
MAX_ROW_BYTES = 64 * 1024
_MAX_IDLE_S = 60.0
_CONNECT_S = 5.0  # shared among the URL's hosts

_FINAL_SEMICOLON = re.compile(r";(?:[\s;]|--[^\n']*+)*+\Z")
_FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

_Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"


class Ledger:
    def __init__(self, url: str) -> None:
        self._url = url
        self._pool = asyncpg.create_pool(
            min_size=0,
            max_size=MAX_CONNECTIONS,
            max_inactive_connection_lifetime=_MAX_IDLE_S,
            connect=self._connect,
            reset=_skip_reset,
        )

    async def rows(self, sql: str, values: Sequence[str], timeout_s: float) -> list[str | None]:
        """Each row as a JSON object, or None for one past a limit. Raises NoResponse."""
        bounded = f"""
            SELECT CASE WHEN octet_length(item) <= {MAX_ROW_BYTES} THEN item END FROM (
                SELECT row_to_json(asked.*)::text AS item
                FROM ({_FINAL_SEMICOLON.sub("", sql)}
                ) AS asked LIMIT {MAX_ROWS + 1}
            ) AS items"""
        begin = f"BEGIN READ ONLY; SET LOCAL statement_timeout = {int(timeout_s * 1000)}"
        connection = None
        try:
            async with asyncio.timeout(timeout_s):
                connection = await (await self._pool).acquire()
                await connection.execute(begin)
                rows = await connection.fetch(bounded, *values)
                await connection.execute("ROLLBACK")
                await self._pool.release(connection)
                connection = None
        except _FAILURES as error:
            raise NoResponse(_without_values(error, is_connected=connection is not None)) from None
        finally:
            if connection is not None:  # releasing it would wait for a server that may be silent
                with suppress(asyncpg.InterfaceError):  # the pool has taken a lost one back
                    connection.terminate()
        return [row[0] if number < MAX_ROWS else None for number, row in enumerate(rows)]

    def close(self) -> None:
        with suppress(asyncpg.InterfaceError):  # it was never used
            self._pool.terminate()

    async def _connect(self, *_: object, **__: object) -> _Connection:
        """Connects to the first host that responds, even if it is a standby or a pooler."""
        try:
            address = DatabaseAddress.parse(self._url)
        except SetupError as error:
            raise NoResponse(str(error).replace("database.url", "database_url")) from None
        why = ""
        for url in address.urls:
            try:
                async with asyncio.timeout(_CONNECT_S / len(address.urls)):
                    connection: _Connection = await asyncpg.connect(
                        url, statement_cache_size=0, **address.arguments
                    )
                    return connection
            except _FAILURES as error:
                why = cause(error)
            except ValueError:  # from reading the URL, so its text may quote the password
                why = "the driver cannot use database_url"
        raise NoResponse(why)


async def _skip_reset(_: object) -> None:
    """The pool need not reset a connection, since its transaction was rolled back."""


def _without_values(error: Exception, *, is_connected: bool) -> str:
    """Only errors of syntax, access and connection are sure to quote no data."""
    state = getattr(error, "sqlstate", None)
    if isinstance(error, OSError) or not is_connected or (state or "").startswith(("42", "25")):
        return cause(error)
    return f"{type(error).__name__} ({state})" if state else type(error).__name__
