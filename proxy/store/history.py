"""Putting back the claims that the database has lost, from the worker's own memory.

A promoted asynchronous standby or a restored backup lacks the latest commits, but the workers know
what they forwarded. In the pause (see pause.py) each looks up every claim that it remembers. It
cannot stop at the first that survived, since an earlier repair may have been cut short.
"""

import asyncio
import math
import pickle
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4, uuid5

from msgspec import Struct, structs

from proxy.config.settings import Limits
from proxy.core.records import NEVER_S, AttemptResult, Claim, RecordPolicy
from proxy.core.transitions import Event, ending
from proxy.store import statements
from proxy.store.batcher import MAX_ROWS
from proxy.store.citus import Nodes
from proxy.store.clock import steady_time
from proxy.store.database import Row
from proxy.store.fences import Fences
from proxy.store.pause import PAUSE_S, Pause
from proxy.store.route_tables import RouteTables
from proxy.store.vault import Vault
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

SQL = statements.load("history") | statements.load("attempts")

_T = TypeVar("_T")

SHOWN_FOR_S = 7 * 86400.0  # Arbitrary. How long `doctor` and the console report a loss.

# An ordinary claim needs less than this. Larger ones are compressed, and if that is not enough,
# fewer are kept. So callers cannot fill the memory with long paths.
_BYTES_PER_CLAIM = 450
_MIN_BYTES = 4 * 1024 * 1024
_MAX_FREED = 10_000  # Arbitrary. An older claim whose release is lost becomes an ordinary doubt.


class Loss(NamedTuple):
    """What one worker found missing. It is a row of idempotency_losses."""

    loss: UUID
    noticed_at: datetime
    first_record: bytes
    keys: int
    since: datetime
    uncovered_until: datetime | None
    resumed_at: datetime | None = None

    @property
    def stops_payments(self) -> bool:
        return self.uncovered_until is not None and self.resumed_at is None

    def __str__(self) -> str:
        since = f"{self.since:%Y-%m-%d %H:%M:%S} UTC"
        gap = f"Only the claims of workers that have ended since {since} are not covered."
        if self.uncovered_until:
            gap = f"Claims from {since} to {self.uncovered_until:%Y-%m-%d %H:%M:%S} UTC"
            gap += " are not covered."
        keys = f"{self.keys:,} key{'s' * (self.keys != 1)}"
        return f"The database lost commits, and a worker put back {keys}. {gap}"


class _Entry(Struct):
    claim: Claim
    ended_at: float | None = None  # by steady_time(); None while the attempt runs
    success: int | None = None  # the status, if the backend acted
    was_recorded: bool = False

    @property
    def was_recorded_success(self) -> bool:
        return self.was_recorded and self.success is not None

    @property
    def expires_at(self) -> float:
        policy = self.claim.policy
        ttl_s = policy.ttl_s if self.success else policy.doubt_ttl_s
        return math.inf if ttl_s is None or self.ended_at is None else self.ended_at + ttl_s


class _Chunk(NamedTuple):
    """Entries in the form of bytes, which take a fraction of the memory of objects."""

    packed: bytes
    is_compressed: bool
    size: int
    expires_at: float

    def entries(self) -> list[_Entry]:
        rows = pickle.loads(zlib.decompress(self.packed) if self.is_compressed else self.packed)
        return [_Entry(Claim(*values), *rest) for values, *rest in rows]


class Memory:
    """The attempts that have ended, oldest first."""

    def __init__(self) -> None:
        self.limit = Limits.model_validate({}).recent_claims
        self.dropped_expire_at = -math.inf  # when the last of those that were dropped expires
        self._chunks: deque[_Chunk] = deque()
        self._latest: list[_Entry] = []
        self._count = self._bytes = 0

    def add(self, entry: _Entry) -> None:
        latest, chunks = self._latest, self._chunks
        latest.append(entry)
        if len(latest) < MAX_ROWS and len(latest) < self.limit // 16:
            return
        rows = [(structs.astuple(e.claim), e.ended_at, e.success, e.was_recorded) for e in latest]
        packed = pickle.dumps(rows)
        if is_large := len(packed) > len(latest) * _BYTES_PER_CLAIM:
            packed = zlib.compress(packed, 1)
        chunks.append(_Chunk(packed, is_large, len(latest), max(e.expires_at for e in latest)))
        self._latest = []
        self._count += len(latest)
        self._bytes += len(packed)
        max_bytes = max(self.limit * _BYTES_PER_CLAIM, _MIN_BYTES)
        while len(chunks) > 1 and (
            self._count - chunks[0].size >= self.limit or self._bytes > max_bytes
        ):
            dropped = chunks.popleft()
            self._count -= dropped.size
            self._bytes -= len(dropped.packed)
            self.dropped_expire_at = max(self.dropped_expire_at, dropped.expires_at)

    def batches(self) -> Iterator[list[_Entry]]:
        chunks, latest = list(self._chunks), list(self._latest)
        yield from map(_Chunk.entries, chunks)
        yield latest


@dataclass
class _Repair:
    """What a check of one node has found. It is kept when the check has to start again."""

    loss: Loss | None = None
    keys: set[int] = field(default_factory=set)  # hashes of the records' ids


# "unclear" means that the record is gone, and may have ended in a way that leaves no trace.
_Verdict = Literal["kept", "lost", "unclear", "superseded"]


class History:
    def __init__(
        self, database: Nodes, vault: Vault, pause: Pause, tables: RouteTables, fences: Fences
    ) -> None:
        self._database, self._vault, self._pause = database, vault, pause
        self._tables, self._fences = tables, fences
        self.memory = Memory()
        self.audit_kept_s = NEVER_S
        self.freed: deque[tuple[bytes, str]] = deque(maxlen=_MAX_FREED)  # ids and attempts
        self._running: dict[str, Claim] = {}
        self._first_claimed_at = 0.0
        self._repairs: dict[int, _Repair] = {}
        self._losses: dict[UUID, Loss] = {}
        pause.has_claims = lambda: self._first_claimed_at > 0
        pause.check, pause.before_opening = self._check, tables.refresh_before_opening

    def note_start(self, claim: Claim) -> None:
        self._running[claim.attempt] = claim
        self._first_claimed_at = self._first_claimed_at or claim.claimed_at

    def note_result(self, result: AttemptResult) -> None:
        """Call it before the result is written, or a freed key could be taken for a lost one."""
        if ending(result.event, is_takeover=result.claim.is_takeover) is Event.NO_EFFECT:
            self._running.pop(result.claim.attempt, None)

    def note_end(self, result: AttemptResult, ended_at: float, was_recorded: bool) -> None:
        if self._running.pop(result.claim.attempt, None):
            success = result.status if result.event is Event.SUCCEED else None
            self.memory.add(_Entry(result.claim, ended_at, success, was_recorded))

    async def losses(self) -> list[Loss]:
        """Those of the last week, and any that still stops payments. The newest comes first."""
        rows = await self._database.fetch(*SQL["losses"](age_s=SHOWN_FOR_S))
        return [Loss(*row) for row in rows]

    async def resume(self, actor: str, reason: str) -> list[Loss]:
        """Ends the pause that waits for an operator, and returns the losses that had caused it."""
        losses = [each for each in await self.losses() if each.stops_payments]
        for loss in losses:
            await self._audit(loss, actor, "resume", reason)
        await self._database.fetch(*SQL["resume"](losses=[each.loss for each in losses]))
        return losses

    async def _check(self, node: int) -> None:
        """Raises Unavailable, and is then called again."""
        if node == 0:
            await self._tables.put_back()
            for loss in list(self._losses.values()):
                await self._note(loss)
        await self._free_again(node)
        repair = self._repairs.setdefault(node, _Repair())
        # The running attempts are looked up first. One that ends meanwhile is then in the memory.
        running = [_Entry(claim) for claim in self._running.values()]
        unclear: list[_Entry] = []
        oldest: list[tuple[_Entry, _Verdict]] = []
        for batch in chain(_in_batches(running), self.memory.batches()):
            found = await self._look_up(node, batch)
            if not oldest:
                oldest = [(e, v) for e, v in found if e.ended_at and v in ("kept", "lost")]
                await self._note_any_gap(oldest, repair)
            await self._put_back([entry for entry, verdict in found if verdict == "lost"], repair)
            unclear += [entry for entry, verdict in found if verdict == "unclear"]
        if repair.loss:
            await self._put_back(unclear, repair)
            loss = repair.loss._replace(keys=len(repair.keys))
            await self._note(loss)
            await self._audit(loss, "proxy", "history_loss", str(loss))
            cure = "settle the doubts that were put back"
            if loss.uncovered_until:
                cure = "payments stay paused; check that span, and then run `records resume`"
            log.error("the database lost commits", keys=loss.keys, cause=str(loss), cure=cure)
        del self._repairs[node]

    async def _free_again(self, node: int) -> None:
        """A claim may survive the release that followed it, and would then pass for a doubt."""
        freed = sorted(each for each in self.freed if self._database.node_of(each[0]) == node)
        for batch in _in_batches(freed):
            ids, attempts = zip(*batch, strict=True)
            statement = SQL["release_if_owned"](ids=ids, attempt=attempts)
            await self._database.fetch_at_once(*statement)

    async def _note_any_gap(self, oldest: list[tuple[_Entry, _Verdict]], repair: _Repair) -> None:
        """Stops payments if claims that were dropped from the memory may be lost too."""
        # A server loses commits from some moment on, so if the oldest survived, so did all before
        # it. When Citus copies or moves shards, each has a moment of its own.
        telling = oldest if self._database.moves else oldest[:1]
        lost = [entry for entry, verdict in telling if verdict == "lost"]
        if lost and self.memory.dropped_expire_at > steady_time():
            await self._begin(repair, lost[0].claim, lost[0].ended_at)

    async def _look_up(self, node: int, batch: list[_Entry]) -> list[tuple[_Entry, _Verdict]]:
        """Judges the entries whose records belong on this node, and rewrites the fences there."""
        await asyncio.sleep(0)  # A batch may need no statement, and must not hold up the loop.
        database = self._database
        rows: dict[bytes, Row] = {}
        decisions: dict[bytes, list[Row]] = defaultdict(list)
        # One that expires within the pause is free by the time that a retry could be forwarded.
        batch = [each for each in batch if each.expires_at > steady_time() + PAUSE_S]
        await self._fences.put_back(node, [each.claim for each in batch])
        batch = [each for each in batch if database.node_of(each.claim.id) == node]
        if ids := [each.claim.id for each in batch]:
            rows = {row["id"]: row for row in await database.fetch(*SQL["read_records"](ids=ids))}
        if ids := [each.claim.id for each in batch if not _is_kept(each, rows.get(each.claim.id))]:
            for row in await database.fetch(*SQL["read_decisions"](ids=ids)):
                decisions[row["record_id"]].append(row)
        now = database.server(node).clock.predicted()
        return [
            (e, self._judge(e, rows.get(e.claim.id), decisions[e.claim.id], now)) for e in batch
        ]

    def _judge(self, entry: _Entry, row: Row | None, decisions: list[Row], now: float) -> _Verdict:
        claim, policy = entry.claim, entry.claim.policy
        if _is_kept(entry, row):
            return "kept"
        may_be_taken_over = policy.on_doubt == "retry" and not entry.was_recorded_success
        for decision in decisions:
            if decision["attempt"] == claim.attempt:
                # Nobody could have released a recorded success, unless that record had been lost.
                if not (entry.was_recorded_success and decision["is_unforced_release"]):
                    return "kept"
            elif may_be_taken_over and decision["at"] > claim.claimed_at:
                return "superseded"
        if row and not row["is_expired"]:
            is_newer = (row["claimed_at"], row["attempts"]) >= (claim.claimed_at, claim.attempts)
            return "superseded" if is_newer and row["attempt"] != claim.attempt else "lost"
        if entry.was_recorded_success:
            return "lost"
        # By now its decision may have left the audit trail, or the retry that took it over may have
        # expired. So may a running attempt whose lease could not be renewed.
        traced_s = self.audit_kept_s
        if may_be_taken_over or (policy.on_doubt == "expire" and entry.ended_at is None):
            traced_s = min(traced_s, policy.ttl_s)
        return "unclear" if now - claim.claimed_at > traced_s else "lost"

    async def _put_back(self, entries: list[_Entry], repair: _Repair) -> None:
        for part in _in_batches(entries):
            part = [each for each in part if each.ended_at or each.claim.attempt in self._running]
            if not part:
                continue
            part.sort(key=lambda each: (each.claim.claimed_at, each.claim.attempts))
            await self._begin(repair, part[0].claim)
            newest = {each.claim.id: each for each in part}
            repair.keys.update(map(hash, newest))
            await self._write([newest[record_id] for record_id in sorted(newest)])

    async def _write(self, entries: list[_Entry]) -> None:
        # Only a person may free a payment that was seen to succeed, whatever `on_doubt` says.
        claims = [
            structs.replace(e.claim, policy=_holding(e.claim.policy)) if e.success else e.claim
            for e in entries
        ]
        now = steady_time()
        left_s = [math.inf if each.success else each.expires_at - now for each in entries]
        statement = SQL["put_back"](
            **self._vault.claim_columns(claims),
            attempts=[each.attempts for each in claims],
            claimed_at=[each.claimed_at for each in claims],
            deadline_at=[each.began_at + each.policy.deadline_s for each in claims],
            lease_s=[0 if each.ended_at else self._database.lease_s for each in entries],
            left_s=[None if math.isinf(each) else each for each in left_s],
            late_status=[each.success for each in entries],
        )
        await self._database.fetch_at_once(*statement)

    async def _begin(self, repair: _Repair, lost: Claim, gap_ends_at: float | None = None) -> None:
        """Stores the loss before any claim goes back, since that would hide it from a new check."""
        known = repair.loss
        if known and (known.uncovered_until or not gap_ends_at):
            return
        statement = SQL["last_kept"](id=lost.id, before=lost.claimed_at)
        [[kept_at]] = await self._database.fetch(*statement)
        if gap_ends_at and self._database.moves:
            kept_at = None  # Another shard may have been losing claims for longer than this one.
        now = datetime.now(UTC)
        loss = Loss(
            known.loss if known else uuid4(),
            now,
            lost.id,
            len(repair.keys),
            datetime.fromtimestamp(kept_at or self._first_claimed_at, UTC),
            now - timedelta(seconds=steady_time() - gap_ends_at) if gap_ends_at else None,
        )
        await self._note(loss)
        repair.loss = loss
        if not known:
            metrics.HISTORY_LOSSES.inc()

    async def _note(self, loss: Loss) -> None:
        self._losses[loss.loss] = loss  # The next failover may lose this row too.
        columns = loss._asdict()
        del columns["resumed_at"]
        await self._database.fetch(*SQL["note_loss"](**columns))

    async def _audit(self, loss: Loss, actor: str, action: str, reason: str) -> None:
        entry = uuid5(loss.loss, action + actor + reason)  # A repeated write adds nothing.
        columns = {"actor": actor, "action": action, "reason": reason}
        await self._database.fetch(
            *SQL["audit"](id=loss.first_record, entry=entry, loss=loss.loss, **columns)
        )


def _in_batches(entries: list[_T]) -> Iterator[list[_T]]:
    return (entries[start : start + MAX_ROWS] for start in range(0, len(entries), MAX_ROWS))


def _is_kept(entry: _Entry, row: Row | None) -> bool:
    """Whether the row has the attempt, and its result too if the attempt has ended."""
    if row is None or row["attempt"] != entry.claim.attempt:
        return False
    return not row["is_open"] or (entry.ended_at is None and not row["is_expired"])


@cache
def _holding(policy: RecordPolicy) -> RecordPolicy:
    return replace(policy, on_doubt="hold")
