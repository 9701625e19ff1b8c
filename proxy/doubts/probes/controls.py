"""A probe's control: before it frees a key, it must find a payment that is known to be paid."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from proxy.doubts.probes.endpoints import Endpoint, Troubled
from proxy.doubts.probes.known_payments import KnownPayments
from proxy.doubts.probes.queries import Framing, Inquiry, Unaskable
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

FAILED = "control failed"

_GATHER_S = 0.1  # doubts that are not found within this share one control
_RUN_BREAKS_S = 5.0  # a pass says nothing of a question that is asked later than this
_FAILURE_HOLDS_S = 1.0
_ALARM_LASTS_S = 900.0  # three times the longest back-off, so a doubt that is still open renews it
_MAX_FRAMINGS, _MAX_FAILING = 20_000, 100


class Proof(NamedTuple):
    at: float
    objection: str | None = None  # None if the control passed
    passing_since: float = float("inf")
    known: Inquiry | None = None


class Controls:
    """Those of one route."""

    def __init__(
        self, route: str, endpoint: Endpoint, payments: Callable[..., KnownPayments]
    ) -> None:
        self._route, self._endpoint, self._new_payments = route, endpoint, payments
        self._payments = payments()
        self._gathering: dict[Framing, asyncio.Task[Proof]] = {}
        self._last: dict[Framing, Proof] = {}
        self._failed_at: dict[Framing, float] = {}
        self._alarm_ends: asyncio.TimerHandle | None = None
        metrics.PROBE_CONTROL_FAILING.labels(route).set(0)

    async def shared(self, framing: Framing) -> Proof:
        """A control that begins after this call. Raises Unavailable."""
        last = self._last.get(framing)
        if last and last.objection and time.monotonic() - last.at < _FAILURE_HOLDS_S:
            return last
        if framing not in self._gathering:
            self._gathering[framing] = asyncio.create_task(self._gather(framing))
        return await self._gathering[framing]

    async def of_caller(self, doubt: Inquiry, is_callers: Callable[..., bool]) -> Proof:
        """With a retry's credential, so it serves nobody else. Raises Unavailable."""
        return await self._run(doubt, self._new_payments(is_callers), None)

    def close(self) -> None:
        self._failed_at.clear()
        self._show()

    async def _gather(self, framing: Framing) -> Proof:
        await asyncio.sleep(_GATHER_S)
        del self._gathering[framing]
        if len(self._last) > _MAX_FRAMINGS:
            self._last.clear()
        doubt = Inquiry((), framing, None)
        self._last[framing] = await self._run(doubt, self._payments, self._last.get(framing))
        return self._last[framing]

    async def _run(self, doubt: Inquiry, payments: KnownPayments, last: Proof | None) -> Proof:
        framing, began, why = doubt.framing, time.monotonic(), None
        try:
            if last and last.known and not (why := await self._miss(doubt, last.known)):
                is_unbroken = began - last.at < _RUN_BREAKS_S
                return self._passed(framing, last.known, last if is_unbroken else None)
            for known in await payments.like(framing):
                if not (why := await self._miss(doubt, known)):
                    return self._passed(framing, known, None)
        except Unaskable as error:
            payments.forget(framing)
            return Proof(time.monotonic(), f"no control was asked: {error}")
        if why is None:
            return Proof(time.monotonic(), "no control: no such payment is known to be paid")
        payments.forget(framing)
        if not self._failed_at:
            log.error("a probe failed its control, and frees no key", route=self._route, cause=why)
        if framing in self._failed_at or len(self._failed_at) < _MAX_FAILING:
            self._failed_at[framing] = time.monotonic()
        self._show()
        return Proof(time.monotonic(), f"{FAILED}: for a payment that is known to be paid, {why}")

    async def _miss(self, doubt: Inquiry, known: Inquiry) -> str | None:
        """What was answered in place of the known payment, when asked as the doubt was."""
        try:
            reading = await self._endpoint.ask(doubt._replace(values=known.values))
        except Troubled as error:
            return str(error)
        return None if reading.verdict == "found" else reading.note

    def _passed(self, framing: Framing, known: Inquiry, before: Proof | None) -> Proof:
        if self._failed_at.pop(framing, None) and not self._failed_at:
            log.info("a probe passes its control again", route=self._route)
        self._show()
        now = time.monotonic()
        return Proof(now, None, before.passing_since if before else now, known)

    def _show(self) -> None:
        """The gauge falls by itself once the doubts that raised it are gone."""
        since = time.monotonic() - _ALARM_LASTS_S
        self._failed_at = {each: at for each, at in self._failed_at.items() if at > since}
        metrics.PROBE_CONTROL_FAILING.labels(self._route).set(bool(self._failed_at))
        if self._alarm_ends:
            self._alarm_ends.cancel()
        if self._failed_at:
            self._alarm_ends = asyncio.get_running_loop().call_later(60, self._show)
