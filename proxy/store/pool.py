"""The connections to one Postgres server, or to whichever of several hosts takes writes.

asyncpg's own pool and timeouts are not used. On a timeout they send a cancel request and wait for
the reply, which never comes from a server that has gone silent. Here an overdue connection is
simply closed.
"""

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from proxy.deadlines import Deadlines
from proxy.store.address import DatabaseAddress
from proxy.store.errors import DATABASE_ERRORS, Refused, suggested_fix
from proxy.telemetry.logs import log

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


# Firewalls drop a quiet connection without telling either end, usually after several minutes.
MAX_IDLE_S = 60.0

_MAX_STATEMENTS = 500  # Arbitrary. On Citus a connection prepares several for each shard.
_SETTINGS = {
    # Every statement is meant to use an index. Plans are cached, and one that was made while the
    # table was empty would otherwise go on scanning the whole table.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "plan_cache_mode": "force_generic_plan",
    "jit": "off",
    "default_transaction_isolation": "read committed",
}


class Pool:
    """Lends sessions, each until a deadline. Its users limit how many they take at once."""

    def __init__(self, address: DatabaseAddress, timeout_s: float, pooler: bool) -> None:
        self.address = address
        self.pooler = pooler or address.pooler
        # The server's limit is a second longer than ours. It ends what we have abandoned.
        self.settings = {**_SETTINGS, "statement_timeout": str(int(timeout_s * 1000) + 1000)}
        self._timeout_s = timeout_s
        self._first_host = 0
        self._idle: deque[Session] = deque()
        self._lent = Deadlines(Session.end_as_overdue)

    def add_settings(self, settings: dict[str, str]) -> None:
        """Sessions that lack them are closed: idle ones now, and the others when they return."""
        if not settings.items() <= self.settings.items():
            self.settings = self.settings | settings
            self.close_idle()

    def switch_to_pooler_mode(self) -> None:
        if not self.pooler:
            fix = "set database.pooler: true, so that this is known from the start"
            log.warning("database.url leads to a pooler in transaction mode", cure=fix)
            self.pooler, self.settings = True, dict(self.settings)  # `keep` sees new settings.
            self.close_idle()

    def reuse(self, now: float, timeout_s: float) -> Session | None:
        idle = self._idle
        while idle and idle[0].idle_since < now - MAX_IDLE_S:
            idle.popleft().terminate()
        while idle:
            if not (session := idle.pop()).is_closed():
                self._lent.set(session, now + timeout_s)
                return session
        return None

    async def connect(self, now: float, timeout_s: float) -> Session:
        async with asyncio.timeout(timeout_s):
            session = await self._connect_to_any_host()
        self._lent.set(session, now + timeout_s)
        return session

    def keep(self, session: Session, now: float) -> None:
        self._lent.due.pop(session, None)
        if session.opened_with is self.settings:
            session.idle_since = now
            self._idle.append(session)
        else:
            session.terminate()

    def discard(self, session: Session) -> None:
        self._lent.due.pop(session, None)
        session.terminate()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()
        self._lent.rest()

    def prefer_host_after(self, host: int) -> None:
        self._first_host = host + 1

    async def _connect_to_any_host(self) -> Session:
        """Tries each host in turn, starting with the last that worked, until one takes writes."""
        count, first = len(self.address.urls), self._first_host
        share_s = self._timeout_s / count
        limit_s = min(self.address.connect_timeout_s or share_s, share_s)
        errors: list[Exception] = []
        for offset in range(count):
            host = (first + offset) % count
            try:
                async with asyncio.timeout(limit_s):
                    session = await self._connect_to(host)
            except BaseException as error:
                # Also if the caller gives up first, as the look for a pause does. It would
                # otherwise wait for the same silent host each time, and miss the pause.
                self.prefer_host_after(host)
                if not isinstance(error, DATABASE_ERRORS):
                    raise
                errors.append(error)
            else:
                self._first_host = session.host = host
                return session
        raise next((error for error in errors if suggested_fix(error)), errors[0])

    async def _connect_to(self, host: int) -> Session:
        settings = self.settings
        try:
            session: Session = await asyncpg.connect(
                self.address.urls[host],
                connection_class=Session,
                # A pooler gives each statement another session, and refuses settings.
                statement_cache_size=0 if self.pooler else _MAX_STATEMENTS,
                max_cached_statement_lifetime=0,
                max_cacheable_statement_size=0,
                server_settings=None if self.pooler else settings,
                **self.address.arguments,
            )
        except DATABASE_ERRORS:
            raise
        except Exception as error:  # It comes from reading the URL, and may quote the password.
            why = f"the driver cannot use this URL ({type(error).__name__})"
            raise Refused(why, "Check the host, port and password in database.url.") from None
        try:
            # target_session_attrs would not do. PgBouncer reports the state that the server had
            # when PgBouncer first connected to it.
            if await session.fetchval("SHOW transaction_read_only") == "on":
                raise Refused("it is read-only")
        except BaseException:
            session.terminate()
            raise
        session.opened_with, session.described = settings, {}
        session.add_log_listener(session.on_notice)
        return session
