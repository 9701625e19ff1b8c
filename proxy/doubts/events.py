"""`notify`: noticing that doubts open and end, and delivering each event at least once."""

import asyncio
import json
import random
import time
from contextlib import suppress
from datetime import UTC, datetime

from standardwebhooks import Webhook

from proxy.background import Job
from proxy.config import Settings
from proxy.errors import NoResponse
from proxy.messages import Fetch, OutboundRequest
from proxy.store import Store, Unavailable
from proxy.store.events import Notice
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

_WATCH_PAUSE_S, _MAX_WATCH_PAUSE_S = 0.4, 2.0
_REST_PER_SECOND_WATCHED = 10
_COUNT_PAUSE_S = 2.0

_AT_ONCE = 64  # to one receiver
_TIMEOUT_S = 10.0
_RESERVED_S = 20.0  # after this, another proxy may take an event over
_BUSY_PAUSE_S, _IDLE_PAUSE_S, _FAILING_PAUSE_S = 0.25, 0.5, 1.0


def retry_in_s(age_s: float) -> float:
    """With the timeout and a pause, tries are under a minute apart for the first ten."""
    return min(max(age_s / 2, 1.0), 30.0) if age_s < 600 else min(age_s / 10, 3600.0)


def request_for(notice: Notice, url: str, secret: str) -> OutboundRequest:
    data: dict[str, object] = {
        "key": notice.key,
        "route": notice.route,
        "attempt": notice.attempt,
        "remembered": notice.remembered,
    }
    if notice.type == "doubt.settled":
        data |= {"action": notice.action, "status": notice.status, "actor": notice.actor}
    elif notice.type == "late_success":
        data |= {"status": notice.status, "reason": notice.reason}
    else:
        data["reason"] = notice.reason
    timestamp = notice.at.isoformat(timespec="microseconds").replace("+00:00", "Z")
    body = json.dumps({"type": notice.type, "timestamp": timestamp, "data": data})
    event_id, now = f"msg_{notice.event.replace('-', '')}", datetime.now(UTC)
    headers = [
        (b"Content-Type", b"application/json"),
        (b"webhook-id", event_id.encode()),
        (b"webhook-timestamp", b"%d" % now.timestamp()),
        (b"webhook-signature", Webhook(secret).sign(event_id, now, body).encode()),
    ]
    return OutboundRequest("POST", "", headers, body.encode(), url, _TIMEOUT_S, needs_body=False)


class Notifier:
    """Each receiver has a task of its own, so that a dead one holds up no other."""

    def __init__(self, store: Store, fetch: Fetch, settings: Settings) -> None:
        self._store, self._fetch = store, fetch
        self._count_at = 0.0
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self._secrets = {each.url: each.secret for each in settings.notify}
        if not self._secrets:
            metrics.EVENTS_PENDING.set(0)
        for result in ("delivered", "failed", "dropped"):
            metrics.EVENTS.labels(result)

    def jobs(self) -> list[Job]:
        return [Job(self.run, every_s=1)]

    async def run(self) -> None:
        couriers: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                couriers = {url: task for url, task in couriers.items() if not task.done()}
                for url in self._secrets.keys() - couriers.keys():
                    couriers[url] = tasks.create_task(self._keep_delivering(url))
                began, has_more = time.monotonic(), False
                if self._secrets:
                    with suppress(Unavailable):
                        has_more = await self._watch()
                worked_s = time.monotonic() - began
                rest_s = min(worked_s * _REST_PER_SECOND_WATCHED, _MAX_WATCH_PAUSE_S)
                least_s = _WATCH_PAUSE_S * random.uniform(0.75, 1.25)  # proxies drift apart
                await asyncio.sleep(worked_s if has_more else max(rest_s, least_s))

    async def _watch(self) -> bool:
        has_more = (
            await self._store.events.notice_opened() | await self._store.events.notice_settled()
        )
        if time.monotonic() >= self._count_at:
            self._count_at = time.monotonic() + _COUNT_PAUSE_S
            metrics.EVENTS_PENDING.set(await self._store.events.count_pending())
        return has_more

    async def _keep_delivering(self, url: str) -> None:
        was_failing = False
        while (secret := self._secrets.get(url)) is not None:
            pause_s = _IDLE_PAUSE_S
            with suppress(Unavailable):
                if notices := await self._store.events.take_notices(url, _AT_ONCE, _RESERVED_S):
                    failures = await self._deliver(notices, url, secret)
                    is_failing = len(failures) == len(notices)
                    if is_failing != was_failing:
                        self._log_change(url, failures[0] if is_failing else None)
                    was_failing = is_failing
                    pause_s = _FAILING_PAUSE_S if is_failing else _BUSY_PAUSE_S
            await asyncio.sleep(pause_s)

    async def _deliver(self, notices: list[Notice], url: str, secret: str) -> list[str]:
        """Gives the cause of each failure."""
        causes = await asyncio.gather(*(self._send(each, url, secret) for each in notices))
        failures = [cause for cause in causes if cause]
        metrics.EVENTS.labels("delivered").inc(len(notices) - len(failures))
        metrics.EVENTS.labels("failed").inc(len(failures))
        waits_s = [
            retry_in_s(notice.age_s) if cause else None
            for notice, cause in zip(notices, causes, strict=True)
        ]
        await self._store.events.note_tries(notices, waits_s)
        return failures

    async def _send(self, notice: Notice, url: str, secret: str) -> str | None:
        try:
            status = (await self._fetch(request_for(notice, url, secret))).status
        except NoResponse as error:
            return str(error) or "no answer"
        except Exception as error:
            return describe(error)
        return None if 200 <= status < 300 else f"it answered {status}"

    def _log_change(self, url: str, cause: str | None) -> None:
        """By its place in the file, since a URL may hold a secret."""
        if url in self._secrets:
            receiver = f"notify[{list(self._secrets).index(url)}]"
            if cause:
                log.warning("events are not being delivered", receiver=receiver, cause=cause)
            else:
                log.info("events are being delivered again", receiver=receiver)
