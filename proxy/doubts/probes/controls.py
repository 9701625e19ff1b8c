"""A probe's control: before it frees a key, it must find a payment that is known to be paid.

A wrong path, host or token makes a status endpoint say "not found" about everything, and believing
that would charge twice. So `Controls` repeats the doubt's request with the values of a payment
that succeeded. `KnownPayments` finds such payments among the records.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from proxy.core.records import NEVER_S
from proxy.doubts.probes.endpoints import Endpoint, EndpointError
from proxy.doubts.probes.queries import (
    CannotProbe,
    Lookup,
    RequestContext,
    build_request,
    lookup_for,
)
from proxy.rules.probe import Probe
from proxy.rules.routing import match
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.store.doubts import Paid
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

# The times and sizes here are arbitrary unless a comment says otherwise.
_GATHER_S = 0.1  # Doubts that are not found within this time share one control.
_PASS_LASTS_S = 5.0  # Two passes further apart than this say nothing of the time between them.
_FAILURE_LASTS_S = 1.0
_ALARM_LASTS_S = 900.0  # Three times the longest back-off, so a doubt that is still open renews it.
_MAX_CONTEXTS, _MAX_FAILING = 20_000, 100  # Callers choose contexts, so memory needs a bound.

_FIRST_PAGE_ROWS, _PAGE_ROWS = 100, 1000
_SEARCH_S = 1.0
_REST_AFTER_FAILED_SEARCH = 4  # Seconds for each second searched, as for any background job.

# From the best payment for a control to the worst. A young one may not have reached the endpoint's
# replica yet, and one that was in doubt may have been completed by mistake.
_OLD_ENOUGH, _YOUNG, _ONCE_IN_DOUBT = range(3)
_KEPT_OF_A_RANK, _TRIED = 2, 3

_Kept = dict[int, dict[bytes, Lookup]]  # by rank, then by record


class ControlResult(NamedTuple):
    at: float
    objection: str | None = None  # None if the control passed
    passing_since: float = float("inf")
    known: Lookup | None = None  # the payment that was found, which is tried first next time


class Controls:
    """Runs one route's controls, and raises its alert while they fail."""

    def __init__(
        self, route: str, endpoint: Endpoint, payments: Callable[..., "KnownPayments"]
    ) -> None:
        self._route, self._endpoint, self._new_payments = route, endpoint, payments
        self._payments = payments()
        self._gathering: dict[RequestContext, asyncio.Task[ControlResult]] = {}
        self._last: dict[RequestContext, ControlResult] = {}
        self._failed_at: dict[RequestContext, float] = {}
        self._alarm_ends: asyncio.TimerHandle | None = None
        metrics.PROBE_CONTROL_FAILING.labels(route).set(0)

    async def shared(self, context: RequestContext) -> ControlResult:
        """Waits for a control that begins after this call. Raises Unavailable."""
        last = self._last.get(context)
        if last and last.objection and time.monotonic() - last.at < _FAILURE_LASTS_S:
            return last
        if context not in self._gathering:
            self._gathering[context] = asyncio.create_task(self._gather(context))
        return await self._gathering[context]

    async def of_caller(self, doubt: Lookup, is_callers: Callable[..., bool]) -> ControlResult:
        """Runs a control with a retry's credential, so it is not shared. Raises Unavailable."""
        return await self._run(doubt, self._new_payments(is_callers), None)

    def close(self) -> None:
        self._failed_at.clear()
        self._update_gauge()

    async def _gather(self, context: RequestContext) -> ControlResult:
        await asyncio.sleep(_GATHER_S)
        del self._gathering[context]
        if len(self._last) > _MAX_CONTEXTS:
            self._last.clear()
        doubt = Lookup((), context, None)
        self._last[context] = await self._run(doubt, self._payments, self._last.get(context))
        return self._last[context]

    async def _run(
        self, doubt: Lookup, payments: "KnownPayments", last: ControlResult | None
    ) -> ControlResult:
        context, began, why = doubt.context, time.monotonic(), None
        try:
            if last and last.known and not (why := await self._why_not_found(doubt, last.known)):
                is_unbroken = began - last.at < _PASS_LASTS_S
                return self._passed(context, last.known, last if is_unbroken else None)
            for known in await payments.like(context):
                if not (why := await self._why_not_found(doubt, known)):
                    return self._passed(context, known, None)
        except CannotProbe as error:
            payments.forget(context)
            return ControlResult(time.monotonic(), f"no control was asked: {error}")
        if why is None:
            return ControlResult(
                time.monotonic(), "no control: no such payment is known to be paid"
            )
        payments.forget(context)
        if not self._failed_at:
            log.error("a probe failed its control, and frees no key", route=self._route, cause=why)
        if context in self._failed_at or len(self._failed_at) < _MAX_FAILING:
            self._failed_at[context] = time.monotonic()
        self._update_gauge()
        return ControlResult(
            time.monotonic(), f"control failed: for a payment that is known to be paid, {why}"
        )

    async def _why_not_found(self, doubt: Lookup, known: Lookup) -> str | None:
        """Asks for the known payment in the doubt's context. Returns None if it is found."""
        try:
            finding = await self._endpoint.ask(doubt._replace(values=known.values))
        except EndpointError as error:
            return str(error)
        return None if finding.verdict == "found" else finding.note

    def _passed(
        self, context: RequestContext, known: Lookup, before: ControlResult | None
    ) -> ControlResult:
        if self._failed_at.pop(context, None) and not self._failed_at:
            log.info("a probe passes its control again", route=self._route)
        self._update_gauge()
        now = time.monotonic()
        return ControlResult(now, None, before.passing_since if before else now, known)

    def _update_gauge(self) -> None:
        """The gauge falls by itself once the doubts that raised it are gone."""
        since = time.monotonic() - _ALARM_LASTS_S
        self._failed_at = {each: at for each, at in self._failed_at.items() if at > since}
        metrics.PROBE_CONTROL_FAILING.labels(self._route).set(bool(self._failed_at))
        if self._alarm_ends:
            self._alarm_ends.cancel()
        if self._failed_at:
            self._alarm_ends = asyncio.get_running_loop().call_later(60, self._update_gauge)


class KnownPayments:
    """Finds a route's successful payments, for its controls.

    No index leads to them, because every payment would pay to maintain it. So this pages through
    the records by their expiry, for a bounded time, and keeps a few of each context that it passes.
    """

    def __init__(
        self,
        store: Store,
        rules: tuple[Rule, ...],
        rule: Rule,
        probe: Probe,
        is_eligible: Callable[[Paid], bool] = lambda _: True,
    ) -> None:
        self._store, self._rules, self._rule, self._probe = store, rules, rule, probe
        self._is_eligible = is_eligible
        self._other_routes = {each.name for each in rules} - {rule.name}
        self._alike: dict[RequestContext, _Kept] = {}
        self._on_path: dict[RequestContext, _Kept] = {}  # with whatever Host and headers
        self._one_search = asyncio.Lock()
        self._position: datetime | float = rule.policy.ttl_s
        self._is_from_top = False
        self._rest_until = 0.0

    async def like(self, context: RequestContext) -> list[Lookup]:
        """A few payments to try for this context, the best first. Raises Unavailable."""
        if not self._has_good_one(context):
            async with self._one_search:
                await self._search(context)
        kept = self._alike.get(context) or self._on_path.get(context.of_path, {})
        ranks = [list(kept[rank].values()) for rank in sorted(kept)]
        # One of each rank before a second of any, since a rank's members tend to fail together.
        in_turn = [each[at] for at in range(_KEPT_OF_A_RANK) for each in ranks if at < len(each)]
        return in_turn[:_TRIED]

    def forget(self, context: RequestContext) -> None:
        """Drops payments that the probe did not find, so that the next search brings others."""
        self._alike.pop(context, None)
        self._on_path.pop(context.of_path, None)

    async def _search(self, context: RequestContext) -> None:
        began, ttl_s = time.monotonic(), self._rule.policy.ttl_s
        if self._has_good_one(context):
            return
        await self._read_page(ttl_s - (self._probe.absent_after or 0), _FIRST_PAGE_ROWS)
        await self._read_page(ttl_s, _FIRST_PAGE_ROWS)
        if began < self._rest_until:
            return
        ends_reached = 0
        while not self._has_good_one(context):
            if ends_reached == 2 or time.monotonic() - began > _SEARCH_S:
                worked_s = time.monotonic() - began
                self._rest_until = time.monotonic() + worked_s * _REST_AFTER_FAILED_SEARCH
                return
            if end := await self._read_page(self._position, _PAGE_ROWS):
                self._position = end
            else:  # every other walk starts higher up, for records from before a shorter ttl
                ends_reached, self._is_from_top = ends_reached + 1, not self._is_from_top
                self._position = 2 * NEVER_S if self._is_from_top else ttl_s

    async def _read_page(self, before: datetime | float, rows: int) -> datetime | None:
        found, end = await self._store.doubts.walk_paid(before, self._other_routes, rows)
        if len(self._alike) > _MAX_CONTEXTS:
            self._alike.clear()
            self._on_path.clear()
        for number, paid in enumerate(found, 1):
            matched = self._is_eligible(paid) and match(self._rules, paid.method, paid.path)
            if matched and matched.rule is self._rule:
                with suppress(CannotProbe):
                    self._keep(paid, lookup_for(self._rule, self._probe, paid))
            if number % _FIRST_PAGE_ROWS == 0:
                await asyncio.sleep(0)
        return end

    def _keep(self, paid: Paid, lookup: Lookup) -> None:
        is_old_enough = paid.age_s >= (self._probe.absent_after or 0)
        rank = _ONCE_IN_DOUBT if paid.was_in_doubt else _OLD_ENOUGH if is_old_enough else _YOUNG
        context = lookup.context
        for kinds, kind in (self._alike, context), (self._on_path, context.of_path):
            if len(of_rank := kinds.setdefault(kind, {}).setdefault(rank, {})) < _KEPT_OF_A_RANK:
                build_request(self._probe, lookup, lookup.values[0])  # raises for an unusable value
                of_rank[paid.id] = lookup

    def _has_good_one(self, context: RequestContext) -> bool:
        return any(rank != _ONCE_IN_DOUBT for rank in self._alike.get(context, {}))
