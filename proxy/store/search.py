"""What a listing is asked for, and what it gives.

Records and the audit trail, a page at a time, through the indexes that claims need anyway.
"""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple
from uuid import UUID

from proxy.core.digests import key_prefix
from proxy.core.records import RecordPolicy
from proxy.core.transitions import DOUBTFUL, State
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.vault import Vault

ANY_NAME = "*"
OPEN = frozenset({State.IN_FLIGHT, State.LAPSED, State.IN_DOUBT})
COMPLETED = frozenset({State.COMPLETED})


class Position(NamedTuple):
    """The last row that a page examined."""

    walk: int  # which of the listing's walks it was on
    at: datetime
    id: bytes


@dataclass(slots=True)
class RecordDetails:
    """A record without its answer."""

    id: bytes
    attempt: str
    attempts: int
    state: State
    key: str
    route: str
    method: str
    path: str
    policy: RecordPolicy | None  # None if they cannot be read
    remembered: dict[str, str] | None  # None if they cannot be opened
    status: int | None
    has_answer: bool
    claimed_at: datetime
    deadline_at: datetime
    is_past_deadline: bool
    lease_until: datetime
    completed_at: datetime | None
    expires_at: datetime | None
    doubt_reason: str | None
    probes: int
    probed_at: datetime | None
    probe_result: str | None
    reopened_at: datetime | None
    late_status: int | None  # the backend's success, if it came too late to be stored

    def __post_init__(self) -> None:
        self.state = State(self.state)

    @property
    def release_needs_force(self) -> bool:
        """As `release_if_doubtful` has it."""
        is_owner_silent = self.state is State.LAPSED or (self.reopened_at and not self.doubt_reason)
        may_be_sent = bool(is_owner_silent) and not self.is_past_deadline
        return self.state in DOUBTFUL and (may_be_sent or self.late_status is not None)


class AuditEntry(NamedTuple):
    at: datetime
    entry: UUID
    record_id: bytes
    attempt: str
    actor: str
    action: str
    key: str
    route: str
    reason: str
    forced: bool


@dataclass(frozen=True)
class SearchQuery:
    """Which records to list. All parts must hold."""

    keys: Sequence[str] = ()
    state: str | None = None  # a public name
    route: str | None = None
    since: datetime | None = None  # of the first claim
    until: datetime | None = None
    attempt: str | None = None
    remembered: tuple[str, str] | None = None  # a name, and a value without its padding

    @property
    def is_search(self) -> bool:
        return bool(self.attempt or self.remembered)

    @property
    def states(self) -> frozenset[State]:
        possible = OPEN if self.is_search else OPEN | COMPLETED
        return frozenset(each for each in possible if self.state in (None, each.public))


SQL = statements.load("listings")

# A filter may match next to nothing. A page then ends early, with a position to go on from.
ROWS_EXAMINED_PER_PAGE = 5000
ROWS_SEARCHED_PER_PAGE = 150_000  # for a remembered value, which has no index and may be sealed

_STRETCH = 1000  # rows at a time; payments may share this event loop
_ID_BYTES = 32
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class _Walk(NamedTuple):
    """One way through the table, and the states of the records that are listed from it."""

    statement: str
    states: frozenset[State]
    start: datetime
    values: Mapping[str, object]


class Search:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault

    async def details(self, ids: Sequence[bytes]) -> list[RecordDetails]:
        """Those that exist and have not expired, in the order given."""
        rows = await self._database.fetch(*SQL["read"](ids=ids)) if ids else []
        found = {row["id"]: RecordDetails(**self._vault.open_row(row)) for row in rows}
        return [found[each] for each in ids if each in found and found[each].state != State.EXPIRED]

    async def list_records(
        self, sought: SearchQuery, *, limit: int, after: Position | None = None
    ) -> tuple[list[RecordDetails], Position | None]:
        """A page, and where the next one starts."""
        ids, end = await self._find_page(sought, limit, after)
        # A record may have changed since the walk passed it.
        states = sought.states
        return [each for each in await self.details(ids) if each.state in states], end

    async def open_records(self, route: str | None) -> AsyncIterator[RecordDetails]:
        """All that are in flight or in doubt, oldest first."""
        walk, position = _walks(SearchQuery())[0], None
        while rows := await self._stretch(walk, _STRETCH, position):
            ids = [row["id"] for row in rows if route in (None, row["route"])]
            for record in await self.details(ids):
                if record.state in OPEN:
                    yield record
            position = Position(0, rows[-1]["at"], rows[-1]["id"])

    async def list_audit(
        self, *, keys: Sequence[str] = (), limit: int, after: Position | None = None
    ) -> tuple[list[AuditEntry], Position | None]:
        """Newest first."""
        at, entry = (after.at, UUID(bytes=after.id)) if after else (_LATEST, UUID(int=0))
        statements = [SQL["audit_of_key"](**_id_range(key)) for key in keys] or [
            SQL["audit"](limit=limit + 1, at=at, entry=entry)
        ]
        rows = [
            AuditEntry(**row) for each in statements for row in await self._database.fetch(*each)
        ]
        rows = sorted((row for row in rows if row[:2] < (at, entry)), reverse=True)
        page = rows[:limit]
        return page, Position(0, page[-1].at, page[-1].entry.bytes) if len(rows) > limit else None

    async def last_decisions(self, ids: Sequence[bytes]) -> dict[tuple[bytes, str], AuditEntry]:
        """By a record's id and attempt: the last release, completion or reopening."""
        rows = await self._database.fetch(*SQL["decisions_on"](ids=ids))
        return {(e.record_id, e.attempt): e for e in sorted(AuditEntry(**row) for row in rows)}

    async def _find_page(
        self, sought: SearchQuery, limit: int, position: Position | None
    ) -> tuple[list[bytes], Position | None]:
        ids: list[bytes] = []
        allowance = ROWS_SEARCHED_PER_PAGE if sought.is_search else ROWS_EXAMINED_PER_PAGE
        for number, walk in enumerate(_walks(sought)):
            listed = walk.states & sought.states
            if not listed or (position and number < position.walk):
                continue
            count = limit + 1  # enough unless a filter bites; one more shows whether a page follows
            while True:
                after = position if position and position.walk == number else None
                rows = await self._stretch(walk, count, after)
                for row in rows:
                    is_match = row["state"] in listed and self._is_sought(row, sought)
                    if allowance == 0 or (is_match and len(ids) == limit):
                        return ids, position
                    if is_match:
                        ids.append(row["id"])
                    position, allowance = Position(number, row["at"], row["id"]), allowance - 1
                if len(rows) < count:
                    break
                count = min(count * 8, _STRETCH, allowance + 1)
        return ids, None

    async def _stretch(self, walk: _Walk, count: int, after: Position | None) -> list[Row]:
        place: dict[str, object] = {"after_id": after.id if after else b""}
        if "key" not in walk.values:
            place["at"] = after.at if after else walk.start
        return await self._database.fetch(*SQL[walk.statement](limit=count, **place, **walk.values))

    def _is_sought(self, row: Row, sought: SearchQuery) -> bool:
        if sought.route not in (None, row["route"]):
            return False
        if not (sought.since or _EARLIEST) <= row["claimed_at"] <= (sought.until or _LATEST):
            return False
        if sought.attempt and sought.attempt != row["attempt"]:
            return False
        if not sought.remembered:
            return True
        name, value = sought.remembered
        values = self._vault.open_remembered(row["id"], row["remembered"]) or {}
        return any(name in (each, ANY_NAME) and values[each].strip() == value for each in values)


def _walks(sought: SearchQuery) -> list[_Walk]:
    if sought.keys:
        return [_Walk("walk_key", OPEN | COMPLETED, _EARLIEST, _id_range(k)) for k in sought.keys]
    text = json.dumps(sought.remembered[1])[1:-1].encode() if sought.remembered else None
    bounds = {"until": sought.until or _LATEST, "attempt": sought.attempt, "text": text}
    return [
        _Walk("walk_open", OPEN, sought.since or _EARLIEST, bounds),
        _Walk("walk_expiring", COMPLETED, _LATEST, {}),
    ]


def _id_range(key: str) -> dict[str, object]:
    prefix = key_prefix(key)
    return {"key": key, "first": prefix, "last": prefix.ljust(_ID_BYTES, b"\xff")}
