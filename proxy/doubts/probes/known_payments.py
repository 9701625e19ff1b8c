"""Finding payments that are known to be paid, for a probe's control.

No index leads to a route's payments, since every payment would pay for it. So this walks the
records by their expiry, a bounded stretch at a time, and keeps a few of each kind that it passes.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from proxy.core.records import NEVER_S
from proxy.doubts.probes.queries import Framing, Inquiry, Unaskable, inquiry_for, question
from proxy.rules.probe import Probe
from proxy.rules.routing import match
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.store.doubts import Paid

_GLANCE_ROWS, _STRETCH_ROWS = 100, 1000
_SEARCH_S = 1.0
_REST_PER_SECOND_IN_VAIN = 4
_MAX_KINDS = 20_000

# From the best payment to the worst. A young one may not have reached the endpoint's replica yet.
_RIPE, _YOUNG, _ONCE_IN_DOUBT = range(3)
_KEPT_OF_A_RANK, _OFFERED = 2, 3

_Kept = dict[int, dict[bytes, Inquiry]]  # by rank, then by record


class KnownPayments:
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
        self._alike: dict[Framing, _Kept] = {}
        self._on_path: dict[Framing, _Kept] = {}  # with whatever Host and headers
        self._one_search = asyncio.Lock()
        self._position: datetime | float = rule.policy.ttl_s
        self._is_from_top = False
        self._rest_until = 0.0

    async def like(self, framing: Framing) -> list[Inquiry]:
        """A few, the best first. Raises Unavailable."""
        if not self._has_good_one(framing):
            async with self._one_search:
                await self._search(framing)
        kept = self._alike.get(framing) or self._on_path.get(framing.of_path, {})
        ranks = [list(kept[rank].values()) for rank in sorted(kept)]
        # One of each rank before a second of any, since a rank's members tend to fail together.
        in_turn = [each[at] for at in range(_KEPT_OF_A_RANK) for each in ranks if at < len(each)]
        return in_turn[:_OFFERED]

    def forget(self, framing: Framing) -> None:
        """They were not found, so the next search may bring later ones."""
        self._alike.pop(framing, None)
        self._on_path.pop(framing.of_path, None)

    async def _search(self, framing: Framing) -> None:
        began, ttl_s = time.monotonic(), self._rule.policy.ttl_s
        if self._has_good_one(framing):
            return
        await self._walk(ttl_s - (self._probe.absent_after or 0), _GLANCE_ROWS)
        await self._walk(ttl_s, _GLANCE_ROWS)
        if began < self._rest_until:
            return
        ends_reached = 0
        while not self._has_good_one(framing):
            if ends_reached == 2 or time.monotonic() - began > _SEARCH_S:
                worked_s = time.monotonic() - began
                self._rest_until = time.monotonic() + worked_s * _REST_PER_SECOND_IN_VAIN
                return
            if end := await self._walk(self._position, _STRETCH_ROWS):
                self._position = end
            else:  # every other walk starts higher up, for records from before a shorter ttl
                ends_reached, self._is_from_top = ends_reached + 1, not self._is_from_top
                self._position = 2 * NEVER_S if self._is_from_top else ttl_s

    async def _walk(self, before: datetime | float, rows: int) -> datetime | None:
        found, end = await self._store.doubts.walk_paid(before, self._other_routes, rows)
        if len(self._alike) > _MAX_KINDS:
            self._alike.clear()
            self._on_path.clear()
        for number, paid in enumerate(found, 1):
            matched = self._is_eligible(paid) and match(self._rules, paid.method, paid.path)
            if matched and matched.rule is self._rule:
                with suppress(Unaskable):
                    self._keep(paid, inquiry_for(self._rule, self._probe, paid))
            if number % _GLANCE_ROWS == 0:
                await asyncio.sleep(0)
        return end

    def _keep(self, paid: Paid, inquiry: Inquiry) -> None:
        is_ripe = paid.age_s >= (self._probe.absent_after or 0)
        rank = _ONCE_IN_DOUBT if paid.was_in_doubt else _RIPE if is_ripe else _YOUNG
        framing = inquiry.framing
        for kinds, kind in (self._alike, framing), (self._on_path, framing.of_path):
            if len(of_rank := kinds.setdefault(kind, {}).setdefault(rank, {})) < _KEPT_OF_A_RANK:
                question(self._probe, inquiry, inquiry.values[0])  # raises for an unusable value
                of_rank[paid.id] = inquiry

    def _has_good_one(self, framing: Framing) -> bool:
        return any(rank != _ONCE_IN_DOUBT for rank in self._alike.get(framing, {}))
