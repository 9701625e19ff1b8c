"""Statements on one server. Every step has a time limit, and every failure is `Unavailable`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from proxy.errors import Unavailable
from proxy.store.address import DatabaseAddress
from proxy.store.clock import Clock
from proxy.store.diagnosis import Refused, cause, cure
from proxy.store.failures import Contended, Misplaced, Overdue, Rejected
from proxy.store.pool import Pool
from proxy.store.sessions import FAILURES, Connector, Session
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

__all__ = ["Connection", "Contended", "Database", "Rejected", "Row", "Unavailable"]

Row = asyncpg.Record

SHARED_CONNECTIONS = 4
_SETUP_TIMEOUT_S = 600
_BEGIN_SETUP = f"""
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') <> 'remote_apply';
SET LOCAL statement_timeout = 0;
SET LOCAL enable_seqscan = on;
SET LOCAL plan_cache_mode = force_custom_plan;
SET LOCAL idle_in_transaction_session_timeout = '15s';
SELECT pg_advisory_xact_lock({0x1DE3_9073})"""


class Database:
    # By SQLSTATE or its class: the errors that are the fault of some rows, and not of the server.
    row_faults: dict[str, type[Rejected]] = {  # noqa: RUF012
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
        self.logs_cures = True  # off while a failure that has a cure ends the process with it
        self.connector = Connector(address, timeout_s, pooler)
        self.clock = Clock(0, self._run, self._run, lease_s)
        self._pool = Pool(self.connector)
        self._shared = asyncio.Semaphore(SHARED_CONNECTIONS)
        self._logged: set[str | None] = set()  # in this outage, by cure
        self._answered_at = 0.0

    @property
    def is_down(self) -> bool:
        return bool(self._logged)

    async def fetch(self, sql: str, *arguments: Any, timeout_s: float | None = None) -> list[Row]:
        """One statement, which is its own transaction, on one of a few shared connections."""
        timeout_s = timeout_s or self.timeout_s
        give_up = time.monotonic() + timeout_s
        # Running out of a mere remnant of the time would be taken for the server's fault.
        last_start = give_up - timeout_s / 2
        try:
            async with asyncio.timeout(timeout_s / 2):
                await self._shared.acquire()
        except TimeoutError:
            raise Unavailable("every connection is busy") from None
        try:
            while True:
                try:
                    return await self._run(sql, *arguments, timeout_s=give_up - time.monotonic())
                except Contended as error:
                    if time.monotonic() > last_start or isinstance(error, Misplaced):
                        raise
        finally:
            self._shared.release()

    async def fetch_at_once(
        self, sql: str, *arguments: Any, timeout_s: float | None = None, is_bulky: bool = False
    ) -> list[Row]:
        """One try, never queued behind others. For tasks that run one step at a time.

        If it `is_bulky`, running out of time says nothing about the server.
        """
        return await self._run(sql, *arguments, timeout_s=timeout_s, is_bulky=is_bulky)

    @asynccontextmanager
    async def exclusive(self, timeout_s: float = _SETUP_TIMEOUT_S) -> AsyncIterator["Connection"]:
        """A transaction for set-up work, which one proxy at a time may hold."""
        session, now = None, time.monotonic()
        try:
            session = self._pool.reuse(now, timeout_s) or await self._pool.connect(now, timeout_s)
            # Not `session.transaction()`: its rollback would wait on a silent server.
            await session.execute(_BEGIN_SETUP)
            yield Connection(session, self.clock)
            await session.execute("COMMIT")
            self._finish(session)
        except BaseException as error:
            if failure := self._failure(error, session):
                raise failure from error
            raise

    def close(self) -> None:
        self._pool.close_idle()

    async def _run(
        self, sql: str, *arguments: Any, timeout_s: float | None = None, is_bulky: bool = False
    ) -> list[Row]:
        if self.clock.is_needed_first(sql):
            await self.clock.look()
        pool, session, began = self._pool, None, time.monotonic()
        limit_s = self.timeout_s if timeout_s is None else timeout_s
        try:
            session = pool.reuse(began, limit_s) or await pool.connect(began, limit_s)
            fetch = session.fetch_through_pooler if self.connector.pooler else session.fetch
            rows = await fetch(*self.clock.complete(sql, arguments))
            metrics.DATABASE_DURATION.observe(self._finish(session) - began)
        except BaseException as error:
            if failure := self._failure(error, session, is_bulky):
                raise failure from error
            raise
        return rows

    def _finish(self, session: Session) -> float:
        if session.is_unconfirmed:
            raise Refused("a commit's wait for the synchronous standby was cancelled")
        self._answered_at = now = time.monotonic()
        self._pool.keep(session, now)
        if self._logged:
            self._logged.clear()
            log.info("the database answers again")
        return now

    def _is_only_slow(self) -> bool:
        """Opening its connections anew would slow it further, and there is no other to turn to."""
        has_just_answered = time.monotonic() - self._answered_at < self.timeout_s / 2
        return has_just_answered and len(self.connector.address.hosts) == 1

    def _failure(
        self, error: BaseException, session: Session | None, is_bulky: bool = False
    ) -> Unavailable | None:
        """Disposes of the session. None if the error is not the database's."""
        state = getattr(error, "sqlstate", None) or ""
        fault = self.row_faults.get(state) or self.row_faults.get(state[:2])
        if session is not None:
            # The driver raises all sorts if a connection dies between two steps of a statement.
            if session.is_closed() and isinstance(error, Exception):
                error = error if isinstance(error, FAILURES) else Refused("the connection was lost")
            is_clean = not session.is_closed() and not session.is_in_transaction()
            # The driver's own refusal, with no severity, leaves the server within the statement.
            if fault and is_clean and getattr(error, "severity", None):
                self._pool.keep(session, time.monotonic())
            else:
                self._pool.discard(session)
            if fault is Contended or (fault and is_clean):
                return fault(type(error).__name__)
        if not isinstance(error, FAILURES):
            return None
        if session is not None:
            if session.is_overdue:
                if is_bulky:
                    return Overdue("no answer in time", maybe_committed=True)
                error = TimeoutError()
                # A deposed primary still takes connections, while its commits wait for ever.
                self.connector.pass_over(session.host)
            if not (session.is_overdue and self._is_only_slow()):
                self._pool.close_idle()  # they lead to the same trouble
        hosts = ", ".join(self.connector.address.hosts)
        why, remedy = f"Postgres at {hosts}: {cause(error)}", cure(error)
        if remedy not in self._logged:
            if remedy is None:
                self._logged.add(remedy)
                log.warning("the database is unavailable", cause=why)
            elif self.logs_cures:
                self._logged.add(remedy)
                log.warning("the database refuses the proxy", cause=why, cure=remedy)
        return Unavailable(why, maybe_committed=session is not None, cure=remedy)


class Connection:
    """The statements of one transaction."""

    def __init__(self, session: Session, clock: Clock) -> None:
        self._session, self._clock = session, clock

    async def fetch(self, sql: str, *arguments: Any) -> list[Row]:
        return await self._session.fetch(*await self._complete(sql, arguments))

    async def fetchval(self, sql: str, *arguments: Any) -> Any:
        return await self._session.fetchval(*await self._complete(sql, arguments))

    async def execute(self, sql: str, *arguments: Any) -> None:
        """With no arguments, it may be several statements."""
        await self._session.execute(*await self._complete(sql, arguments))

    async def _complete(self, sql: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._clock.is_needed_first(sql):
            await self._clock.look()
        return self._clock.complete(sql, arguments)
