"""A route's status endpoint or table: putting questions to it, no faster than it will take them."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from proxy.admission import quota_keys
from proxy.bodies.pool import ParsingPool
from proxy.bodies.replays import plain_size_bound
from proxy.doubts.probes import queries, readings
from proxy.doubts.probes.queries import Inquiry, Unaskable
from proxy.doubts.probes.readings import Reading
from proxy.errors import NoResponse, Overloaded
from proxy.messages import Fetch, Response, joined
from proxy.rules.probe import Probe
from proxy.store.ledger import Ledger
from proxy.telemetry import metrics

_MIN_PAUSE_S, _MAX_PAUSE_S = 1.0, 300.0  # after a 429, whatever its Retry-After
_LONGEST_WAIT_S = 2.0  # through a longer pause, a record is put back
_PARTIES = quota_keys("", "probes")  # together they get one tenant's share of the parsing


class Troubled(Exception):
    """The endpoint did not answer, or answered with an error. The message says which."""


class Endpoint:
    def __init__(self, probe: Probe, fetch: Fetch, offloader: ParsingPool) -> None:
        self._probe, self._fetch, self._offloader = probe, fetch, offloader
        self._ledger = Ledger(probe.database_url) if probe.database_url else None
        self._line, self._waiting = asyncio.Lock(), 0
        self._next_at = self._paused_until = 0.0

    def room(self, within_s: float) -> float:
        """How many more questions would have their turn soon."""
        if time.monotonic() < self._paused_until:
            return 0
        rate = self._probe.rate
        return float("inf") if rate is None else rate * within_s + 1 - self._waiting

    async def ask(self, inquiry: Inquiry) -> Reading:
        """By each spelling, until one finds the payment. Raises Unaskable or Troubled."""
        found: list[Reading] = []
        trouble: Unaskable | Troubled | None = None
        for values in inquiry.values:
            try:
                found.append(await self._ask_once(inquiry, values))
            except (Unaskable, Troubled) as error:
                trouble = error
            else:
                if found[-1].verdict == "found":
                    return found[-1]
        if trouble:
            raise trouble
        return readings.strongest(found)

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()

    async def _ask_once(self, inquiry: Inquiry, values: dict[str, str]) -> Reading:
        try:
            reading = await (
                self._by_sql(self._ledger, values)
                if self._ledger
                else self._by_http(inquiry, values)
            )
        except (NoResponse, Troubled) as error:
            metrics.PROBES.labels("unclear").inc()
            if isinstance(error, Troubled):
                raise
            raise Troubled(f"the backend could not be asked: {error}") from None
        except Overloaded:
            reading = Reading("unclear", "the proxy had no room to read the answer")
        metrics.PROBES.labels("found" if reading.payment else reading.verdict).inc()
        return reading

    async def _by_http(self, inquiry: Inquiry, values: dict[str, str]) -> Reading:
        question = queries.question(self._probe, inquiry, values)
        await self._have_turn()
        answer = await self._fetch(question)
        if pause_s := pause_asked_by(answer):
            self._paused_until = max(self._paused_until, time.monotonic() + pause_s)
        if answer.status >= 400 and answer.status != 404:
            raise Troubled(readings.read(self._probe, answer).note)
        size = min(plain_size_bound(answer), readings.MAX_ANSWER_BYTES)
        self._offloader.check_room(size, _PARTIES)
        return await self._offloader.run(size, _PARTIES, readings.read, self._probe, answer)

    async def _by_sql(self, ledger: Ledger, values: dict[str, str]) -> Reading:
        await self._have_turn()
        sql, arguments = queries.query(self._probe.sql or "", values)
        rows = await ledger.rows(sql, arguments, queries.TIMEOUT_S)
        size = sum(len(row or "") for row in rows)
        self._offloader.check_room(size, _PARTIES)
        return await self._offloader.run(size, _PARTIES, readings.read_rows, self._probe, rows)

    async def _have_turn(self) -> None:
        self._waiting += 1
        try:
            async with self._line:
                while (turn_at := max(self._next_at, self._paused_until)) > time.monotonic():
                    if turn_at - time.monotonic() > _LONGEST_WAIT_S:
                        raise Unaskable("the backend has asked for a pause")
                    await asyncio.sleep(turn_at - time.monotonic())
                if self._probe.rate:
                    self._next_at = time.monotonic() + 1 / self._probe.rate
        finally:
            self._waiting -= 1


def pause_asked_by(answer: Response) -> float | None:
    """For a 429, or a 503 with Retry-After."""
    asked = joined(answer.headers, b"retry-after").decode("latin-1").strip()
    if answer.status != 429 and not (answer.status == 503 and asked):
        return None
    pause_s = 0.0
    if asked.isascii() and asked.isdecimal():
        pause_s = float(asked)
    else:
        with suppress(ValueError, TypeError, OverflowError):
            pause_s = (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds()
    return min(max(pause_s, _MIN_PAUSE_S), _MAX_PAUSE_S)
