"""Which doubts are probed, and when: in the background, and for a retry that waits.

Each worker has one queue of doubts for each route, which it works through at the endpoint's pace.
Two scans fill the queues, and only one proxy at a time runs each. A frequent scan of the newest
records puts what it finds at the front of that proxy's own queue, so a new doubt never waits behind
a backlog. A rarer scan of all open records leaves batches in Postgres for every proxy to take.

A queue only suggests what to probe. A record is reserved just before its probe is sent, so an entry
that is stale, repeated or lost does no harm.
"""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any

from proxy.background import Job
from proxy.bodies.pool import ParsingPool
from proxy.core.records import Record
from proxy.doubts.probes.controls import ProbedRoute
from proxy.doubts.probes.endpoints import Endpoint
from proxy.doubts.probes.evidence import RouteProbe
from proxy.doubts.probes.queries import TIMEOUT_S, Borrowed, borrow_from
from proxy.engine.request import GuardedRequest
from proxy.messages import Fetch
from proxy.rules.remembered import upstream_mark
from proxy.rules.routing import match
from proxy.rules.rule import Rule
from proxy.store import Store, Unavailable
from proxy.store.doubts import BATCH_SIZE, NEWEST, Due
from proxy.telemetry.logs import describe, log

# docs/doubt.md promises these, or times that follow from them.
_SCAN_EVERY_S, _FULL_SCAN_EVERY_S = 0.4, 2.0
_COOL_DOWN_S = 0.5  # between two probes of one record, however often its caller retries
_RETRY_WAITS_S = 2.0
_RETRIES_IN_PERIOD, _PERIOD_S = 8, 0.2

_RESERVED_S = 2 * TIMEOUT_S  # After this, another proxy may take a record over.
# Of one route. With 100,000 doubts, this keeps six workers busy until the next full scan.
_QUEUED_AT_ONCE = 10_000
_ROWS_PER_QUEUED = 4  # Queueing a doubt costs about as much as scanning this many rows.

# These are arbitrary.
_STEP_S = 0.05
_POLL_EMPTY_QUEUES_S = 1.0
_MAX_QUEUED, _MAX_RUNNING, _MAX_FOR_RETRIES = 4 * BATCH_SIZE, 256, 32
_LOW_QUEUE = BATCH_SIZE // 2
_MATCHED_AT_ONCE = 500


@dataclass
class _Queue:
    probe: RouteProbe
    name: str  # of the shared queue in Postgres that refills this one
    ids: list[bytes] = field(default_factory=list)
    refill_at: float = 0.0
    running: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def is_stalled(self) -> bool:
        """Its endpoint keeps failing, so the doubts that it already holds will last a long time."""
        return self.probe.endpoint.pace.is_slowest and len(self.ids) >= _LOW_QUEUE


class Prober:
    def __init__(
        self,
        store: Store,
        fetch: Fetch,
        pool: ParsingPool,
        rules: tuple[Rule, ...],
        upstream_url: str,
    ) -> None:
        self._store, self._fetch, self._pool = store, fetch, pool
        self._upstream = upstream_mark(upstream_url)
        self._take = partial(store.doubts.take_doubts, pause_s=_COOL_DOWN_S, reserve_s=_RESERVED_S)
        self._tasks: set[asyncio.Task[None]] = set()
        self._for_retries: dict[object, asyncio.Task[None]] = {}
        self._period_began, self._asked_in_period = 0.0, 0
        self._probes: dict[Rule, RouteProbe] = {}
        self.apply(rules)

    def apply(self, rules: tuple[Rule, ...]) -> None:
        for probe in self._probes.values():
            probe.close()
        self._rules, self._probes, queued = rules, {}, []
        for rule in rules:
            if rule.probe and rule.mode == "enforce" and not rule.is_fallback:
                route = ProbedRoute(self._store, rules, rule, rule.probe, self._upstream)
                endpoint = Endpoint(rule.probe, self._fetch, self._pool)
                self._probes[rule] = RouteProbe(route, endpoint)
                if not rule.probe.borrow:
                    queued.append(rule)
        # Proxies share scans only if they probe the same routes of the same backend. Otherwise the
        # one that ran a scan would discard the doubts that only another can probe.
        routes = [(r.name, sorted(r.methods), r.path.shape, r in queued) for r in rules]
        self._group = sha256(repr((routes, self._upstream)).encode()).hexdigest()[:16]
        self._queues = {r: _Queue(self._probes[r], f"{self._group} {r.name}") for r in queued}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for probe in self._probes.values():
            probe.close()

    def jobs(self) -> list[Job]:
        scans = [Job(self._scan_newest, _SCAN_EVERY_S), Job(self._scan_all, _SCAN_EVERY_S)]
        return [*scans, Job(self._start_probes, every_s=2 * _STEP_S)]

    async def ask_now(self, retry: GuardedRequest, record: Record) -> None:
        """Probes for a retry that met a doubt. Equal retries share a probe, which outlives them."""
        borrowed = None
        if retry.rule.probe and retry.rule.probe.borrow:
            # A request that is known to differ from the payment never gets here. One that cannot
            # be compared with it does, and must not lend its credential.
            if self._store.records.has_fingerprint(record, retry.fingerprint) is None:
                return
            if not (borrowed := borrow_from(retry, retry.rule.probe)).headers:
                return
        shared_by = record.id, borrowed.headers if borrowed else None
        if (task := self._for_retries.get(shared_by)) is None:
            if not self._has_room_for_retry():
                return
            task = self._start(self._probe_for_retry(record.id, retry.rule.name, borrowed))
            task.add_done_callback(lambda _: self._for_retries.pop(shared_by))
            self._for_retries[shared_by] = task
        await asyncio.wait([task], timeout=_RETRY_WAITS_S)

    async def _scan_newest(self) -> float | None:
        if not self._queues:
            return None
        name = f"probes: newest for {self._group}"
        return (await self._store.doubts.run_scan(name, self._queue_newest, _SCAN_EVERY_S)).wait_s

    async def _scan_all(self) -> float | None:
        """This is the costly scan, so it is skipped while what it finds could not be probed."""
        if all(queue.is_stalled for queue in self._queues.values()):
            return None
        name = f"probes: all for {self._group}"
        return (await self._store.doubts.run_scan(name, self._queue_all, _FULL_SCAN_EVERY_S)).wait_s

    async def _queue_newest(self) -> int:
        due, rows_read = await self._store.doubts.find_due(BATCH_SIZE, NEWEST, self._upstream)
        for queue, ids in await self._by_queue(due):
            queue.ids = list(dict.fromkeys(ids + queue.ids))[:_MAX_QUEUED]
        return rows_read

    async def _queue_all(self) -> int:
        due, rows_read = await self._store.doubts.find_due(_QUEUED_AT_ONCE, None, self._upstream)
        queues = {queue.name: ids for queue, ids in await self._by_queue(due)}
        await self._store.doubts.replace_queues(queues)
        return rows_read + _ROWS_PER_QUEUED * len(due)

    async def _by_queue(self, due: list[Due]) -> list[tuple[_Queue, list[bytes]]]:
        """Sorts doubts by the rule that matches now, whatever their route used to be called."""
        rules, queues = self._rules, self._queues
        ids: dict[Rule, list[bytes]] = {rule: [] for rule in queues}
        for number, each in enumerate(due, 1):
            if (found := match(rules, each.method, each.path)) and found.rule in ids:
                ids[found.rule].append(each.id)
            if number % _MATCHED_AT_ONCE == 0:
                await asyncio.sleep(0)  # Payments must not wait for the whole list.
        return [(queue, ids[rule]) for rule, queue in queues.items()]

    async def _start_probes(self) -> float | None:
        queues = list(self._queues.values())
        await self._refill(queues)
        for queue in queues:
            room = min(queue.probe.endpoint.room(), _MAX_RUNNING - len(queue.running))
            ids, queue.ids = queue.ids[:room], queue.ids[room:]
            doubts = await self._take(ids, at_once=False)
            queue.probe.endpoint.pace.spend(len(doubts))
            for doubt in doubts:
                queue.running.add(task := self._start(queue.probe.examine(doubt)))
                task.add_done_callback(queue.running.remove)
        return _STEP_S if any(queue.ids and not queue.is_stalled for queue in queues) else None

    async def _refill(self, queues: list[_Queue]) -> None:
        now = time.monotonic()
        if low := [q for q in queues if len(q.ids) < _LOW_QUEUE and now >= q.refill_at]:
            batches = await self._store.doubts.take_batches([queue.name for queue in low])
            for queue in low:
                if queue.name in batches:
                    queue.ids += batches[queue.name]
                else:
                    queue.refill_at = now + _POLL_EMPTY_QUEUES_S

    def _has_room_for_retry(self) -> bool:
        if (now := time.monotonic()) - self._period_began >= _PERIOD_S:
            self._period_began, self._asked_in_period = now, 0
        self._asked_in_period += 1
        is_within_rate = self._asked_in_period <= _RETRIES_IN_PERIOD
        return is_within_rate and len(self._for_retries) < _MAX_FOR_RETRIES

    async def _probe_for_retry(
        self, record_id: bytes, route: str, borrowed: Borrowed | None
    ) -> None:
        if not (reserved := await self._take([record_id], at_once=True)):
            await asyncio.sleep(_COOL_DOWN_S)  # It was probed a moment ago.
            reserved = await self._take([record_id], at_once=True)
        for doubt in reserved:
            found = match(self._rules, doubt.method, doubt.path)
            if not found or (probe := self._probes.get(found.rule)) is None:
                continue
            if not probe.route.probe.borrow:
                await probe.examine(doubt)
            elif borrowed and found.rule.name == route:  # A credential serves only its own route.
                await probe.examine(doubt, borrowed)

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
