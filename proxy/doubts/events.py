"""`notify`: finding the doubts that open and end, and delivering each event at least once.

Events wait in Postgres, and any proxy may deliver them. Each is sent by a task of its own, so an
event on which the receiver hangs takes up one connection and delays no other event.
"""

import asyncio
import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from standardwebhooks import Webhook

from proxy.background import Job
from proxy.config import Settings
from proxy.doubts.probes.endpoints import requested_pause_s
from proxy.errors import NoResponse
from proxy.messages import Fetch, OutboundRequest
from proxy.store import Store
from proxy.store.events import QueuedEvent
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

# docs/doubt.md promises these four.
_SCAN_EVERY_S = 0.4
_TIMEOUT_S = 10.0
_MAX_RETRY_S = 3600.0
_MAX_PAUSE_S = 300.0  # of all deliveries to a receiver, after its Retry-After

_FULL_SCAN_EVERY_S = _COUNT_EVERY_S = 2.0  # Arbitrary.
_RESERVED_S = 2 * _TIMEOUT_S  # After this, another proxy may take an event over.

# A worker starts up to 256 events a second for a receiver, and 64 while it fails. If one in twenty
# hangs until the timeout, those hold half of the connections.
_STARTED_AT_ONCE, _MAX_CONNECTIONS = 64, 256
_BUSY_PAUSE_S, _IDLE_PAUSE_S, _FAILING_PAUSE_S = 0.25, 0.5, 1.0

# The members of an event's `data`, as docs/doubt.md lists them.
_IN_EVERY_EVENT = ("key", "route", "attempt", "remembered")
_ALSO_IN = {
    "doubt.opened": ("reason",),
    "doubt.settled": ("action", "status", "actor"),
    "late_success": ("status", "reason"),
}


def retry_in_s(age_s: float) -> float:
    """Even after a timeout, tries are under a minute apart for an event's first ten minutes."""
    return min(max(age_s / 2, 1.0), 30.0) if age_s < 600 else min(age_s / 10, _MAX_RETRY_S)


def _request_for(event: QueuedEvent, url: str, secret: str) -> OutboundRequest:
    data = {name: getattr(event, name) for name in _IN_EVERY_EVENT + _ALSO_IN[event.type]}
    timestamp = event.at.isoformat(timespec="microseconds").replace("+00:00", "Z")
    body = json.dumps({"type": event.type, "timestamp": timestamp, "data": data})
    event_id, now = f"msg_{event.event.replace('-', '')}", datetime.now(UTC)
    headers = [
        (b"Content-Type", b"application/json"),
        (b"User-Agent", b"idempotency-proxy"),
        (b"webhook-id", event_id.encode()),
        (b"webhook-timestamp", b"%d" % now.timestamp()),
        (b"webhook-signature", Webhook(secret).sign(event_id, now, body).encode()),
    ]
    return OutboundRequest("POST", "", headers, body.encode(), url, _TIMEOUT_S, needs_body=False)


class _Failure(NamedTuple):
    cause: str
    retry_after_s: float = 0.0


@dataclass
class _Receiver:
    sending: dict[asyncio.Task[_Failure | None], QueuedEvent] = field(default_factory=dict)
    is_failing: bool = False
    paused_until: float = 0.0

    def close(self) -> None:
        for task in self.sending:
            task.cancel()


class Notifier:
    def __init__(self, store: Store, fetch: Fetch, settings: Settings) -> None:
        self._store, self._fetch = store, fetch
        self._receivers: dict[str, _Receiver] = {}
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self._secrets = {each.url: each.secret for each in settings.notify}
        for url in self._receivers.keys() - self._secrets.keys():
            self._receivers.pop(url).close()
        if not self._secrets:
            metrics.EVENTS_PENDING.set(0)
        for result in ("delivered", "failed", "dropped"):
            metrics.EVENTS.labels(result)

    def close(self) -> None:
        for receiver in self._receivers.values():
            receiver.close()

    def jobs(self) -> list[Job]:
        return [
            Job(self._scan_all, _SCAN_EVERY_S),
            Job(self._scan_recent, _SCAN_EVERY_S),
            Job(self._count_pending, _SCAN_EVERY_S),
            Job(self._deliver, _IDLE_PAUSE_S, for_each=lambda: self._secrets.keys()),
        ]

    async def _scan_all(self) -> float:
        """With no receivers it only counts the doubts that a dead proxy left. That has another
        name, so that it takes no turn away from a proxy that would also announce them."""
        name = "events: all opened" if self._secrets else "new doubts"
        scan = self._store.events.find_opened
        return (await self._store.doubts.run_scan(name, scan, _FULL_SCAN_EVERY_S)).wait_s

    async def _scan_recent(self) -> float | None:
        if not self._secrets:
            return None
        scan = self._store.events.find_recent
        return (await self._store.doubts.run_scan("events: recent", scan, _SCAN_EVERY_S)).wait_s

    async def _count_pending(self) -> float | None:
        """One proxy counts, and all that have the same receivers show its result."""
        if not self._secrets:
            return None
        events = self._store.events
        name = f"events: pending for {' '.join(events.receivers)}"
        scan = await self._store.doubts.run_scan(name, events.count_pending, _COUNT_EVERY_S)
        metrics.EVENTS_PENDING.set(scan.rows_read if self._secrets else 0)
        return scan.wait_s

    async def _deliver(self, url: str) -> float:
        """Stores the results of the requests that have ended, and starts more."""
        if (secret := self._secrets.get(url)) is None:
            return _IDLE_PAUSE_S
        receiver = self._receivers.setdefault(url, _Receiver())
        await self._store_results(url, receiver)
        room = min(_STARTED_AT_ONCE, _MAX_CONNECTIONS - len(receiver.sending))
        if room and time.monotonic() >= receiver.paused_until:
            for event in await self._store.events.take_events(url, room, _RESERVED_S):
                receiver.sending[asyncio.create_task(self._send(event, url, secret))] = event
        if receiver.is_failing:
            return _FAILING_PAUSE_S
        return _BUSY_PAUSE_S if receiver.sending else _IDLE_PAUSE_S

    async def _store_results(self, url: str, receiver: _Receiver) -> None:
        if not (ended := [task for task in receiver.sending if task.done()]):
            return
        events = [receiver.sending.pop(task) for task in ended]
        results = [task.result() for task in ended]
        failures = [each for each in results if each]
        metrics.EVENTS.labels("delivered").inc(len(events) - len(failures))
        metrics.EVENTS.labels("failed").inc(len(failures))
        if (is_failing := len(failures) == len(events)) != receiver.is_failing:
            receiver.is_failing = is_failing
            self._log_change(url, failures[0].cause if is_failing else None)
        if pause_s := max((each.retry_after_s for each in failures), default=0):
            until = time.monotonic() + min(pause_s, _MAX_PAUSE_S)
            receiver.paused_until = max(receiver.paused_until, until)
        waits_s = [
            max(retry_in_s(event.age_s), failure.retry_after_s) if failure else None
            for event, failure in zip(events, results, strict=True)
        ]
        await self._store.events.note_tries(events, waits_s)

    async def _send(self, event: QueuedEvent, url: str, secret: str) -> _Failure | None:
        try:
            response = await self._fetch(_request_for(event, url, secret))
        except NoResponse as error:
            return _Failure(str(error) or "no response")
        except Exception as error:
            return _Failure(describe(error))
        if 200 <= response.status < 300:
            return None
        pause_s = requested_pause_s(response, _MAX_RETRY_S)
        return _Failure(f"it answered {response.status}", pause_s or 0)

    def _log_change(self, url: str, cause: str | None) -> None:
        """Names the receiver by its place in the configuration, since a URL may hold a secret."""
        if url in self._secrets:
            receiver = f"notify[{list(self._secrets).index(url)}]"
            if cause:
                log.warning("events are not being delivered", receiver=receiver, cause=cause)
            else:
                log.info("events are being delivered again", receiver=receiver)
