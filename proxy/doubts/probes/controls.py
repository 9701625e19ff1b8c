"""A probe's controls: requests whose right result is known, which show whether to believe it.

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
from itertools import zip_longest
from typing import NamedTuple

from proxy.core.records import NEVER_S
from proxy.doubts.probes import decoys, queries
from proxy.doubts.probes.endpoints import Endpoint
from proxy.doubts.probes.queries import Borrowed, CannotProbe, Context, Lookup, lookup_for
from proxy.doubts.probes.readings import Finding
from proxy.rules.probe import Probe
from proxy.rules.routing import match
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.store.doubts import Paid
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

# The times and sizes here are arbitrary unless a comment says otherwise.
_GATHER_S = 0.1  # Doubts that need a control within this time share one.
_PASS_LASTS_S = 5.0  # Two passes further apart than this say nothing of the time between them.
_FAILURE_LASTS_S = 1.0
_ALERT_LASTS_S = 900.0  # Three times the longest back-off, so a doubt that is still open renews it.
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

_Control = Callable[[], Awaitable[str | None]]  # It returns its objection, or None if it passes.
_Kept = dict[Context, dict[int, dict[bytes, Lookup]]]  # by context, then by rank, then by record


class ProbedRoute(NamedTuple):
    store: Store
    all_rules: tuple[Rule, ...]
    rule: Rule
    probe: Probe
    upstream: str  # the mark of this proxy's backend


class _Result(NamedTuple):
    objection: str | None
    ended_at: float
    passing_since: float  # when the unbroken series of passes began


class Controls:
    """Runs one route's controls, and raises its alert while they fail."""

    def __init__(self, route: ProbedRoute, endpoint: Endpoint) -> None:
        self._route, self._endpoint = route, endpoint
        self._payments = KnownPayments(route)
        # These are keyed by a control's kind, which is what doubts must have in common to share it.
        self._gathering: dict[Hashable, asyncio.Task[_Result]] = {}
        self._last: dict[Hashable, _Result] = {}
        self._failing: dict[Hashable, asyncio.TimerHandle] = {}
        metrics.PROBE_CONTROL_FAILING.labels(route.rule.name).set(0)

    async def test(self, finding: Finding, doubt: Lookup, asked_at: float) -> Finding:
        """The finding if it passes, or else an "unclear" that says why. Raises Unavailable."""
        controls: list[tuple[Hashable, _Control]] = []
        if finding.verdict == "absent" or doubt.context.upstream:
            controls.append((doubt.context, partial(self._find_known_payment, doubt)))
        if finding.payment or finding.operation:
            if not (names := decoys.replaced_names(self._route.rule, doubt)):
                why = "the probe names only the caller, so it cannot tell payments apart"
                return Finding("unclear", f"no decoy was asked: {why}")
            decoy_kind = decoys.kind_of(doubt, names)
            controls.append((decoy_kind, partial(self._miss_decoy, decoy_kind, doubt, names)))

        passing_since = 0.0
        for kind, control in controls:
            if doubt.borrowed:  # What one caller's credential can find says nothing about another.
                result = _Result(await control(), time.monotonic(), time.monotonic())
            else:
                result = await self._shared(kind, control)
            if result.objection:
                return Finding("unclear", result.objection)
            passing_since = max(passing_since, result.passing_since)
        if passing_since <= asked_at:
            return finding

        # The endpoint may have been broken when we asked, and repaired before the controls. They
        # had not passed before we asked, so we ask again. A new kind of finding is not yet tested.
        again = await self._endpoint.ask(doubt)
        same_operation = bool(again.operation) == bool(finding.operation)
        if again.verdict == "unclear" or (again.verdict == finding.verdict and same_operation):
            return again
        return Finding("unclear", "the backend's response changed while it was being tested")

    def close(self) -> None:
        for kind in list(self._failing):
            self._end_alert(kind)

    async def _shared(self, kind: Hashable, control: _Control) -> _Result:
        """Waits for a control that begins after this call, unless one has only just failed."""
        last = self._last.get(kind)
        if last and last.objection and time.monotonic() - last.ended_at < _FAILURE_LASTS_S:
            return last
        if kind not in self._gathering:
            self._gathering[kind] = asyncio.create_task(self._gather_and_run(kind, control))
        return await self._gathering[kind]

    async def _gather_and_run(self, kind: Hashable, control: _Control) -> _Result:
        await asyncio.sleep(_GATHER_S)
        del self._gathering[kind]
        began = time.monotonic()
        objection = await control()
        passing_since = now = time.monotonic()
        last = self._last.get(kind)
        if last and not last.objection and began - last.ended_at < _PASS_LASTS_S:
            passing_since = last.passing_since
        if len(self._last) > _MAX_CONTEXTS:
            self._last.clear()
        self._last[kind] = _Result(objection, now, passing_since)
        return self._last[kind]

    async def _miss_decoy(self, kind: Hashable, doubt: Lookup, names: set[str]) -> str | None:
        decoy = decoys.decoy_for(doubt, names)
        try:
            finding = await self._endpoint.ask(decoy)
        except CannotProbe as error:
            return f"not decided: for a decoy, {error}"
        if not finding.is_readable:
            return f"not decided: for a decoy, {finding.note}"
        # An item that repeats the decoy's own value is the endpoint's way to say "not found".
        item = finding.operation
        is_anothers = item and not any(each[n] in item for each in decoy.values for n in names)
        if finding.payment or is_anothers:
            return self._failed(kind, FOUND_DECOY)
        self._passed(kind)
        return None

    async def _find_known_payment(self, doubt: Lookup) -> str | None:
        context = doubt.context
        payments = KnownPayments(self._route, doubt.borrowed) if doubt.borrowed else self._payments
        candidates = await payments.like(context)
        for known in candidates:
            try:
                finding = await self._endpoint.ask(doubt._replace(values=known.values))
            except CannotProbe as error:
                payments.forget(context)
                return f"no control was asked: {error}"
            if finding.verdict == "found":
                self._passed(context)
                return None
            self._last.pop(context, None)  # A miss breaks the series, even if the next is found.
        if candidates:
            payments.forget(context)
        # A probe is not expected to find another backend's payments, so that raises no alert.
        if context.upstream:
            return _OF_ANOTHER_BACKEND
        if all(each.context.upstream for each in candidates):
            return "no control: no such payment is known to be paid"
        return self._failed(context, f"for a payment that is known to be paid, {finding.note}")

    def _passed(self, kind: Hashable) -> None:
        if self._failing.keys() == {kind}:
            log.info("a probe passes its control again", route=self._route.rule.name)
        self._end_alert(kind)

    def _failed(self, kind: Hashable, why: str) -> str:
        """Raises the alert, which ends by itself once the doubts that renew it are gone."""
        name = self._route.rule.name
        if not self._failing:
            log.error("a probe failed its control, and frees no key", route=name, cause=why)
        if timer := self._failing.pop(kind, None):
            timer.cancel()
        if len(self._failing) < _MAX_FAILING:
            loop = asyncio.get_running_loop()
            self._failing[kind] = loop.call_later(_ALERT_LASTS_S, self._end_alert, kind)
        metrics.PROBE_CONTROL_FAILING.labels(name).set(1)
        return f"control failed: {why}"

    def _end_alert(self, kind: Hashable) -> None:
        if timer := self._failing.pop(kind, None):
            timer.cancel()
            metrics.PROBE_CONTROL_FAILING.labels(self._route.rule.name).set(bool(self._failing))


class KnownPayments:
    """Finds a route's successful payments. With `borrowed`, it finds only that caller's.

    No index leads to them, because every payment would pay to maintain it. So this pages through
    the records by their expiry, for a bounded time, and keeps a few of each context that it passes.
    """

    def __init__(self, route: ProbedRoute, borrowed: Borrowed | None = None) -> None:
        self._route, self._borrowed = route, borrowed
        self._alike: _Kept = {}
        self._on_path: _Kept = {}  # with whatever Host and headers
        self._one_search = asyncio.Lock()
        self._position: datetime | float = route.rule.policy.ttl_s
        self._rest_until = 0.0

    async def like(self, context: Context) -> list[Lookup]:
        """A few payments to try for this context, the best first. Raises Unavailable."""
        if not self._has_good_one(context):
            async with self._one_search:
                if not self._has_good_one(context):  # The search before ours may have found one.
                    await self._search(context)
        kept = self._alike.get(context) or self._on_path.get(context.of_path, {})
        # One of each rank before a second of any, since a rank's members tend to fail together.
        turns = zip_longest(*(kept[rank].values() for rank in sorted(kept)))
        return [each for turn in turns for each in turn if each][:_TRIED]

    def forget(self, context: Context) -> None:
        """Drops payments that the probe did not find, so that the next search brings others."""
        self._alike.pop(context, None)
        self._on_path.pop(context.of_path, None)

    async def _search(self, context: Context) -> None:
        """Reads the likeliest two pages, and then goes on from where the last search stopped."""
        began, ttl_s = time.monotonic(), self._route.rule.policy.ttl_s
        await self._read_page(ttl_s - (self._route.probe.absent_after or 0), _FIRST_PAGE_ROWS)
        await self._read_page(ttl_s, _FIRST_PAGE_ROWS)
        ends_reached = 0
        while began >= self._rest_until and not self._has_good_one(context):
            end = await self._read_page(self._position, _PAGE_ROWS)
            # After the last page it starts from the very top, since the ttl may have been longer.
            self._position = end or 2 * NEVER_S
            ends_reached += end is None
            worked_s = time.monotonic() - began
            if not self._has_good_one(context) and (ends_reached == 2 or worked_s > _SEARCH_S):
                self._rest_until = time.monotonic() + worked_s * _REST_AFTER_FAILED_SEARCH

    async def _read_page(self, before: datetime | float, rows: int) -> datetime | None:
        store, all_rules, rule, probe, _ = self._route
        other_routes = [each.name for each in all_rules if each.name != rule.name]
        found, end = await store.doubts.walk_paid(before, other_routes, rows, probe.status)
        if len(self._alike) > _MAX_CONTEXTS:
            self._alike, self._on_path = {}, {}
        for number, paid in enumerate(found, 1):
            if self._borrowed is None or self._borrowed.is_callers(paid):
                matched = match(all_rules, paid.method, paid.path)
                if matched and matched.rule is rule:
                    with suppress(CannotProbe):
                        self._keep(paid)
            if number % _FIRST_PAGE_ROWS == 0:
                await asyncio.sleep(0)  # Payments must not wait for the whole page.
        return end

    def _keep(self, paid: Paid) -> None:
        _, _, rule, probe, upstream = self._route
        lookup = lookup_for(rule, probe, paid, upstream)
        rank = _OLD_ENOUGH if paid.age_s >= (probe.absent_after or 0) else _YOUNG
        if paid.was_in_doubt:
            rank = _ONCE_IN_DOUBT
        context = lookup.context
        places = [(self._alike, context, rank), (self._on_path, context.of_path, rank)]
        if context.upstream:
            places.append((self._on_path, context.of_path._replace(upstream=None), _ELSEWHERE))
        for kept, key, rank in places:
            if len(kept.get(key, {}).get(rank, ())) < _KEPT_OF_A_RANK:
                queries.build_request(probe, lookup, lookup.values[0])  # Raises if it is unusable.
                kept.setdefault(key, {}).setdefault(rank, {})[paid.id] = lookup

    def _has_good_one(self, context: Context) -> bool:
        return any(rank != _ONCE_IN_DOUBT for rank in self._alike.get(context, {}))
