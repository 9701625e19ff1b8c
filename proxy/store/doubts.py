"""Records in doubt: how many there are, whose turn it is to probe them, and their controls."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from proxy.core.records import RecordPolicy
from proxy.store import statements
from proxy.store.batcher import Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.vault import Vault

SQL = statements.load("doubts")


@dataclass(slots=True)
class Subject:
    """A record, as far as a probe may ask about it."""

    id: bytes
    attempt: str
    attempts: int
    key: str
    method: str
    path: str
    remembered: dict[str, str] | None  # None if they cannot be opened
    origin: str | None  # as stored; None in a record of release 1


@dataclass(slots=True)
class Doubt(Subject):
    policy: RecordPolicy | None  # None if they cannot be read
    past_deadline_s: float  # by the database's clock, before the probe is sent


@dataclass(slots=True)
class Paid(Subject):
    """A record that was completed with a 2xx."""

    owner: bytes | None
    age_s: float
    was_in_doubt: bool


class Due(NamedTuple):
    id: bytes
    method: str
    path: str
    is_new: bool  # nobody has asked about it yet
    turn: int


class _Note(NamedTuple):
    id: bytes
    attempt: str
    result: str
    again_in_s: float


class Doubts:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault

    async def count(self, timeout_s: float | None = None) -> tuple[int, float]:
        """How many records are in doubt, and for how many seconds the oldest has been."""
        rows = await self._database.fetch_everywhere(*SQL["count"](), timeout_s=timeout_s)
        return sum(row[0] for row in rows), max((row[1] for row in rows), default=0.0)

    async def due_doubts(self, routes: Collection[str], limit: int) -> list[Due]:
        """Up to `limit` new and as many old ones under each of these names, each in its turn."""
        rows = await self._database.fetch_everywhere(*SQL["due"](routes=list(routes), limit=limit))
        return sorted((Due(*row) for row in rows), key=lambda each: each.turn)

    async def sample_doubts(self, but: Collection[str], limit: int) -> list[tuple[str, str, str]]:
        """Up to `limit` of the (route, method, path) that are in doubt under each other name."""
        statement = SQL["sample_paths"](routes=list(but), limit=limit)
        return [tuple(row) for row in await self._database.fetch_everywhere(*statement)]

    async def put_off_probes(self, ids: list[bytes], again_in_s: float) -> None:
        await self._database.fetch(*SQL["put_off"](ids=ids, again_in_s=again_in_s))

    async def take_doubts(
        self, ids: list[bytes], *, at_once: bool, pause_s: float, reserve_s: float
    ) -> list[Doubt]:
        """Those of the records that no other proxy is asking about."""
        statement = SQL["take_for_probe_if_doubtful"](
            ids=ids, at_once=at_once, pause_s=pause_s, reserve_s=reserve_s
        )
        return [
            Doubt(**self._vault.open_row(row)) for row in await self._database.fetch(*statement)
        ]

    async def note_probe(self, doubt: Doubt, result: str, again_in_s: float) -> None:
        await self._notes.of(doubt.id).submit(_Note(doubt.id, doubt.attempt, result, again_in_s))

    async def walk_paid(
        self, before: datetime | float, but: Collection[str], limit: int
    ) -> tuple[list[Paid], datetime | None]:
        """Of the next `limit` records that expire before a time, or within some seconds, those
        that are paid under any other name. Also where to go on, unless that was all."""
        statement = SQL["walk_paid"](
            before=before if isinstance(before, datetime) else None,
            before_s=None if isinstance(before, datetime) else before,
            other_routes=list(but),
            limit=limit,
        )
        rows = await self._database.fetch_everywhere(*statement)
        paid = {row["id"]: self._paid(row) for row in rows if row["is_wanted"]}
        ends = [row["expires_at"] for row in rows if row["is_end"]]
        return list(paid.values()), max(ends, default=None)

    def _paid(self, row: Row) -> Paid:
        columns = {field.name: row[field.name] for field in fields(Paid)}
        columns["remembered"] = self._vault.open_remembered(row["id"], row["remembered"])
        return Paid(**columns)

    @cached_property
    def _notes(self) -> Batchers[_Note, None]:
        return Batchers(self._database, self._write_notes)

    async def _write_notes(self, notes: list[_Note]) -> list[None]:
        ids, attempts, results, waits_s = map(list, zip(*notes, strict=True))
        statement = SQL["note_probes"](
            ids=ids, record_id=ids, attempt=attempts, result=results, again_in_s=waits_s
        )
        await self._database.fetch(*statement)
        return [None] * len(notes)
