"""Finding records, and listing them and the audit trail for operators, a page at a time.

Each index slows every payment down, so listings scan the indexes that claims and expiry need
anyway, and filter the rows here: first the open records by the time of their claim, then the
completed ones by their expiry. A page examines a bounded number of rows, so it may come back short
or empty, with a position from which the next page continues.

A key and an attempt each tell how their record's id begins, so the primary key finds them. Only
remembered values have an index of their own. It holds a digest of each, called a token.
"""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from proxy.core.digests import key_prefix
from proxy.core.records import RecordPolicy, id_prefix_in
from proxy.core.transitions import DOUBTFUL, State
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.vault import Vault

ANY_NAME = "*"
OPEN = frozenset({State.IN_FLIGHT, State.LAPSED, State.IN_DOUBT})
COMPLETED = frozenset({State.COMPLETED})

_LAPSED = "the proxy that held the request fell silent before it recorded an answer"
_REOPENED = "its completion was taken back; the audit trail says by whom, and why"
_Item = TypeVar("_Item")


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
    def cause(self) -> str:
        """Why it is in doubt, or last was. It means nothing if the record never has been."""
        return _cause(self.doubt_reason, self.reopened_at)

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
    status: int | None
    reopened_at: datetime | None  # the record's, before this decision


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
    cause: str | None = None  # a part of why it is in doubt, in any letter case

    @property
    def states(self) -> frozenset[State]:
        possible = DOUBTFUL if self.cause else OPEN | COMPLETED
        return frozenset(each for each in possible if self.state in (None, each.public))


@dataclass(frozen=True)
class AuditQuery:
    """Which entries to list. All parts must hold."""

    keys: Sequence[str] = ()
    record_id: bytes | None = None
    since: datetime | None = None
    until: datetime | None = None
    actor: str | None = None
    action: str | None = None
    route: str | None = None

    def matches(self, entry: AuditEntry) -> bool:
        return (
            (not self.keys or entry.key in self.keys)
            and (self.since or _EARLIEST) <= entry.at <= (self.until or _LATEST)
            and self.actor in (None, entry.actor)
            and self.action in (None, entry.action)
            and self.route in (None, entry.route)
        )


SQL = statements.load("listings")

# These bound the work for one page when a filter matches almost nothing. The values are arbitrary.
ROWS_EXAMINED_PER_PAGE = 5000
ROWS_SEARCHED_PER_PAGE = 150_000  # for a remembered value, which older records have no tokens for

_CHUNK_ROWS = 1000  # Payments may share this event loop, so rows are handled in chunks.
_VALUES_PER_LOOKUP = 250  # GIN checks each match against all the tokens that were asked for.
_ID_BYTES = 32
_LAST_UUID = UUID(int=2**128 - 1)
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

    async def find_by_values(self, name: str, values: Collection[str]) -> list[RecordDetails]:
        """The live records, of any route and in any state, that have one of the values.

        `name` is that of a remembered value, `*` for any of them, `key` or `attempt`. Letter case
        counts, except in an attempt, and a remembered value's padding does not. A completed record
        of an earlier release is found only by its key.
        """
        if name == "key":
            prefixes = {key: key_prefix(key) for key in values if "\0" not in key}
            ids = list(await self._find_by_prefixes(prefixes))
        elif name == "attempt":
            ids = await self._find_by_attempts(values)
        else:
            wanted = {value.strip() for value in values}
            found = await self._all_details(await self._find_by_remembered(name, wanted))
            return [each for each in found if _remembers(each.remembered, name, wanted)]
        return await self._all_details(ids)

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
        async for rows in self._all_chunks(_scan_open(SearchQuery(), tokens=None)):
            ids = [row["id"] for row in rows if route in (None, row["route"])]
            for record in await self.details(ids):
                if record.state in OPEN:
                    yield record

    async def list_audit(
        self, query: AuditQuery | None = None, *, limit: int, after: Position | None = None
    ) -> tuple[list[AuditEntry], Position | None]:
        """A page, newest first, and where the next one starts."""
        query = query or AuditQuery()
        start = (after.at, UUID(bytes=after.id)) if after else (query.until or _LATEST, _LAST_UUID)
        is_filtered = query.actor or query.action or query.route
        count = ROWS_EXAMINED_PER_PAGE if is_filtered else limit + 1
        if query.record_id:
            reads = [SQL["audit_of_records"](ids=[query.record_id])]
        elif query.keys:
            reads = [SQL["audit_of_key"](**_id_range(key)) for key in query.keys]
        else:
            since = query.since or _EARLIEST
            reads = [SQL["audit"](limit=count, at=start[0], entry=start[1], since=since)]
        rows = [AuditEntry(**row) for each in reads for row in await self._database.fetch(*each)]
        rows = sorted((row for row in rows if row[:2] < start), reverse=True)
        matches = [row for row in rows if query.matches(row)]
        if len(matches) > limit:
            last = matches[limit - 1]
        elif len(rows) == count:
            last = rows[-1]
        else:
            return matches, None
        return matches[:limit], Position(0, last.at, last.entry.bytes)

    async def last_decisions(
        self, ids: Sequence[bytes], actions: Collection[str] = ("release", "complete", "reopen")
    ) -> dict[tuple[bytes, str], AuditEntry]:
        """By a record's id and attempt: the last entry with one of the actions."""
        rows = await self._database.fetch(*SQL["audit_of_records"](ids=ids)) if ids else []
        entries = sorted(AuditEntry(**row) for row in rows if row["action"] in actions)
        return {(each.record_id, each.attempt): each for each in entries}

    async def count_late_successes(self, within_s: float, timeout_s: float) -> int:
        statement = SQL["count_late_successes"](within_s=within_s)
        rows = await self._database.fetch_everywhere(*statement, timeout_s=timeout_s)
        return sum(count for (count,) in rows)

    async def _all_details(self, ids: Sequence[bytes]) -> list[RecordDetails]:
        chunks = _in_chunks(list(dict.fromkeys(ids)))
        return [record for chunk in chunks for record in await self.details(chunk)]

    async def _find_by_prefixes(self, prefixes: Mapping[str, bytes]) -> dict[bytes, str]:
        """Takes keys or attempts, each with how its id begins. Gives each id with its value."""
        found: dict[bytes, str] = {}
        for values in _in_chunks(list(prefixes)):
            first = [prefixes[value] for value in values]
            last = [_last_id_with(prefix) for prefix in first]
            statement = SQL["find_by_id_ranges"](value=values, first=first, last=last)
            rows = await self._database.fetch_everywhere(*statement, needs_all=True)
            found |= {row["id"]: row["value"] for row in rows}
        return found

    async def _find_by_attempts(self, values: Collection[str]) -> list[bytes]:
        attempts = set()
        for value in values:
            with suppress(ValueError):  # A text that is no UUID is nobody's attempt.
                attempts.add(UUID(value.strip()))
        by_prefix = await self._find_by_prefixes({str(a): id_prefix_in(a) for a in attempts})
        # The rest may be from an earlier release, whose attempts say nothing about their record.
        rest = list({str(each) for each in attempts} - set(by_prefix.values()))
        statement = SQL["find_open_by_attempts"](attempts=rest)
        rows = await self._database.fetch_everywhere(*statement, needs_all=True) if rest else []
        ids = [*by_prefix, *(row["id"] for row in rows)]
        return [each.id for each in await self._all_details(ids) if UUID(each.attempt) in attempts]

    async def _find_by_remembered(self, name: str, values: set[str]) -> list[bytes]:
        """A token says nothing of the value's name, so some may have it under another."""
        ids: list[bytes] = []
        async for rows in self._all_chunks(_scan_without_tokens(SearchQuery())):
            ids += [row["id"] for row in rows if self._row_remembers(row, name, values)]
        for chunk in _in_chunks(list(values), _VALUES_PER_LOOKUP):
            tokens = [token for value in chunk for token in self._vault.tokens_like(value)]
            statement = SQL["find_by_tokens"](tokens=tokens)
            rows = await self._database.fetch_everywhere(*statement, needs_all=True)
            ids += [row["id"] for row in rows]
        return ids

    async def _scans(self, query: SearchQuery) -> list[_Scan]:
        if query.attempt:
            return [
                _scan_key(record.key, first=record.id[:-1], last=record.id)
                for record in await self.find_by_values("attempt", [query.attempt])
                if not query.keys or record.key in query.keys
            ]
        if query.keys:
            return [_scan_key(**_id_range(key)) for key in query.keys]
        if not query.remembered:
            return [_scan_open(query, tokens=None), _Scan("scan_expiring", COMPLETED, _LATEST, {})]
        tokens = self._vault.tokens_like(query.remembered[1])
        if State.COMPLETED not in query.states:
            # The index would first read every completed record that shares the value.
            return [_scan_open(query, tokens)]
        values = {"tokens": tokens, "until": query.until or _LATEST}
        by_index = _Scan("scan_tokens", OPEN | COMPLETED, query.since or _EARLIEST, values)
        return [_scan_without_tokens(query), by_index]

    async def _all_chunks(self, scan: _Scan) -> AsyncIterator[list[Row]]:
        position = None
        while rows := await self._fetch_chunk(scan, _CHUNK_ROWS, position):
            yield rows
            position = Position(0, rows[-1]["at"], rows[-1]["id"])

    async def _find_page(
        self, query: SearchQuery, limit: int, position: Position | None
    ) -> tuple[list[bytes], Position | None]:
        ids: list[bytes] = []
        rows_left = ROWS_SEARCHED_PER_PAGE if query.remembered else ROWS_EXAMINED_PER_PAGE
        for number, scan in enumerate(await self._scans(query)):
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
        if query.cause:
            cause = _cause(row["doubt_reason"], row["reopened_at"])
            if query.cause.casefold() not in cause.casefold():
                return False
        if not query.remembered:
            return True
        name, value = query.remembered
        return self._row_remembers(row, name, {value})

    def _row_remembers(self, row: Row, name: str, values: set[str]) -> bool:
        return _remembers(self._vault.open_remembered(row["id"], row["remembered"]), name, values)


def _remembers(remembered: dict[str, str] | None, name: str, values: set[str]) -> bool:
    items = (remembered or {}).items()
    return any(name in (each, ANY_NAME) and value.strip() in values for each, value in items)


def _cause(doubt_reason: str | None, reopened_at: datetime | None) -> str:
    return _REOPENED if reopened_at else doubt_reason or _LAPSED


def _scan_open(query: SearchQuery, tokens: list[str] | None) -> _Scan:
    values = {"until": query.until or _LATEST, "tokens": tokens}
    return _Scan("scan_open", OPEN, query.since or _EARLIEST, values)


def _scan_without_tokens(query: SearchQuery) -> _Scan:
    values = {"until": query.until or _LATEST}
    return _Scan("scan_without_tokens", OPEN, query.since or _EARLIEST, values)


def _scan_key(key: str, first: bytes, last: bytes) -> _Scan:
    values = {"key": key, "first": first, "last": last}
    return _Scan("scan_key", OPEN | COMPLETED, _EARLIEST, values)


def _id_range(key: str) -> dict[str, Any]:
    prefix = key_prefix(key)
    return {"key": key, "first": prefix, "last": _last_id_with(prefix)}


def _last_id_with(prefix: bytes) -> bytes:
    return prefix.ljust(_ID_BYTES, b"\xff")


def _in_chunks(items: list[_Item], size: int = _CHUNK_ROWS) -> Iterator[list[_Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
