"""Deleting what has outlived its use: expired records, old audit entries and old events.

This only frees space. A record expires at its time whether or not it has been deleted.
"""

from typing import Literal

from proxy.background import Job
from proxy.config.settings import Retention as RetentionSettings
from proxy.core.records import NEVER_S
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

SQL = statements.load("retention")

BATCH_ROWS = 500  # Arbitrary. One statement should hold its locks for a few milliseconds.
GIVE_UP_AFTER_S = 7 * 86400.0  # An undelivered event is kept for a week, which is arbitrary.


class Retention:
    def __init__(self, database: Nodes) -> None:
        self._database = database
        self.apply(RetentionSettings.model_validate({}))

    def apply(self, settings: RetentionSettings) -> None:
        self._audit_s, self._events_s = settings.audit, settings.events
        self._has_warned = False

    def jobs(self) -> list[Job]:
        return [Job(self._sweep_records, every_s=1), Job(self._prune_audit_and_events, every_s=5)]

    async def sweep(self, limit: int) -> int:
        counts = await self._database.fetch_everywhere(*SQL["sweep_expired"](limit=limit))
        await self._database.fetch_everywhere(*SQL["sweep_shadow_doubts"](limit=limit))
        return sum(count for (count,) in counts)

    async def drop(self, what: Literal["audit", "delivered", "undelivered"], age_s: float) -> int:
        """Deletes a batch of audit entries or events that are older than this."""
        statement = SQL[f"drop_{what}"](age_s=age_s, limit=BATCH_ROWS)
        return sum(count for (count,) in await self._database.fetch_everywhere(*statement))

    async def _sweep_records(self) -> bool:
        metrics.SWEPT.inc(swept := await self.sweep(BATCH_ROWS))
        return swept >= BATCH_ROWS

    async def _prune_audit_and_events(self) -> bool:
        if lost := await self.drop("undelivered", GIVE_UP_AFTER_S):
            metrics.EVENTS.labels("dropped").inc(lost)
            log.error("gave up on events that were not delivered in a week", events=lost)
        counts = [lost]
        if self._events_s < NEVER_S:
            counts.append(await self.drop("delivered", self._events_s))
        if self._audit_s < NEVER_S and await self._may_drop_audit():
            counts.append(await self.drop("audit", self._audit_s))
        return max(counts) >= BATCH_ROWS

    async def _may_drop_audit(self) -> bool:
        [[is_granted]] = await self._database.fetch(*SQL["may_drop_audit"]())
        if not is_granted and not self._has_warned:
            self._has_warned = True
            fix = "GRANT DELETE ON idempotency_audit to the proxy's role."
            log.warning("retention.audit has no effect, since the role may not delete", cure=fix)
        return bool(is_granted)
