"""Runs statements on one server. Each has a time limit, and every failure raises `Unavailable`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, ClassVar

import asyncpg

from proxy.errors import Unavailable
from proxy.store.address import DatabaseAddress
from proxy.store.clock import Clock
from proxy.store.errors import (
    DATABASE_ERRORS,
    Contended,
    Misplaced,
    Overdue,
    Refused,
    Rejected,
    cause,
    suggested_fix,
)
from proxy.store.pool import Pool, Session
from proxy.store.statements import Statement
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

__all__ = ["Connection", "Database", "Rejected", "Row", "Unavailable"]

Row = asyncpg.Record

# Both are arbitrary, and small so that many proxies fit into the server's max_connections.
SHARED_CONNECTIONS = 4
_BULKY_CONNECTIONS = 2

SETUP_TIMEOUT_S = 600  # Arbitrary. It must allow for a migration of a large table.
_BEGIN_SETUP = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') <> 'remote_apply';
SET LOCAL statement_timeout = 0;
SET LOCAL enable_seqscan = on;
SET LOCAL plan_cache_mode = force_custom_plan;
SET LOCAL idle_in_transaction_session_timeout = '15s'"""
_TRY_SETUP_LOCK = f"SELECT WHERE pg_try_advisory_xact_lock({0x1DE3_9073})"
_LOCK_POLL_S = 0.05
# A prepared statement "already exists" or "does not exist". Supabase's pooler, unlike PgBouncer,
# accepts our settings, so these are the first sign that the session changes between statements.
_SIGNS_OF_A_POOLER = ("42P05", "26000")


class Database:
    # The errors that are caused by some rows and not by the server, by SQLSTATE or its class.
    row_errors: ClassVar[dict[str, type[Rejected]]] = {
        "22": Rejected,  # bad data
        "23": Rejected,  # a broken constraint
        "40001": Contended,  # a concurrent change
        "40P01": Contended,  # a deadlock
        "55P03": Contended,  # a held lock
    }

    def __init__(
        self,
        url: str | DatabaseAddress,
        *,
        timeout_s: float,
        pooler: bool = False,
        lease_s: float = 0,
    ) -> None:
        address = DatabaseAddress.parse(url) if isinstance(url, str) else url
        self.timeout_s = timeout_s
        self.logs_fixable_errors = True
        self.pool = Pool(address, timeout_s, pooler)
        self.clock = Clock(0, self.run, self.run, lease_s)
        self._shared = asyncio.Semaphore(SHARED_CONNECTIONS)
        self._bulky = asyncio.Semaphore(_BULKY_CONNECTIONS)
        self._logged: set[str | None] = set()  # The suggested fixes logged in this outage.
        self._responded_at = 0.0

    @property
    def is_down(self) -> bool:
        return bool(self._logged)

    async def fetch(
        self, sql: str | Statement, *arguments: Any, timeout_s: float | None = None
    ) -> list[Row]:
        """Runs a statement on one of a few shared connections, and again if a row is locked."""
        timeout_s = timeout_s or self.timeout_s
        give_up = time.monotonic() + timeout_s
        # No try starts in the second half of the time. With little time left it could time out on
        # a healthy server, which would be taken for an outage.
        last_start = give_up - timeout_s / 2
        async with _acquired(self._shared, timeout_s / 2, "every connection is busy"):
            while True:
                try:
                    return await self.run(sql, *arguments, timeout_s=give_up - time.monotonic())
                except Contended as error:
                    if time.monotonic() > last_start or isinstance(error, Misplaced):
                        raise

    async def run_bulky(
        self, sql: str | Statement, *arguments: Any, timeout_s: float | None = None
    ) -> list[Row]:
        """Like `run`, for a large response. A timeout raises Overdue, and counts as no outage."""
        timeout_s = timeout_s or self.timeout_s
        async with _acquired(self._bulky, timeout_s, "other large answers are ahead of it"):
            return await self.run(sql, *arguments, timeout_s=timeout_s, is_bulky=True)

    async def run(
        self,
        sql: str | Statement,
        *arguments: Any,
        timeout_s: float | None = None,
        is_bulky: bool = False,
    ) -> list[Row]:
        """Tries a statement once, as a transaction of its own, without queueing behind others.

        This opens a connection if none is idle, so call it only one statement at a time.
        """
        clock, pool, session = self.clock, self.pool, None
        if not (clock.is_known and clock.epoch):
            await clock.prepare_for(sql)
        began = time.monotonic()
        limit_s = self.timeout_s if timeout_s is None else timeout_s
        try:
            while True:
                reused = pool.reuse(began, limit_s)
                session = reused or await pool.connect(began, limit_s)
                fetch = session.fetch_through_pooler if pool.pooler else session.fetch
                try:
                    rows = await fetch(*clock.bind(sql, arguments))
                    break
                except asyncpg.InternalClientError as error:
                    # The server has sent an idle connection its fatal error, but the socket has not
                    # closed yet. The driver refuses before it sends anything, so a retry is safe.
                    if not (reused and str(error).startswith("cannot switch to state")):
                        raise
                    pool.discard(session)
                    session = None
            metrics.DATABASE_DURATION.observe(self._finish(session) - began)
        except BaseException as error:
            if failure := self._handle_error(error, session, is_bulky):
                raise failure from error
            raise
        return rows

    @asynccontextmanager
    async def exclusive(self, timeout_s: float = SETUP_TIMEOUT_S) -> AsyncIterator["Connection"]:
        """A transaction for set-up work, which only one proxy at a time can hold."""
        session, now = None, time.monotonic()
        try:
            session = self.pool.reuse(now, timeout_s) or await self.pool.connect(now, timeout_s)
            # `session.transaction()` is not used, because its rollback hangs on a silent server.
            # No transaction stays open while it waits for the lock. The holder's CREATE INDEX
            # CONCURRENTLY could wait for that transaction in turn, and neither would ever end.
            while await session.execute(f"{_BEGIN_SETUP}; {_TRY_SETUP_LOCK}") == "SELECT 0":
                await session.execute("ROLLBACK")
                await asyncio.sleep(_LOCK_POLL_S)
            yield Connection(session, self.clock)
            await session.execute("COMMIT")
            self._finish(session)
        except BaseException as error:
            if failure := self._handle_error(error, session):
                raise failure from error
            raise

    async def run_outside_transaction(self, sql: str, timeout_s: float) -> None:
        """For CREATE INDEX CONCURRENTLY, on a connection of its own with no statement_timeout."""
        session = None
        try:
            session = await self.pool.connect(time.monotonic(), timeout_s)
            if not self.pool.pooler:  # There, the setting would stay with somebody else's session.
                await session.execute("SET statement_timeout = 0")
            await session.execute(sql)
            self.pool.discard(session)
        except BaseException as error:
            if failure := self._handle_error(error, session):
                raise failure from error
            raise

    def close(self) -> None:
        self.pool.close_idle()

    def _finish(self, session: Session) -> float:
        """Returns the session to the pool after a success, and returns the time."""
        if session.is_unconfirmed:
            raise Refused("a commit's wait for the synchronous standby was cancelled")
        self._responded_at = now = time.monotonic()
        self.pool.keep(session, now)
        if self._logged:
            self._logged.clear()
            log.info("the database answers again")
        return now

    def _handle_error(
        self, error: BaseException, session: Session | None, is_bulky: bool = False
    ) -> Unavailable | None:
        """Disposes of the session, and returns what to raise. None if it is no database error."""
        state = getattr(error, "sqlstate", None) or ""
        if state in _SIGNS_OF_A_POOLER:
            self.pool.switch_to_pooler_mode()
            if session is not None:
                self.pool.discard(session)
            return Contended("a pooler gave the statement another session")  # It did not run.
        if session is None:
            return self._outage(error, False) if isinstance(error, DATABASE_ERRORS) else None
        row_error = self.row_errors.get(state) or self.row_errors.get(state[:2])
        # The driver raises all sorts of errors if a connection dies in the middle of a statement.
        if session.is_closed() and isinstance(error, Exception):
            is_known = isinstance(error, DATABASE_ERRORS)
            error = error if is_known else Refused("the connection was lost")
        is_clean = not session.is_closed() and not session.is_in_transaction()
        # An error with no severity comes from the driver, and the server is still mid-statement.
        if row_error and is_clean and getattr(error, "severity", None):
            self.pool.keep(session, time.monotonic())
        else:
            self.pool.discard(session)
        if row_error is Contended or (row_error and is_clean):
            return row_error(type(error).__name__)
        if not isinstance(error, DATABASE_ERRORS):
            return None
        if not session.is_overdue:
            self.pool.close_idle()  # They probably lead to the same dead server.
            return self._outage(error, True)
        if is_bulky:
            return Overdue("no answer in time", maybe_committed=True)
        # A former primary still accepts connections, but its commits wait for ever.
        self.pool.prefer_host_after(session.host)
        # If the only server is merely slow, reopening its connections would slow it further.
        is_silent = time.monotonic() - self._responded_at >= self.timeout_s / 2
        if is_silent or len(self.pool.address.hosts) > 1:
            self.pool.close_idle()
        return self._outage(TimeoutError(), True)

    def _outage(self, error: Exception, maybe_committed: bool) -> Unavailable:
        """Logs each kind of error once in an outage, and returns the exception to raise."""
        hosts = ", ".join(self.pool.address.hosts)
        why, fix = f"Postgres at {hosts}: {cause(error)}", suggested_fix(error)
        if fix not in self._logged:
            if fix is None:
                self._logged.add(fix)
                log.warning("the database is unavailable", cause=why)
            elif self.logs_fixable_errors:
                self._logged.add(fix)
                log.warning("the database refuses the proxy", cause=why, cure=fix)
        return Unavailable(why, maybe_committed=maybe_committed, cure=fix)


class Connection:
    """Runs the statements of one transaction."""

    def __init__(self, session: Session, clock: Clock) -> None:
        self._session, self._clock = session, clock

    async def fetch(self, sql: str | Statement, *arguments: Any) -> list[Row]:
        await self._clock.prepare_for(sql)
        return await self._session.fetch(*self._clock.bind(sql, arguments))

    async def execute(self, sql: str | Statement, *arguments: Any) -> None:
        """With no arguments, `sql` may be several statements."""
        await self._clock.prepare_for(sql)
        await self._session.execute(*self._clock.bind(sql, arguments))


@asynccontextmanager
async def _acquired(semaphore: asyncio.Semaphore, wait_s: float, why: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(wait_s if semaphore.locked() else None):  # A timer is slow.
            await semaphore.acquire()
    except TimeoutError:
        raise Unavailable(why) from None
    try:
        yield
    finally:
        semaphore.release()
