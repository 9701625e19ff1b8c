"""One connection to Postgres, with what the pool needs to know about it."""

from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

if TYPE_CHECKING:
    _Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    _Connection = asyncpg.Connection


class Session(_Connection):
    host = 0  # The index of its host in the URL.
    idle_since = 0.0
    is_overdue = False
    is_unconfirmed = False  # A commit of this session may not have reached the standby.
    opened_with: dict[str, str]  # The pool's settings when it began to connect.
    described: "dict[str, PreparedStatement[asyncpg.Record]]"

    def on_notice(self, _: object, message: asyncpg.PostgresLogMessage) -> None:
        # A commit whose wait for the standby is cancelled reports success, with only this warning.
        # The function's name, unlike the text, is the same in every language.
        if getattr(message, "server_source_function", None) == "SyncRepWaitForLSN":
            self.is_unconfirmed = True

    def end_as_overdue(self) -> None:
        self.is_overdue = True
        self.terminate()

    async def fetch_through_pooler(self, sql: str, *arguments: Any) -> list[asyncpg.Record]:
        """Uses an unnamed statement, which takes one round trip once its types are known.

        That works with any pooler, and caches no plan in a session that lacks our settings.
        """
        if (statement := self.described.get(sql)) is None:
            statement = self.described[sql] = await self.prepare(sql, name="")
        return await statement.fetch(*arguments)
