"""Which doubts are probed, and when: in the background, and for a retry that waits."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from proxy.background import Job
from proxy.bodies.pool import ParsingPool
from proxy.core.records import Record
from proxy.doubts.probes import queries
from proxy.doubts.probes.borrowed import Borrowed, borrow_from
from proxy.doubts.probes.endpoints import Endpoint
from proxy.doubts.probes.lanes import FULL_PACE, TICK_S, Lane
from proxy.doubts.probes.route_probe import RouteProbe
from proxy.engine.request import GuardedRequest
from proxy.messages import Fetch
from proxy.rules.probe import Probe
from proxy.rules.routing import match
from proxy.rules.rule import Rule
from proxy.store import Store, Unavailable
from proxy.store.doubts import Doubt
from proxy.telemetry.logs import describe, log

_MIN_SURVEY_PAUSE_S, _MAX_SURVEY_PAUSE_S = 0.3, 1.0
_REST_PER_SECOND_SURVEYED = 30
_SURVEYED = int(FULL_PACE * 2)  # of each lane: enough until the next survey
_SAMPLED, _SAMPLE_PAUSE_S, _REST_PER_SECOND_SAMPLED = 200, 10.0, 40
_PUT_OFF_S = 60.0

_RESERVED_S = 2 * queries.TIMEOUT_S  # after this, another proxy may take a record over
_COOL_DOWN_S = 0.5  # between two probes of one record, however often its caller retries
_RETRY_WAITS_S = 2.0
_RETRIES_IN_PERIOD, _PERIOD_S, _MAX_FOR_RETRIES = 8, 0.2, 32


class _Probed(NamedTuple):
    asker: RouteProbe
    new: Lane
    old: Lane


class Prober:
    def __init__(
        self, store: Store, fetch: Fetch, offloader: ParsingPool, rules: tuple[Rule, ...]
    ) -> None:
        self._store, self._fetch, self._offloader = store, fetch, offloader
        self._tasks: set[asyncio.Task[None]] = set()
        self._for_retries: dict[object, asyncio.Task[None]] = {}
        self._period_began, self._asked_in_period = 0.0, 0
        self._working: set[RouteProbe] = set()
        self._routes: dict[Rule, _Probed] = {}
        self.apply(rules)

    def apply(self, rules: tuple[Rule, ...]) -> None:
        self.close()
        self._rules, self._sample_at = rules, 0.0
        self._routes = {
            rule: _Probed(self._route_probe(rule, rule.probe), Lane(), Lane())
            for rule in rules
            if rule.probe and rule.mode == "enforce" and not rule.is_fallback
        }
        # The names under which records may stand that are probed in the background.
        self._names = {rule.name for rule in self._routes if rule.probe and not rule.probe.borrow}

    def close(self) -> None:
        for asker, new, old in self._routes.values():
            asker.close()
            new.due.clear()
            old.due.clear()

    def jobs(self) -> list[Job]:
        return [Job(self.keep_probing, every_s=1)]

    async def keep_probing(self) -> None:
        try:
            while True:
                began = time.monotonic()
                if self._names:
                    with suppress(Unavailable):
                        await self._survey()
                rest_s = (time.monotonic() - began) * _REST_PER_SECOND_SURVEYED
                least_s = _MIN_SURVEY_PAUSE_S * random.uniform(1, 1.5)  # proxies drift apart
                await asyncio.sleep(min(max(rest_s, least_s), _MAX_SURVEY_PAUSE_S))
        finally:
            for task in self._tasks:
                task.cancel()

    async def ask_now(self, call: GuardedRequest, record: Record) -> None:
        """For a retry that met a doubt. Like retries share a probe, which outlives them."""
        borrowed = None
        if call.rule.probe and call.rule.probe.borrow:
            # One that is known to differ never gets here, but one that cannot be compared does.
            if self._store.records.has_fingerprint(record, call.fingerprint) is None:
                return
            if not (borrowed := borrow_from(call, call.rule.probe)).headers:
                return
        like = record.id, borrowed.headers if borrowed else None
        if (task := self._for_retries.get(like)) is None:
            if not self._has_room():
                return
            task = self._start(self._probe_for_retry(record.id, call.rule.name, borrowed))
            task.add_done_callback(lambda _: self._for_retries.pop(like))
            self._for_retries[like] = task
        await asyncio.wait([task], timeout=_RETRY_WAITS_S)

    def _route_probe(self, rule: Rule, probe: Probe) -> RouteProbe:
        endpoint = Endpoint(probe, self._fetch, self._offloader)
        return RouteProbe(self._store, self._rules, rule, probe, endpoint)

    def _route_of(self, method: str, path: str) -> _Probed | None:
        """By the rules in force, whatever the route was called when the record was made."""
        found = match(self._rules, method, path)
        return self._routes.get(found.rule) if found else None

    def _in_background(self, method: str, path: str) -> _Probed | None:
        route = self._route_of(method, path)
        return None if route is None or route.asker.probe.borrow else route

    async def _survey(self) -> None:
        """Refills the lanes. Doubts under a name that no probe serves are not even read."""
        due = await self._store.doubts.due_doubts(self._names, _SURVEYED)
        lanes: dict[Lane, deque[bytes]] = {}
        strays = []
        for each in due:
            if route := self._in_background(each.method, each.path):
                lanes.setdefault(route.new if each.is_new else route.old, deque()).append(each.id)
            else:
                strays.append(each.id)
        for route in self._routes.values():
            for lane in route.new, route.old:
                lane.due = lanes.get(lane, deque())
            if (route.new.due or route.old.due) and route.asker not in self._working:
                self._working.add(route.asker)
                self._start(self._work_through(route))
        if strays:
            await self._store.doubts.put_off_probes(strays, _PUT_OFF_S)
        if time.monotonic() >= self._sample_at:
            self._sample_at = time.monotonic() + _SAMPLE_PAUSE_S
            self._start(self._adopt_names())

    async def _adopt_names(self) -> None:
        """Finds the names that a probed route had before it was renamed, or split off."""
        began, rules = time.monotonic(), self._rules
        sample = await self._store.doubts.sample_doubts(self._names, _SAMPLED)
        if rules is self._rules:
            self._names |= {name for name, *target in sample if self._in_background(*target)}
            self._sample_at += (time.monotonic() - began) * _REST_PER_SECOND_SAMPLED

    async def _work_through(self, route: _Probed) -> None:
        asker, new, old = route
        try:
            while new.due or old.due:
                next_tick = time.monotonic() + TICK_S
                room = asker.endpoint.room(2 * TICK_S)
                for lane in new, old:
                    for doubt in await self._take(lane.next_ids(room), at_once=False):
                        self._start(self._probe_in(lane, lane.begin(), asker, doubt))
                        room -= 1
                await asyncio.sleep(next_tick - time.monotonic())
        finally:
            self._working.remove(asker)

    async def _probe_in(self, lane: Lane, token: object, asker: RouteProbe, doubt: Doubt) -> None:
        try:
            await asker.examine(doubt, answered=partial(lane.answered, token))
        finally:
            lane.end(token)

    def _has_room(self) -> bool:
        if (now := time.monotonic()) - self._period_began >= _PERIOD_S:
            self._period_began, self._asked_in_period = now, 0
        self._asked_in_period += 1
        is_calm = self._asked_in_period <= _RETRIES_IN_PERIOD
        return is_calm and len(self._for_retries) < _MAX_FOR_RETRIES

    async def _probe_for_retry(
        self, record_id: bytes, name: str, borrowed: Borrowed | None
    ) -> None:
        if not (taken := await self._take([record_id], at_once=True)):
            await asyncio.sleep(_COOL_DOWN_S)  # it was asked about just now
            taken = await self._take([record_id], at_once=True)
        for doubt in taken:
            if (route := self._route_of(doubt.method, doubt.path)) is None:
                continue
            if not route.asker.probe.borrow:
                await route.asker.examine(doubt)
            elif borrowed and route.asker.route == name:  # for its own route's probe alone
                await route.asker.examine(doubt, borrowed)

    async def _take(self, ids: list[bytes], *, at_once: bool) -> list[Doubt]:
        if not ids:
            return []
        return await self._store.doubts.take_doubts(
            ids, at_once=at_once, pause_s=_COOL_DOWN_S, reserve_s=_RESERVED_S
        )

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._ended)
        self._tasks.add(task)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        """A record whose probe fails is handed out again when its reservation ends."""
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, Unavailable):
            log.error("a probe failed unexpectedly", error=describe(error))
