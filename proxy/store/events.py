"""Counting each new doubt, and the queue of events for `notify`, which needs a receiver."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from proxy.config import Settings
from proxy.store import statements
from proxy.store.batcher import MAX_ROWS, Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Unavailable
from proxy.store.doubts import NEWEST
from proxy.store.vault import Vault
from proxy.telemetry import metrics

SQL = statements.load("events")

# Both are arbitrary. They keep each statement far shorter than the database timeout.
_QUEUED_AT_ONCE = 5000
_COMPARED_AT_ONCE = 5000
_ROWS_PER_LOOKUP = 4  # Finding a record by its id costs about as much as scanning this many.


@dataclass(slots=True)
class QueuedEvent:
    """An event on its way to one receiver."""

    record_id: bytes
    event: str
    type: str
    at: datetime
    age_s: float
    attempt: str
    key: str
    route: str
    remembered: dict[str, str] | None  # None if they cannot be decrypted
    action: str | None
    status: int | None
    actor: str | None
    reason: str | None


class Events:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault
        self._wanted: Mapping[str, Sequence[str]] = {}  # each receiver's types of event
        self._announcements = Batchers(database, self.announce_all)
        self._compared_to = b""

    def address_events(self, settings: Settings) -> None:
        self._wanted = {_receiver(each.url): each.events for each in settings.notify}

    async def announce(self, record_id: bytes) -> None:
        """Counts the record's doubt and queues `doubt.opened`, unless somebody already has."""
        await self._announcements.of(record_id).submit(record_id)

    async def try_to_announce(self, record_id: bytes) -> None:
        """For a doubt that has just opened. The next scan makes up for a failure."""
        with suppress(Unavailable):
            await self.announce(record_id)

    async def find_opened(self, newest: int | None = None) -> int:
        """Announces new doubts among the `newest` open records, or all. Returns the rows read."""
        statement = SQL["unannounced"](
            newest=newest, limit=_QUEUED_AT_ONCE, has_receivers=bool(self._wanted)
        )
        rows = await self._database.fetch_everywhere(*statement)
        ids = [record_id for row in rows for record_id in row["found"] or ()]
        for start in range(0, len(ids), MAX_ROWS):
            await self.announce_all(ids[start : start + MAX_ROWS])
        return sum(row["rows_read"] for row in rows)

    async def find_settled(self) -> int:
        """Checks the next page of announced doubts, and queues `doubt.settled` for all that are
        known to be over. Returns the cost, in rows read."""
        statement = SQL["compare"](after=self._compared_to, limit=_COMPARED_AT_ONCE)
        pages = await self._database.fetch_everywhere(*statement)
        over = [record_id for each in pages for record_id in each["over"] or ()]
        for start in range(0, len(over), MAX_ROWS):
            await self._database.fetch(*SQL["settle_if_over"](ids=over[start : start + MAX_ROWS]))
        ends = [each["last"] for each in pages if each["examined"] == _COMPARED_AT_ONCE]
        self._compared_to = bytes.fromhex(min(ends, default=""))

        receivers = self.receivers_of("doubt.settled")
        statement = SQL["queue_settled"](limit=_QUEUED_AT_ONCE, receivers=receivers)
        await self._database.fetch_everywhere(*statement)
        return _ROWS_PER_LOOKUP * sum(each["examined"] for each in pages)

    async def find_recent(self) -> int:
        return await self.find_opened(NEWEST) + await self.find_settled()

    async def take_events(self, url: str, limit: int, reserve_s: float) -> list[QueuedEvent]:
        """The events that have been due longest. No other proxy gets them for `reserve_s`."""
        statement = SQL["due"](receiver=_receiver(url), limit=limit)
        due = await self._database.fetch_everywhere(*statement)
        if not (due := sorted(due, key=lambda row: row["due_at"])[:limit]):
            return []
        statement = SQL["take"](
            ids=[row["record_id"] for row in due],
            events=[str(row["event"]) for row in due],
            reserve_s=reserve_s,
        )
        opened = self._vault.open_remembered
        return [
            QueuedEvent(**{**row, "remembered": opened(row["record_id"], row["remembered"])})
            for row in await self._database.fetch(*statement)
        ]

    async def note_tries(
        self, events: Sequence[QueuedEvent], waits_s: Sequence[float | None]
    ) -> None:
        """Stores how long each event waits for its next try, or None if it was delivered."""
        ids, uuids = [each.record_id for each in events], [each.event for each in events]
        statement = SQL["note_tries"](ids=ids, record_id=ids, event=uuids, wait_s=waits_s)
        await self._database.fetch(*statement)

    @property
    def receivers(self) -> list[str]:
        return sorted(self._wanted)

    async def count_pending(self) -> int:
        statement = SQL["count_pending"](receivers=self.receivers)
        return sum(count for (count,) in await self._database.fetch_everywhere(*statement))

    async def announce_all(self, ids: list[bytes]) -> list[None]:
        for (route,) in await self._database.fetch(*SQL["mark_counted"](ids=ids)):
            metrics.DOUBTS_OPENED.labels(route).inc()
        await self.queue_opened(ids)
        return [None] * len(ids)

    async def queue_opened(self, ids: list[bytes]) -> None:
        """Leaves the counting to a proxy's next scan, since a command has no metrics to add to."""
        if self._wanted:
            receivers = self.receivers_of("doubt.opened")
            await self._database.fetch(*SQL["announce"](ids=ids, receivers=receivers))

    def receivers_of(self, event_type: str) -> list[str]:
        return [receiver for receiver, types in self._wanted.items() if event_type in types]


def _receiver(url: str) -> str:
    return sha256(url.encode()).hexdigest()[:16]
