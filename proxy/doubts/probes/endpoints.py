"""A route's status endpoint or table, and how fast it may be asked.

Three things limit the requests: the probe's `rate`, a pause that the endpoint asks for, and
`Pace`, which slows background probes while the endpoint fails.
"""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from proxy.admission import quota_keys
from proxy.bodies.pool import ParsingPool
from proxy.bodies.replays import plain_size_bound
from proxy.doubts.probes import queries, readings
from proxy.doubts.probes.queries import CannotProbe, Lookup
from proxy.doubts.probes.readings import Finding
from proxy.errors import NoResponse, Overloaded
from proxy.messages import Fetch, Response, joined
from proxy.rules.probe import Probe
from proxy.store.ledger import Ledger
from proxy.telemetry import metrics

# docs/doubt.md promises these. The full pace settles 10,000 doubts in under a minute, and is no
# faster so that payments keep most of the worker's CPU.
_MIN_PAUSE_S, _MAX_PAUSE_S = 1.0, 300.0  # after a 429, whatever its Retry-After
FULL_PACE, _LEAST_PACE = 220.0, 1.0  # doubts a second
_MAX_ASKING = 32

# The pace holds with up to about three errors in ten, and recovers fully after 32 responses.
_AFTER_ERROR, _AFTER_RESPONSE = 0.8, 1.1
_BURST_S = 0.15  # Three of the prober's steps, so that a late step loses nothing.
_LONGEST_WAIT_S = 2.0  # As long as a retry waits. In a longer pause, a probe gives up.
_QUOTA_KEYS = quota_keys("", "probes")  # Together, probes get one tenant's share of the parsing.


class Pace:
    """A token bucket whose rate falls with each error and rises with each good response."""

    def __init__(self) -> None:
        self._per_s, self._tokens, self._filled_at = FULL_PACE, 0.0, 0.0

    @property
    def is_slowest(self) -> bool:
        return self._per_s == _LEAST_PACE

    def available(self) -> int:
        now, most = time.monotonic(), max(1.0, self._per_s * _BURST_S)
        self._tokens = min(most, self._tokens + (now - self._filled_at) * self._per_s)
        self._filled_at = now
        return int(self._tokens)

    def spend(self, count: int) -> None:
        self._tokens -= count

    def adjust(self, *, is_error: bool) -> None:
        per_s = self._per_s * _AFTER_ERROR if is_error else self._per_s * _AFTER_RESPONSE + 1
        self._per_s = min(max(per_s, _LEAST_PACE), FULL_PACE)


class Endpoint:
    def __init__(self, probe: Probe, fetch: Fetch, pool: ParsingPool) -> None:
        self._probe, self._fetch, self._pool = probe, fetch, pool
        self._ledger = Ledger(probe.database_url) if probe.database_url else None
        self._lock, self._waiting = asyncio.Lock(), 0
        self._next_at = self._paused_until = 0.0
        self._asking = 0
        self.pace = Pace()

    def room(self) -> int:
        """How many more doubts may be probed in the background now."""
        if time.monotonic() < self._paused_until:
            return 0
        room = min(self.pace.available(), _MAX_ASKING - self._asking)
        if rate := self._probe.rate:
            room = min(room, int(rate * _BURST_S) + 1 - self._waiting)
        return max(room, 0)

    async def ask_about_doubt(self, lookup: Lookup) -> Finding:
        """Like `ask`, which controls use, but the result also sets the pace."""
        self._asking += 1
        try:
            finding = await self.ask(lookup)
        finally:
            self._asking -= 1
        self.pace.adjust(is_error=finding.is_error)
        return finding

    async def ask(self, lookup: Lookup) -> Finding:
        """Tries each spelling until one finds the payment. Raises CannotProbe."""
        found: list[Finding] = []
        failure: CannotProbe | None = None
        for values in lookup.values:
            try:
                found.append(await self._ask_once(lookup, values))
                if found[-1].verdict == "found":
                    return found[-1]
            except CannotProbe as error:
                failure = error
        if failure:
            raise failure
        return readings.strongest(found)

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()

    async def _ask_once(self, lookup: Lookup, values: dict[str, str]) -> Finding:
        probe, pool = self._probe, self._pool
        try:
            reply, size = await self._send(lookup, values)
            pool.check_room(size, _QUOTA_KEYS)
            asked = queries.asked_by(probe, lookup, values)
            finding = await pool.run(size, _QUOTA_KEYS, readings.read, probe, reply, asked)
        except (NoResponse, Overloaded) as error:
            note = f"the backend could not be asked: {error}"
            if isinstance(error, Overloaded):
                note = "the proxy had no room to read the response"
            finding = Finding("unclear", note, is_readable=False, is_error=True)
        metrics.PROBES.labels("found" if finding.payment else finding.verdict).inc()
        return finding

    async def _send(self, lookup: Lookup, values: dict[str, str]) -> tuple[readings.Reply, int]:
        """Returns the reply, and how many bytes it will take to read."""
        if self._ledger:
            await self._wait_for_turn()
            sql, arguments = queries.query(self._probe.sql or "", values)
            rows = await self._ledger.rows(sql, arguments, queries.TIMEOUT_S)
            return rows, sum(len(row or "") for row in rows)
        request = queries.build_request(self._probe, lookup, values)
        await self._wait_for_turn()
        response = await self._fetch(request)
        if pause_s := requested_pause_s(response):
            self._paused_until = max(self._paused_until, time.monotonic() + pause_s)
        if response.status != 200:  # Only its status matters, so it need not wait for the pool.
            return Response(response.status, [], b""), 0
        return response, min(plain_size_bound(response), readings.MAX_RESPONSE_BYTES)

    async def _wait_for_turn(self) -> None:
        self._waiting += 1
        try:
            async with self._lock:
                while (turn_at := max(self._next_at, self._paused_until)) > time.monotonic():
                    if turn_at - time.monotonic() > _LONGEST_WAIT_S:
                        raise CannotProbe("the backend has asked for a pause")
                    await asyncio.sleep(turn_at - time.monotonic())
                if self._probe.rate:
                    self._next_at = time.monotonic() + 1 / self._probe.rate
        finally:
            self._waiting -= 1


def requested_pause_s(response: Response, most_s: float = _MAX_PAUSE_S) -> float | None:
    """The seconds to wait after a 429, or a 503 with Retry-After. None for any other response."""
    asked = joined(response.headers, b"retry-after").decode("latin-1").strip()
    if response.status != 429 and not (response.status == 503 and asked):
        return None
    pause_s = 0.0
    if asked.isascii() and asked.isdecimal():
        pause_s = float(asked)
    else:
        with suppress(ValueError, TypeError, OverflowError):
            pause_s = (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds()
    return min(max(pause_s, _MIN_PAUSE_S), most_s)
