"""Listing records and the audit trail for operators, a page at a time.

No index exists only for listings, since each index slows every payment down. So a listing scans
the indexes that claims and expiry need anyway, and filters the rows here: first the open records by
the time of their claim, then the completed ones by their expiry. A search by key scans a range of
the primary key instead. A page examines a bounded number of rows, so it may come back short or
empty, with a position from which the next page continues.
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

    scan: int  # which of the listing's scans it was on
    at: datetime
    id: bytes


@dataclass(slots=True)
class RecordDetails:
    """A record without its stored response."""

    id: bytes
    attempt: str
    attempts: int
    state: State
    key: str
    route: str
    method: str
    path: str
    policy: RecordPolicy | None  # None if the stored text cannot be parsed
    remembered: dict[str, str] | None  # None if their encryption key is missing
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
    can_reopen: bool  # A probe or an operator completed it, and not the backend.

    def __post_init__(self) -> None:
        self.state = State(self.state)

    @property
    def release_needs_force(self) -> bool:
        """The backend may still get the request, or has already reported a success.

        This must agree with `release_if_doubtful` in sql/decisions.sql.
        """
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

# These bound the work for one page when a filter matches almost nothing. The values are arbitrary.
ROWS_EXAMINED_PER_PAGE = 5000
ROWS_SEARCHED_PER_PAGE = 150_000  # for a remembered value, which has no index and may be sealed

_CHUNK_ROWS = 1000  # Payments may share this event loop, so rows are handled in chunks.
_ID_BYTES = 32
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class _Scan(NamedTuple):
    """A pass over one index, and the states of the records that are listed from it."""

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
        self, query: SearchQuery, *, limit: int, after: Position | None = None
    ) -> tuple[list[RecordDetails], Position | None]:
        """A page, and where the next one starts."""
        ids, end = await self._find_page(query, limit, after)
        # A record may have changed since the scan passed it.
        states = query.states
        return [each for each in await self.details(ids) if each.state in states], end

    async def open_records(self, route: str | None) -> AsyncIterator[RecordDetails]:
        """All that are in flight or in doubt, oldest first."""
        scan, position = _scans(SearchQuery())[0], None
        while rows := await self._fetch_chunk(scan, _CHUNK_ROWS, position):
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
        queries = [SQL["audit_of_key"](**_id_range(key)) for key in keys] or [
            SQL["audit"](limit=limit + 1, at=at, entry=entry)
        ]
        rows = [AuditEntry(**row) for each in queries for row in await self._database.fetch(*each)]
        rows = sorted((row for row in rows if row[:2] < (at, entry)), reverse=True)
        page = rows[:limit]
        return page, Position(0, page[-1].at, page[-1].entry.bytes) if len(rows) > limit else None

    async def last_decisions(self, ids: Sequence[bytes]) -> dict[tuple[bytes, str], AuditEntry]:
        """By a record's id and attempt: the last release, completion or reopening."""
        rows = await self._database.fetch(*SQL["decisions_on"](ids=ids))
        return {(e.record_id, e.attempt): e for e in sorted(AuditEntry(**row) for row in rows)}

    async def _find_page(
        self, query: SearchQuery, limit: int, position: Position | None
    ) -> tuple[list[bytes], Position | None]:
        ids: list[bytes] = []
        rows_left = ROWS_SEARCHED_PER_PAGE if query.is_search else ROWS_EXAMINED_PER_PAGE
        for number, scan in enumerate(_scans(query)):
            listed = scan.states & query.states
            if not listed or (position and number < position.scan):
                continue
            # One extra row shows whether another page follows. If the filters drop rows, the
            # chunks grow.
            count = limit + 1
            while True:
                after = position if position and position.scan == number else None
                rows = await self._fetch_chunk(scan, count, after)
                for row in rows:
                    is_match = row["state"] in listed and self._matches(row, query)
                    if rows_left == 0 or (is_match and len(ids) == limit):
                        return ids, position
                    if is_match:
                        ids.append(row["id"])
                    position, rows_left = Position(number, row["at"], row["id"]), rows_left - 1
                if len(rows) < count:
                    break
                count = min(count * 8, _CHUNK_ROWS, rows_left + 1)
        return ids, None

    async def _fetch_chunk(self, scan: _Scan, count: int, after: Position | None) -> list[Row]:
        start: dict[str, object] = {"after_id": after.id if after else b""}
        if "key" not in scan.values:
            start["at"] = after.at if after else scan.start
        return await self._database.fetch(*SQL[scan.statement](limit=count, **start, **scan.values))

    def _matches(self, row: Row, query: SearchQuery) -> bool:
        if query.route not in (None, row["route"]):
            return False
        if not (query.since or _EARLIEST) <= row["claimed_at"] <= (query.until or _LATEST):
            return False
        if query.attempt and query.attempt != row["attempt"]:
            return False
        if not query.remembered:
            return True
        name, value = query.remembered
        values = self._vault.open_remembered(row["id"], row["remembered"]) or {}
        return any(name in (each, ANY_NAME) and values[each].strip() == value for each in values)


def _scans(query: SearchQuery) -> list[_Scan]:
    if query.keys:
        return [_Scan("scan_key", OPEN | COMPLETED, _EARLIEST, _id_range(k)) for k in query.keys]
    text = json.dumps(query.remembered[1])[1:-1].encode() if query.remembered else None
    bounds = {"until": query.until or _LATEST, "attempt": query.attempt, "text": text}
    return [
        _Scan("scan_open", OPEN, query.since or _EARLIEST, bounds),
        _Scan("scan_expiring", COMPLETED, _LATEST, {}),
    ]


def _id_range(key: str) -> dict[str, object]:
    prefix = key_prefix(key)
    return {"key": key, "first": prefix, "last": prefix.ljust(_ID_BYTES, b"\xff")}
