"""The statements behind probes, and the scans for doubt that the proxies take turns to run.

No index leads to the doubts that are due, because every payment would pay to maintain it. They are
found by scanning the open records instead. `run_scan` keeps that affordable: however many proxies
there are, one runs each scan, and the more rows it reads, the longer they all wait for the next.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from math import ceil
from typing import NamedTuple

from proxy.core.records import RecordPolicy
from proxy.store import statements
from proxy.store.batcher import Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.vault import Vault

SQL = statements.load("doubts")

# How many of the newest open records the frequent scans read. It is arbitrary, but well above the
# number that are usually in flight. A doubt that is older is found by the next full scan.
NEWEST = 1000
BATCH_SIZE = 50  # About a quarter of a second of one worker's probes.

# Each scan averages at most this. It is meant to be a few percent of what one core can read.
_ROWS_PER_S = 20_000
_MANY_DOUBTS = 20_000  # Arbitrary. Fewer are cheap enough to count exactly each time.
_MAX_PAUSE_S = 300.0  # The longest back-off of a probe.
_SCAN_RESERVED_S = 5.0  # Arbitrary. If a proxy dies in a scan, another starts it after this.
# A proxy that finds a scan taken asks less often, so the one that ran it tends to keep it.
_STANDBY_S = 2.0
# A busy event loop fires a timer up to a millisecond early. Without this margin, the proxy that ran
# a scan would come back before it is due, and stand by while nobody runs it.
_TIMER_MARGIN_S = 0.01
_WALK_ROWS = 10_000  # Arbitrary. A page of this size is read well within a statement's timeout.


@dataclass(slots=True)
class RecordValues:
    """What a record keeps of its request, by which a probe or a report can find its payment."""

    id: bytes
    attempt: str
    attempts: int
    key: str
    method: str
    path: str
    remembered: dict[str, str] | None  # None if they cannot be decrypted

    def placeholders(self) -> dict[str, str]:
        return {**(self.remembered or {}), "key": self.key, "attempt": self.attempt}


@dataclass(slots=True)
class ProbedRecord(RecordValues):
    origin: str | None  # as stored; None in a record of release 1


@dataclass(slots=True)
class Doubt(ProbedRecord):
    policy: RecordPolicy | None  # None if it cannot be read
    past_deadline_s: float  # by the database's clock, before the probe is sent
    claimed_at: datetime
    late_status: int | None
    request_digest: bytes | None  # as stored


@dataclass(slots=True)
class Paid(ProbedRecord):
    """A record that was completed as a success."""

    owner: bytes | None
    age_s: float
    was_in_doubt: bool


class Due(NamedTuple):
    """A doubt that is due for a probe. These sort in the order in which to probe them."""

    was_probed: bool
    place: int
    id: bytes
    method: str
    path: str


class Scan(NamedTuple):
    wait_s: float  # before this proxy calls `run_scan` again
    rows_read: int  # by the last run, on whichever proxy


_Note = tuple[bytes, str, str, float]  # a record's id and attempt, a result, and the next wait


class Doubts:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault
        self._notes = Batchers(database, self._write_notes)
        self._shards, self._last_count = 1, 0

    async def count(self, timeout_s: float | None = None) -> tuple[int, float]:
        """How many records are in doubt, and for how many seconds the oldest has been.

        Every proxy is asked for this whenever its metrics are read. So once there are many doubts
        the proxies share one count, which may be some seconds old.
        """
        if is_shared := self._last_count >= _MANY_DOUBTS:
            is_ours, count, oldest_s = await self._start_scan("count", timeout_s)
            if not is_ours and count >= _MANY_DOUBTS:
                return count, oldest_s
        rows = await self._database.fetch_everywhere(*SQL["count"](), timeout_s=timeout_s)
        self._last_count = sum(row[0] for row in rows)
        oldest_s = max((row[1] for row in rows), default=0.0)
        if is_shared:
            await self._finish_scan("count", self._last_count, 0, oldest_s, timeout_s)
        return self._last_count, oldest_s

    async def run_scan(self, name: str, scan: Callable[[], Awaitable[int]], every_s: float) -> Scan:
        """Calls `scan`, unless a proxy has just done so. It returns how many rows it read."""
        is_ours, rows_read, _ = await self._start_scan(name)
        if not is_ours:
            return Scan(_STANDBY_S, rows_read)
        rows_read = await scan()
        pause_s = await self._finish_scan(name, rows_read, every_s, oldest_s=0)
        return Scan(pause_s + _TIMER_MARGIN_S, rows_read)

    async def find_due(
        self, limit: int, newest: int | None = None, upstream: str = ""
    ) -> tuple[list[Due], int]:
        """The doubts to probe, and how many rows were read. See `due` in sql/doubts.sql."""
        # On Citus the limits apply to each shard, and each shard gives one row.
        statement = SQL["due"](
            limit=ceil(limit / self._shards),
            newest=newest and ceil(newest / self._shards),
            upstream=upstream,
        )
        rows = await self._database.fetch_everywhere(*statement)
        self._shards = len(rows) or 1
        due = sorted(Due(*each) for row in rows for each in row["due"] or ())
        return due, sum(row["rows_read"] for row in rows)

    async def replace_queues(self, queues: Mapping[str, Sequence[bytes]]) -> None:
        """Offers these records, by the name of their queue, to every proxy."""
        statement = SQL["replace_queues"](
            queues=list(queues),
            queue=[name for name, ids in queues.items() for _ in ids],
            place=[at // BATCH_SIZE for ids in queues.values() for at in range(len(ids))],
            record=[each for ids in queues.values() for each in ids],
        )
        await self._database.fetch(*statement)

    async def take_batches(self, queues: list[str]) -> dict[str, list[bytes]]:
        """Removes the next batch from each of these queues that has one."""
        rows = await self._database.fetch(*SQL["take_batches"](queues=queues))
        return {row["queue"]: row["records"] for row in rows}

    async def take_doubts(
        self, ids: list[bytes], *, at_once: bool, pause_s: float, reserve_s: float
    ) -> list[Doubt]:
        """Reserves those of the records that are in doubt and that no other proxy is probing."""
        statement = SQL["take_for_probe_if_doubtful"](
            ids=ids, at_once=at_once, pause_s=pause_s, reserve_s=reserve_s
        )
        rows = await self._database.fetch(*statement) if ids else []
        return [Doubt(**self._vault.open_row(row)) for row in rows]

    async def rivals_of(self, doubt: Doubt) -> list[bool]:
        """For each record that has a better claim to this doubt's payment, whether it is completed.

        They are records of the same request under another credential of the same account.
        """
        if doubt.request_digest is None or doubt.late_status is not None:
            return []
        statement = SQL["rivals"](
            request_digest=doubt.request_digest, own_id=doubt.id, claimed_at=doubt.claimed_at
        )
        return [row[0] for row in await self._database.fetch_everywhere(*statement, needs_all=True)]

    async def note_probe(self, doubt: Doubt, result: str, again_in_s: float) -> None:
        await self._notes.of(doubt.id).submit((doubt.id, doubt.attempt, result, again_in_s))

    async def walk_paid(
        self, before: datetime | float, but: Collection[str], limit: int, status: int
    ) -> tuple[list[Paid], datetime | None]:
        """Reads the `limit` records that expire last before a time, or within some seconds.

        Returns those that are paid and whose route is not in `but`, and where the next page starts.
        A redirect counts as paid only if it is the `status` that the route's probe stores.
        """
        statement = SQL["walk_paid"](
            before=before if isinstance(before, datetime) else None,
            before_s=None if isinstance(before, datetime) else before,
            other_routes=list(but),
            redirect=status if 300 <= status < 400 else None,
            limit=limit,
        )
        rows = await self._database.fetch_everywhere(*statement)
        paid = {row["id"]: self._paid(row) for row in rows if row["is_wanted"]}
        ends = [row["expires_at"] for row in rows if row["is_end"]]
        return list(paid.values()), max(ends, default=None)

    async def completed_without_index(self) -> AsyncIterator[tuple[str, dict[str, str] | None]]:
        """The route and remembered values of each live record that an earlier release completed.

        No index has their values, so this reads every completed record. The values are None if they
        cannot be decrypted. On Citus a record may come more than once.
        """
        before: datetime | None = datetime.max.replace(tzinfo=UTC)
        while before:
            statement = SQL["walk_unindexed"](before=before, limit=_WALK_ROWS)
            pages = await self._database.fetch_everywhere(*statement, needs_all=True)
            for page in pages:
                for record_id, route, remembered in page["records"] or ():
                    yield route, self._vault.open_remembered(record_id, remembered)
            before = max((page["end_at"] for page in pages if page["is_full"]), default=None)

    async def _start_scan(self, name: str, timeout_s: float | None = None) -> Row:
        statement = SQL["start_scan"](name=name, reserve_s=_SCAN_RESERVED_S)
        return (await self._database.fetch(*statement, timeout_s=timeout_s))[0]

    async def _finish_scan(
        self, name: str, rows: int, every_s: float, oldest_s: float, timeout_s: float | None = None
    ) -> float:
        pause_s = min(max(every_s, rows / _ROWS_PER_S), _MAX_PAUSE_S)
        statement = SQL["finish_scan"](
            name=name, pause_s=pause_s, rows_read=rows, oldest_s=oldest_s
        )
        await self._database.fetch(*statement, timeout_s=timeout_s)
        return pause_s

    def _paid(self, row: Row) -> Paid:
        columns = {field.name: row[field.name] for field in fields(Paid)}
        columns["remembered"] = self._vault.open_remembered(row["id"], row["remembered"])
        return Paid(**columns)

    async def _write_notes(self, notes: list[_Note]) -> list[None]:
        ids, attempts, results, waits_s = map(list, zip(*notes, strict=True))
        statement = SQL["note_probes"](
            ids=ids, record_id=ids, attempt=attempts, result=results, again_in_s=waits_s
        )
        await self._database.fetch(*statement)
        return [None] * len(notes)
