"""Fences: rows that keep a proxy with another key scheme from forwarding a key that is taken.

A claim is followed by a fence at the id that each other active scheme gives the request. To a
proxy that would claim that id, the fence looks like a running attempt, so it answers 409.

When a scope narrows, the records of several callers stand behind one fence. So freeing a record
leaves its fences alone, and a fence is removed only after a look at every record behind it. That
is safe because a record is always committed before its fence is written.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from proxy.background import Job
from proxy.core.records import Claim
from proxy.store import statements
from proxy.store.batcher import MAX_ROWS, Batchers
from proxy.store.citus import Nodes
from proxy.store.pause import Pause
from proxy.store.route_tables import RouteTables
from proxy.store.vault import Vault

SQL = statements.load("claims") | statements.load("fences")

_ID_BYTES = 32
# A fence lists this many records, which keeps its row small. One with more behind it stays for as
# long as the schemes that wrote it are remembered.
_MAX_LISTED = 50
_MIN_CHECK_S = 60.0  # Arbitrary. It keeps a fence from being checked over and over.
_OPEN_CHECK_S = 3600.0  # For a fence whose records have no known end.


class _Placement(NamedTuple):
    id: bytes
    claim: Claim


class Fences:
    def __init__(self, database: Nodes, vault: Vault, tables: RouteTables, pause: Pause) -> None:
        self._database, self._vault, self._tables, self._pause = database, vault, tables, pause
        self._placements = Batchers(database, self._place_batch)

    def place(self, fence_id: bytes, claim: Claim) -> asyncio.Future[bool]:
        """For a claim that is committed. False if a record has that id, or in a pause."""
        return self._placements.of(fence_id).submit(_Placement(fence_id, claim))

    async def put_back(self, node: int, claims: list[Claim]) -> None:
        """Writes again the fences that these claims had on a node. One too many does no harm."""
        placements = [_Placement(each, claim) for claim in claims for each in claim.fence_ids]
        if placements := [each for each in placements if self._database.node_of(each.id) == node]:
            await self._database.fetch(*SQL["delete_if_expired"](ids=[e.id for e in placements]))
            await self._place_batch(placements)

    async def remove_unneeded(self, ids: Sequence[bytes]) -> int:
        """Removes those of the fences that have no live record behind them, and says how many."""
        pauses_seen = self._pause.pauses_seen
        if not (fences := await self._database.fetch(*SQL["read"](ids=ids))):
            return 0
        # Read after the fences, the set holds the scheme of each, unless that has been forgotten.
        tables = await self._tables.read()
        marks = {mark for each in tables for route in each.table.routes for mark in route.schemes}
        behind = {fence["id"]: _split(fence["behind"] or b"") for fence in fences}
        record_ids = [record_id for each in behind.values() for record_id in each]
        rows = []
        if record_ids:
            await self._database.fetch(*SQL["delete_if_expired"](ids=record_ids))
            rows = await self._database.fetch(*SQL["time_left"](ids=record_ids))
        left_s = {
            record_id: seconds or _OPEN_CHECK_S for record_id, seconds in self._pause.sift(rows)
        }

        unneeded, check_in_s = {}, {}
        for fence_id, attempt, its_marks, listed in fences:
            waits_s = [left_s[each] for each in behind[fence_id] if each in left_s]
            if marks.isdisjoint(its_marks.split()) or (listed and not waits_s):
                unneeded[fence_id] = attempt
            else:
                check_in_s[fence_id] = max(*waits_s or [_OPEN_CHECK_S], _MIN_CHECK_S)
        if later := list(check_in_s):
            await self._database.fetch(
                *SQL["postpone"](ids=later, fence_id=later, check_in_s=list(check_in_s.values()))
            )
        # Records and schemes may yet be put back. On Citus, the statements above have not shown
        # whether the coordinator, which holds the schemes, has lost commits.
        if not unneeded or await self._pause.look() or pauses_seen != self._pause.pauses_seen:
            return 0
        gone = list(unneeded)
        statement = SQL["remove"](ids=gone, fence_id=gone, attempt=list(unneeded.values()))
        return len(await self._database.fetch(*statement))

    async def sweep(self) -> bool:
        """Checks a batch of the fences that are due. True if there may be more."""
        due = await self._database.fetch_everywhere(*SQL["due"](limit=MAX_ROWS))
        if due:
            await self.remove_unneeded([fence_id for (fence_id,) in due])
        return len(due) >= MAX_ROWS

    def jobs(self) -> list[Job]:
        return [Job(self.sweep, every_s=5, rest=1)]

    async def _place_batch(self, placements: list[_Placement]) -> list[bool]:
        by_id: dict[bytes, list[Claim]] = defaultdict(list)
        for fence_id, claim in placements:
            by_id[fence_id].append(claim)
        ids = sorted(by_id)
        groups = [by_id[each] for each in ids]
        digests = [(by_id[each][-1].fence_digests or {}).get(each) for each in ids]
        statement = SQL["place"](
            ids=ids,
            attempt=[claims[0].attempt for claims in groups],
            behind=[b"".join([each.id for each in claims]) for claims in groups],
            marks=[" ".join({each.scheme_mark or "" for each in claims}) for claims in groups],
            request_digest=[each and self._vault.seal_request_digest(each) for each in digests],
            check_in_s=[claims[0].policy.ttl_s + _MIN_CHECK_S for claims in groups],
            max_bytes=_MAX_LISTED * _ID_BYTES,
        )
        rows = self._pause.sift(await self._database.fetch_at_once(*statement))
        placed = {fence_id for (fence_id,) in rows}
        return [each.id in placed for each in placements]


def _split(ids: bytes) -> list[bytes]:
    return [ids[start : start + _ID_BYTES] for start in range(0, len(ids), _ID_BYTES)]
