"""The queue of events for `notify`. With no receiver, nothing is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from hashlib import sha256

from proxy.config import Settings
from proxy.store import statements
from proxy.store.batcher import MAX_ROWS, Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Unavailable
from proxy.store.vault import Vault

SQL = statements.load("events")

_FOUND_AT_ONCE = 8 * MAX_ROWS
_COMPARED_AT_ONCE = 5000


@dataclass(slots=True)
class Notice:
    """An event on its way to one receiver."""

    record_id: bytes
    event: str
    type: str
    at: datetime
    age_s: float
    attempt: str
    key: str
    route: str
    remembered: dict[str, str] | None  # None if they cannot be opened
    action: str | None
    status: int | None
    actor: str | None
    reason: str | None


class Events:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault

    _wanted: Mapping[str, Sequence[str]] = {}  # each receiver's types of event
    _compared_to = b""

    def address_events(self, settings: Settings) -> None:
        self._wanted = {_receiver(each.url): each.events for each in settings.notify}

    async def announce(self, record_id: bytes) -> None:
        """Queues `doubt.opened`, if the record is in doubt and nobody has yet."""
        if self._wanted:
            await self._announcements.of(record_id).submit(record_id)

    async def try_to_announce(self, record_id: bytes) -> None:
        """For a doubt that has just opened. The watcher makes up for a failure."""
        with suppress(Unavailable):
            await self.announce(record_id)

    async def notice_opened(self) -> bool:
        """Announces the doubts that nobody has. True if there may be more."""
        rows = await self._database.fetch_everywhere(*SQL["unannounced"](limit=_FOUND_AT_ONCE))
        ids = [row["id"] for row in rows]
        for start in range(0, len(ids), MAX_ROWS):
            await self.announce_all(ids[start : start + MAX_ROWS])
        return len(ids) >= _FOUND_AT_ONCE

    async def notice_settled(self) -> bool:
        """Looks at the next stretch of announced doubts, and queues `doubt.settled` for all that
        are known to be over. True if there may be more of those."""
        statement = SQL["compare"](after=self._compared_to, limit=_COMPARED_AT_ONCE)
        stretches = await self._database.fetch_everywhere(*statement)
        over = [record_id for each in stretches for record_id in each["over"] or ()]
        for start in range(0, len(over), MAX_ROWS):
            await self._database.fetch(*SQL["settle_if_over"](ids=over[start : start + MAX_ROWS]))
        ends = [each["last"] for each in stretches if each["examined"] == _COMPARED_AT_ONCE]
        self._compared_to = bytes.fromhex(min(ends, default=""))

        receivers = self.receivers_of("doubt.settled")
        statement = SQL["queue_settled"](limit=_FOUND_AT_ONCE, receivers=receivers)
        counts = await self._database.fetch_everywhere(*statement)
        return any(count >= _FOUND_AT_ONCE for (count,) in counts)

    async def take_notices(self, url: str, limit: int, reserve_s: float) -> list[Notice]:
        """Those longest due. Nobody else gets them for `reserve_s`."""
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
            Notice(**{**row, "remembered": opened(row["record_id"], row["remembered"])})
            for row in await self._database.fetch(*statement)
        ]

    async def note_tries(self, notices: Sequence[Notice], waits_s: Sequence[float | None]) -> None:
        """How long each waits for its next try; None if it was delivered."""
        ids, events = [each.record_id for each in notices], [each.event for each in notices]
        statement = SQL["note_tries"](ids=ids, record_id=ids, event=events, wait_s=waits_s)
        await self._database.fetch(*statement)

    async def count_pending(self) -> int:
        statement = SQL["count_pending"](receivers=list(self._wanted))
        return sum(count for (count,) in await self._database.fetch_everywhere(*statement))

    @cached_property
    def _announcements(self) -> Batchers[bytes, None]:
        return Batchers(self._database, self.announce_all)

    async def announce_all(self, ids: list[bytes]) -> list[None]:
        if self._wanted:
            receivers = self.receivers_of("doubt.opened")
            await self._database.fetch(*SQL["announce"](ids=ids, receivers=receivers))
        return [None] * len(ids)

    def receivers_of(self, event_type: str) -> list[str]:
        return [receiver for receiver, types in self._wanted.items() if event_type in types]


def _receiver(url: str) -> str:
    return sha256(url.encode()).hexdigest()[:16]
