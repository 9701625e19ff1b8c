"""A probe's controls: requests whose right answer is known, which show whether to believe it.

A wrong path, host or token makes a status endpoint say "not found" about everything, and believing
that would charge twice. So `Controls` repeats the doubt's request with the values of a payment
that succeeded, which must be found. `KnownPayments` finds such payments among the records.

An endpoint that ignores the filter finds a payment for everything. So `Controls` also repeats the
request with the made-up values of a decoy, which must not be found.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from proxy.core.records import NEVER_S
from proxy.doubts.probes import decoys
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
# replica yet, and one that was in doubt may have been completed by mistake. One that went
# to another `upstream.url` is found only if that is the same backend under another name.
_OLD_ENOUGH, _YOUNG, _ONCE_IN_DOUBT, _ELSEWHERE = range(4)
_KEPT_OF_A_RANK, _TRIED = 2, 3

FOUND_DECOY = "the backend also has an operation that never existed. Does it ignore the filter?"
_OF_ANOTHER_BACKEND = (
    "not decided: it was forwarded to another upstream.url, and this proxy's probe has found no "
    "payment that went there"
)

_Kept = dict[int, dict[bytes, Lookup]]  # by rank, then by record


class ControlResult(NamedTuple):
    at: float
    objection: str | None = None  # None if the control passed
    passing_since: float = float("inf")
    known: Lookup | None = None  # the payment that was found, which is tried first next time


_Control = Callable[[ControlResult | None], Awaitable[ControlResult]]  # given its last result


class Controls:
    """Runs one route's controls, and raises its alert while they fail."""

    def __init__(
        self, rule: Rule, endpoint: Endpoint, payments: Callable[..., "KnownPayments"]
    ) -> None:
        self._rule, self._route, self._endpoint = rule, rule.name, endpoint
        self._new_payments, self._payments = payments, payments()
        # These are keyed by what doubts must have in common to share a control.
        self._gathering: dict[Hashable, asyncio.Task[ControlResult]] = {}
        self._last: dict[Hashable, ControlResult] = {}
        self._failed_at: dict[Hashable, float] = {}
        self._alarm_ends: asyncio.TimerHandle | None = None
        metrics.PROBE_CONTROL_FAILING.labels(rule.name).set(0)

    async def find_known(
        self, doubt: Lookup, is_callers: Callable[..., bool] | None
    ) -> ControlResult:
        """One that uses a retry's credential, `is_callers`, is not shared. Raises Unavailable."""
        if is_callers:
            return await self._find_known(doubt, self._new_payments(is_callers), None)
        return await self._shared(doubt.context, partial(self._find_known, doubt, self._payments))

    async def miss_decoy(self, doubt: Lookup) -> ControlResult:
        try:
            names = decoys.replaced_names(self._rule, doubt)
        except CannotProbe as error:
            return ControlResult(time.monotonic(), f"no decoy was asked: {error}")
        kind = doubt.context._replace(header_values=()), decoys.kind_of(doubt, names)
        control = partial(self._miss_decoy, kind, doubt, names)
        return await (control(None) if doubt.borrowed else self._shared(kind, control))

    def close(self) -> None:
        self._failed_at.clear()
        self._update_gauge()

    async def _shared(self, kind: Hashable, control: _Control) -> ControlResult:
        """Waits for a control that begins after this call."""
        last = self._last.get(kind)
        if last and last.objection and time.monotonic() - last.at < _FAILURE_LASTS_S:
            return last
        if kind not in self._gathering:
            self._gathering[kind] = asyncio.create_task(self._gather(kind, control))
        return await self._gathering[kind]

    async def _gather(self, kind: Hashable, control: _Control) -> ControlResult:
        await asyncio.sleep(_GATHER_S)
        del self._gathering[kind]
        if len(self._last) > _MAX_CONTEXTS:
            self._last.clear()
        self._last[kind] = await control(self._last.get(kind))
        return self._last[kind]

    async def _miss_decoy(
        self, kind: Hashable, doubt: Lookup, names: frozenset[str], last: ControlResult | None
    ) -> ControlResult:
        began, decoy = time.monotonic(), decoys.decoy_for(doubt, names)
        try:
            finding = await self._endpoint.ask(decoy)
        except (CannotProbe, EndpointError) as error:
            return ControlResult(time.monotonic(), f"not decided: for a decoy, {error}")
        if not finding.is_answer:
            return ControlResult(time.monotonic(), f"not decided: for a decoy, {finding.note}")
        # An item that repeats the decoy's own value is the endpoint's way to say "not found".
        item = finding.operation
        is_anothers = item and not any(each[n] in item for each in decoy.values for n in names)
        if finding.payment or is_anothers:
            return self._failed(kind, FOUND_DECOY)
        return self._passed(kind, began, last)

    async def _find_known(
        self, doubt: Lookup, payments: "KnownPayments", last: ControlResult | None
    ) -> ControlResult:
        context, began, why = doubt.context, time.monotonic(), None
        tried = []
        try:
            if last and last.known:
                tried.append(last.known)
                if not (why := await self._why_not_found(doubt, last.known)):
                    return self._passed(context, began, last)._replace(known=last.known)
            for known in await payments.like(context):
                tried.append(known)
                if not (why := await self._why_not_found(doubt, known)):
                    return self._passed(context, began, None)._replace(known=known)
        except CannotProbe as error:
            payments.forget(context)
            return ControlResult(time.monotonic(), f"no control was asked: {error}")
        if tried:
            payments.forget(context)
        # That a probe misses another backend's payments is no fault, and raises no alert.
        if context.upstream:
            return ControlResult(time.monotonic(), _OF_ANOTHER_BACKEND)
        if all(each.context.upstream for each in tried):
            return ControlResult(
                time.monotonic(), "no control: no such payment is known to be paid"
            )
        return self._failed(context, f"for a payment that is known to be paid, {why}")

    async def _why_not_found(self, doubt: Lookup, known: Lookup) -> str | None:
        """Asks for the known payment in the doubt's context. Returns None if it is found."""
        try:
            finding = await self._endpoint.ask(doubt._replace(values=known.values))
        except EndpointError as error:
            return str(error)
        return None if finding.verdict == "found" else finding.note

    def _passed(self, kind: Hashable, began: float, last: ControlResult | None) -> ControlResult:
        if self._failed_at.pop(kind, None) and not self._failed_at:
            log.info("a probe passes its control again", route=self._route)
        self._update_gauge()
        now = time.monotonic()
        if last and not last.objection and began - last.at < _PASS_LASTS_S:
            return ControlResult(now, None, last.passing_since)
        return ControlResult(now, None, now)

    def _failed(self, kind: Hashable, why: str) -> ControlResult:
        if not self._failed_at:
            log.error("a probe failed its control, and frees no key", route=self._route, cause=why)
        if kind in self._failed_at or len(self._failed_at) < _MAX_FAILING:
            self._failed_at[kind] = time.monotonic()
        self._update_gauge()
        return ControlResult(time.monotonic(), f"control failed: {why}")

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
        upstream: str,
        is_eligible: Callable[[Paid], bool] = lambda _: True,
    ) -> None:
        self._store, self._rules, self._rule, self._probe = store, rules, rule, probe
        self._upstream, self._is_eligible = upstream, is_eligible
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
        found, end = await self._store.doubts.walk_paid(
            before, self._other_routes, rows, self._probe.status
        )
        if len(self._alike) > _MAX_CONTEXTS:
            self._alike.clear()
            self._on_path.clear()
        for number, paid in enumerate(found, 1):
            matched = self._is_eligible(paid) and match(self._rules, paid.method, paid.path)
            if matched and matched.rule is self._rule:
                with suppress(CannotProbe):
                    self._keep(paid, lookup_for(self._rule, self._probe, paid, self._upstream))
            if number % _FIRST_PAGE_ROWS == 0:
                await asyncio.sleep(0)
        return end

    def _keep(self, paid: Paid, lookup: Lookup) -> None:
        is_old_enough = paid.age_s >= (self._probe.absent_after or 0)
        rank = _ONCE_IN_DOUBT if paid.was_in_doubt else _OLD_ENOUGH if is_old_enough else _YOUNG
        context = lookup.context
        places = [(self._alike, context, rank), (self._on_path, context.of_path, rank)]
        if context.upstream:
            places.append((self._on_path, context.of_path._replace(upstream=None), _ELSEWHERE))
        for kinds, kind, rank in places:
            if len(of_rank := kinds.setdefault(kind, {}).setdefault(rank, {})) < _KEPT_OF_A_RANK:
                build_request(self._probe, lookup, lookup.values[0])  # raises for an unusable value
                of_rank[paid.id] = lookup

    def _has_good_one(self, context: RequestContext) -> bool:
        return any(rank != _ONCE_IN_DOUBT for rank in self._alike.get(context, {}))
