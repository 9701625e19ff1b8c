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
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from proxy.core.digests import key_prefix
from proxy.core.records import RecordPolicy, id_prefix_in
from proxy.core.transitions import DOUBTFUL, State
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.doubts import RecordValues
from proxy.store.vault import Vault

SQL = statements.load("listings")

ANY_NAME = "*"
OPEN = frozenset({State.IN_FLIGHT, *DOUBTFUL})
LIVE = OPEN | {State.COMPLETED}

# These bound the work for one page when a filter matches almost nothing. The values are arbitrary.
ROWS_EXAMINED_PER_PAGE = 5000
ROWS_SEARCHED_PER_PAGE = 150_000  # for a remembered value, which older records have no tokens for

_CHUNK_ROWS = 1000  # Payments may share this event loop, so rows are handled in chunks.
_VALUES_PER_LOOKUP = 250  # GIN checks each match against all the tokens that were asked for.
_ID_BYTES = 32
_LAST_UUID = UUID(int=2**128 - 1)
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_LAPSED = "the proxy that held the request fell silent before it recorded an answer"
_REOPENED = "its completion was taken back; the audit trail says by whom, and why"
_Item = TypeVar("_Item")


class Position(NamedTuple):
    """The last row that a page of records examined."""

    scan: int  # which of the listing's scans it was on
    at: datetime
    id: bytes


class AuditPosition(NamedTuple):
    """The last entry that a page of the audit trail examined."""

    at: datetime
    entry: UUID


@dataclass(slots=True)
class RecordDetails(RecordValues):
    """A record without its stored response."""

    state: State
    route: str
    policy: RecordPolicy | None  # None if the stored text cannot be parsed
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


@dataclass(frozen=True, kw_only=True)
class _Query:
    """What to list. All parts must hold."""

    keys: Sequence[str] = ()  # any of them
    route: str | None = None
    since: datetime = _EARLIEST  # of a record's first claim, or of an entry
    until: datetime = _LATEST

    def includes(self, route: str, time: datetime) -> bool:
        return self.route in (None, route) and self.since <= time <= self.until


@dataclass(frozen=True)
class SearchQuery(_Query):
    state: str | None = None  # a public name
    attempt: str | None = None
    remembered: tuple[str, str] | None = None  # a name, and a value without its padding
    cause: str | None = None  # a part of why it is in doubt, in any letter case

    @property
    def states(self) -> set[State]:
        possible = DOUBTFUL if self.cause else LIVE
        return {each for each in possible if self.state in (None, each.public)}


@dataclass(frozen=True)
class AuditQuery(_Query):
    record_id: bytes | None = None
    actor: str | None = None
    action: str | None = None

    def matches(self, entry: AuditEntry) -> bool:
        return (
            self.includes(entry.route, entry.at)
            and (not self.keys or entry.key in self.keys)
            and self.actor in (None, entry.actor)
            and self.action in (None, entry.action)
        )


class _Scan:
    """A pass over one index from the time `start`. It lists the records that are in `states`."""

    def __init__(self, name: str, states: Collection[State], start: datetime, **values: Any):
        self.statement = partial(SQL[name], **values)
        self.states, self.start = states, start


class Search:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault

    async def details(self, ids: Sequence[bytes]) -> list[RecordDetails]:
        """Those that exist and have not expired, once each, in the order given."""
        found = {}
        for chunk in _in_chunks(ids):
            for row in await self._database.fetch(*SQL["read"](ids=chunk)):
                if row["state"] in LIVE:
                    found[row["id"]] = RecordDetails(**self._vault.open_row(row))
        return [found[each] for each in dict.fromkeys(ids) if each in found]

    async def find_by_values(self, name: str, values: Collection[str]) -> list[RecordDetails]:
        """The live records, of any route and in any state, that have one of the values.

        `name` is that of a remembered value, `*` for any of them, `key` or `attempt`. Letter case
        counts, except in an attempt, and a remembered value's padding does not. A completed record
        of an earlier release is found only by its key.
        """
        if name == "attempt":
            return await self._find_by_attempts(values)
        if name == "key":
            prefixes = {key: key_prefix(key) for key in values if "\0" not in key}
            return await self.details(list(await self._find_by_prefixes(prefixes)))
        return await self._find_by_remembered(name, {value.strip() for value in values})

    async def list_records(
        self, query: SearchQuery, *, limit: int, after: Position | None = None
    ) -> tuple[list[RecordDetails], Position | None]:
        """A page, and where the next one starts."""
        ids, end = await self._find_page(query, limit, after)
        states = query.states  # A record may have changed since the scan passed it.
        return [each for each in await self.details(ids) if each.state in states], end

    async def open_records(self, route: str | None) -> AsyncIterator[RecordDetails]:
        """All that are in flight or in doubt, oldest first."""
        rows = self._rows(_Scan("scan_open", OPEN, _EARLIEST, until=_LATEST, tokens=None))
        ids = [row["id"] async for row in rows if route in (None, row["route"])]
        for record in await self.details(ids):
            if record.state in OPEN:
                yield record

    async def list_audit(
        self, query: AuditQuery, *, limit: int, after: AuditPosition | None = None
    ) -> tuple[list[AuditEntry], AuditPosition | None]:
        """A page, newest first, and where the next one starts."""
        start = after or AuditPosition(query.until, _LAST_UUID)
        is_filtered = query.actor or query.action or query.route
        count = ROWS_EXAMINED_PER_PAGE if is_filtered else limit + 1
        if query.record_id:
            reads = [SQL["audit_of_records"](ids=[query.record_id])]
        elif query.keys:
            reads = [SQL["audit_of_key"](key=key, **_id_range(key)) for key in query.keys]
        else:
            reads = [SQL["audit"](limit=count, at=start.at, entry=start.entry, since=query.since)]
        rows = [AuditEntry(**row) for each in reads for row in await self._database.fetch(*each)]
        rows = sorted((row for row in rows if (row.at, row.entry) < start), reverse=True)
        matches = [row for row in rows if query.matches(row)]
        if len(matches) <= limit and len(rows) != count:
            return matches, None
        last = matches[limit - 1] if len(matches) > limit else rows[-1]
        return matches[:limit], AuditPosition(last.at, last.entry)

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

    async def _find(self, statement: str, **values: Any) -> list[Row]:
        """On Citus this fails unless every node responds, as a missed record would mislead."""
        return await self._database.fetch_everywhere(*SQL[statement](**values), needs_all=True)

    async def _find_by_prefixes(self, prefixes: Mapping[str, bytes]) -> dict[bytes, str]:
        """Takes keys or attempts, each with how its id begins. Gives each id with its value."""
        found: dict[bytes, str] = {}
        for values in _in_chunks(prefixes):
            first = [prefixes[value] for value in values]
            last = [_last_id_with(prefix) for prefix in first]
            rows = await self._find("find_by_id_ranges", value=values, first=first, last=last)
            found |= {row["id"]: row["value"] for row in rows}
        return found

    async def _find_by_attempts(self, values: Collection[str]) -> list[RecordDetails]:
        prefixes = {}
        for value in values:
            with suppress(ValueError):  # A text that is no UUID is nobody's attempt.
                attempt = UUID(value.strip())
                prefixes[str(attempt)] = id_prefix_in(attempt)
        found = await self._find_by_prefixes(prefixes)
        ids = list(found)
        # The rest may be from an earlier release, whose attempts say nothing about their record.
        if rest := list(prefixes.keys() - found.values()):
            ids += [row["id"] for row in await self._find("find_open_by_attempts", attempts=rest)]
        return [each for each in await self.details(ids) if each.attempt in prefixes]

    async def _find_by_remembered(self, name: str, values: set[str]) -> list[RecordDetails]:
        rows = self._rows(_Scan("scan_without_tokens", OPEN, _EARLIEST, until=_LATEST))
        ids = [row["id"] async for row in rows if self._row_remembers(row, name, values)]
        for chunk in _in_chunks(values, _VALUES_PER_LOOKUP):
            tokens = [token for value in chunk for token in self._vault.tokens_like(value)]
            ids += [row["id"] for row in await self._find("find_by_tokens", tokens=tokens)]
        # A token says nothing of the value's name, so some may have it under another.
        records = await self.details(ids)
        return [each for each in records if _remembers(each.remembered, name, values)]

    async def _scans(self, query: SearchQuery) -> list[_Scan]:
        """The indexes to read for a listing, in order."""
        since, until = query.since, query.until
        by_key = partial(_Scan, "scan_key", LIVE, since)
        if query.attempt:
            return [
                by_key(key=record.key, first=record.id[:-1], last=record.id)
                for record in await self._find_by_attempts([query.attempt])
                if not query.keys or record.key in query.keys
            ]
        if query.keys:
            return [by_key(key=key, **_id_range(key)) for key in query.keys]
        tokens = self._vault.tokens_like(query.remembered[1]) if query.remembered else None
        # The index of tokens reads every completed record with the value, so it is used only if
        # those are wanted.
        if tokens and State.COMPLETED in query.states:
            without_tokens = _Scan("scan_without_tokens", OPEN, since, until=until)
            return [without_tokens, _Scan("scan_tokens", LIVE, since, until=until, tokens=tokens)]
        still_open = _Scan("scan_open", OPEN, since, until=until, tokens=tokens)
        return [still_open, _Scan("scan_expiring", [State.COMPLETED], _LATEST)]

    async def _find_page(
        self, query: SearchQuery, limit: int, position: Position | None
    ) -> tuple[list[bytes], Position | None]:
        ids: list[bytes] = []
        rows_left = ROWS_SEARCHED_PER_PAGE if query.remembered else ROWS_EXAMINED_PER_PAGE
        for number, scan in enumerate(await self._scans(query)):
            listed = query.states.intersection(scan.states)
            if not listed or (position and number < position.scan):
                continue
            after = position if position and position.scan == number else None
            # One extra row shows whether another page follows.
            async for row in self._rows(scan, after, count=limit + 1, at_most=rows_left + 1):
                is_match = row["state"] in listed and self._matches(row, query)
                if rows_left == 0 or (is_match and len(ids) == limit):
                    return ids, position
                if is_match:
                    ids.append(row["id"])
                position, rows_left = Position(number, row["at"], row["id"]), rows_left - 1
        return ids, None

    async def _rows(
        self, scan: _Scan, after: Position | None = None, count: int = 100, at_most: float = inf
    ) -> AsyncIterator[Row]:
        """Fetches `count` rows, and then larger chunks for as long as the caller reads on."""
        at, last_id = (after.at, after.id) if after else (scan.start, b"")
        while count > 0:
            rows = await self._database.fetch(*scan.statement(limit=count, at=at, after_id=last_id))
            for row in rows:
                yield row
            if len(rows) < count:
                return
            at, last_id = rows[-1]["at"], rows[-1]["id"]
            at_most -= count
            count = int(min(count * 8, _CHUNK_ROWS, at_most))

    def _matches(self, row: Row, query: SearchQuery) -> bool:
        if not query.includes(row["route"], row["claimed_at"]):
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


def _id_range(key: str) -> dict[str, bytes]:
    return {"first": key_prefix(key), "last": _last_id_with(key_prefix(key))}


def _last_id_with(prefix: bytes) -> bytes:
    return prefix.ljust(_ID_BYTES, b"\xff")


def _in_chunks(items: Collection[_Item], size: int = _CHUNK_ROWS) -> Iterator[list[_Item]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))
