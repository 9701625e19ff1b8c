"""Manual decisions: an operator releases, completes, erases or reopens a record.

The API, the console and the `records` command all end up in `DecisionRunner`. It reads the records,
checks each decision against its record, and writes those that pass. The check exists to explain a
rejection and to make dry runs possible. Safety does not rest on it: each SQL statement repeats the
conditions, so of two operators who decide at the same moment, only one succeeds.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from proxy.core.records import NEVER_S
from proxy.core.transitions import Event, State, after
from proxy.messages import Response
from proxy.store import Store, Unavailable
from proxy.store.decisions import Decision
from proxy.store.search import AuditEntry, RecordDetails
from proxy.telemetry.logs import log

Action = Literal["release", "complete", "erase", "reopen"]

MAYBE_RECORDED = " The decision may have been recorded: see the audit trail. Repeating it is safe."

# How many decisions are written together. It is arbitrary: enough to share commits, and few
# enough that no statement holds its row locks for long.
_BATCH_SIZE = 100
_EVENTS = {
    "release": Event.SETTLE_UNPAID,
    "complete": Event.SETTLE_PAID,
    "erase": Event.ERASE,
    "reopen": Event.REOPEN,
}
_STATE_REQUIRED = {
    "release": "Only a record in doubt can be released",
    "complete": "Only a record in doubt can be completed",
    "erase": "Only a completed record's answer can be erased",
    "reopen": "Only a completed record can be reopened",
}
_PAST_TENSE = {"release": "released", "complete": "completed", "reopen": "reopened"}


class ManualDecision(NamedTuple):
    """What an operator wants done to one attempt."""

    action: Action
    id: bytes
    attempt: str
    reopened_at: datetime | None = None  # the record's, when the decision was prepared
    force: bool = False  # only for `release`
    response: Response | None = None  # only for `complete`
    unless_reopened: bool = False  # a report must not overrule the person who reopened a record


class Rejection(NamedTuple):
    """Why a decision did not apply: an error code of the API, and a message for the operator."""

    code: str
    detail: str
    may_follow_decision: bool = False  # an earlier decision may be the cause, so look for one


class DecisionResult(NamedTuple):
    record: RecordDetails | None  # as it was before the decision
    rejection: Rejection | None = None
    earlier: AuditEntry | None = None  # the decision that caused the rejection, or had erased it
    reopened_at: datetime | None = None  # the record's new one, after `reopen`


_NO_RECORD = Rejection(
    "not_found", "id: no such record. It may have been released, or expired.", True
)
_NEW_ATTEMPT = Rejection(
    "not_found", "id: that attempt is over, and its key has a new one. Look it up again.", True
)
_REOPENED = Rejection("wrong_state", "It has been reopened, so it is left to a person.", True)
_STALE = Rejection(
    "not_found", "id: the record has since been reopened, and has a new id. Look it up again.", True
)
_COMPLETED_BY_BACKEND = Rejection("wrong_state", "The backend's own answer cannot be reopened.")
_CHANGED = Rejection("wrong_state", "The record changed just now. Look at it again.")


class DecisionRunner:
    """Makes decisions in one actor's name, with one reason for the audit trail."""

    def __init__(self, store: Store, actor: str, reason: str) -> None:
        self._store, self._actor, self._reason = store, actor, reason

    async def dry_run(self, decisions: Sequence[ManualDecision]) -> list[DecisionResult]:
        """Each decision sees the record as the decisions before it would have left it."""
        records = await self._read(decisions)
        results = []
        for decision in decisions:
            results.append(result := _check(decision, records.get(decision.id)))
            if result.rejection is None:
                record = records.pop(decision.id)
                if decision.action != "release":
                    records[decision.id] = _as_changed_by(decision, record)
        return await _with_earlier_decisions(self._store, decisions, results)

    async def apply(self, decisions: Sequence[ManualDecision]) -> list[DecisionResult]:
        """Each succeeds or fails alone. Once the database cannot be read, the rest are skipped."""
        results: dict[int, DecisionResult] = {}
        skipped = DecisionResult(None)
        try:
            for indexes in _batches(decisions):
                batch = await self._apply_batch([decisions[index] for index in indexes])
                results.update(zip(indexes, batch, strict=True))
        except Unavailable as error:
            skipped = DecisionResult(None, _outage(error))
        return [results.get(index, skipped) for index in range(len(decisions))]

    async def _apply_batch(self, decisions: list[ManualDecision]) -> list[DecisionResult]:
        """Raises Unavailable only before it has written anything."""
        records = await self._read(decisions)
        results = await asyncio.gather(
            *(self._apply_one(each, records.get(each.id)) for each in decisions)
        )
        try:
            # Some records changed between the read and the write. Read them again to say how.
            raced = [index for index, each in enumerate(results) if each.rejection is _CHANGED]
            records = await self._read([decisions[index] for index in raced])
            for index in raced:
                again = _check(decisions[index], records.get(decisions[index].id))
                if again.rejection:
                    results[index] = again
                elif decisions[index].action == "erase":
                    results[index] = await self._as_already_erased(decisions[index], again)
            return await _with_earlier_decisions(self._store, decisions, results)
        except Unavailable:
            return results

    async def _as_already_erased(
        self, decision: ManualDecision, result: DecisionResult
    ) -> DecisionResult:
        """Erasing again succeeds, but names the person who really erased the record."""
        erasures = await self._store.search.last_decisions([decision.id], ["erase"])
        earlier = erasures.get((decision.id, decision.attempt))
        return result._replace(earlier=earlier, rejection=None if earlier else _CHANGED)

    async def _apply_one(
        self, decision: ManualDecision, record: RecordDetails | None
    ) -> DecisionResult:
        result = _check(decision, record)
        if result.rejection or record is None:
            return result
        try:
            if not (written := await self._write(decision, record)):
                return DecisionResult(record, _CHANGED)
        except Unavailable as error:  # A write that timed out may still commit.
            return DecisionResult(record, _outage(error, MAYBE_RECORDED))
        fields = {"action": decision.action, "actor": self._actor, "key": record.key}
        forced = {"force": decision.force} if decision.action == "release" else {}
        log.info("an operator decided", **fields, **forced)
        return result._replace(reopened_at=written) if isinstance(written, datetime) else result

    async def _write(
        self, decision: ManualDecision, record: RecordDetails
    ) -> bool | datetime | None:
        table = self._store.decisions
        audited = Decision(
            decision.id, decision.attempt, self._actor, self._reason, decision.reopened_at
        )
        match decision.action:
            case "release":
                return await table.release(audited, force=decision.force)
            case "complete":
                assert decision.response
                ttl_s = record.policy.ttl_s if record.policy else NEVER_S
                return await table.complete(audited, decision.response, ttl_s)
            case "erase":
                return await table.erase(audited)
            case "reopen":
                return await table.reopen(audited)

    async def _read(self, decisions: Sequence[ManualDecision]) -> dict[bytes, RecordDetails]:
        records = await self._store.search.details([each.id for each in decisions])
        return {record.id: record for record in records}


async def look_up(
    store: Store, record_id: bytes, attempt: str, reopened_at: datetime | None
) -> DecisionResult:
    """The record that a public id names or, if the id is out of date, what became of it."""
    records = await store.search.details([record_id])
    record = records[0] if records else None
    if not (rejection := _check_id(record, attempt, reopened_at)):
        return DecisionResult(record)
    earlier = (await store.search.last_decisions([record_id])).get((record_id, attempt))
    return _citing(earlier, DecisionResult(None, rejection))


def _check_id(
    record: RecordDetails | None, attempt: str, reopened_at: datetime | None
) -> Rejection | None:
    if record is None:
        return _NO_RECORD
    if record.attempt != attempt:
        return _NEW_ATTEMPT
    return _STALE if record.reopened_at != reopened_at else None


def _check(decision: ManualDecision, record: RecordDetails | None) -> DecisionResult:
    """The same conditions as in proxy/store/sql/decisions.sql, with a message for each."""
    rejection = _check_id(record, decision.attempt, decision.reopened_at)
    if rejection is _STALE and decision.unless_reopened:
        rejection = _REOPENED
    if rejection or record is None:
        return DecisionResult(record, rejection)
    if after(record.state, _EVENTS[decision.action]) is None:
        state = record.state.public.replace("_", " ")
        detail = f"{_STATE_REQUIRED[decision.action]}, and this one is {state}."
        rejection = Rejection("wrong_state", detail, may_follow_decision=True)
    elif decision.action == "reopen" and not record.can_reopen:
        rejection = _COMPLETED_BY_BACKEND
    elif decision.action == "release" and record.release_needs_force and not decision.force:
        rejection = Rejection("force_required", _why_force_is_needed(record))
    return DecisionResult(record, rejection)


def _why_force_is_needed(record: RecordDetails) -> str:
    if record.late_status is not None:
        return (
            f"force: the backend answered {record.late_status} after all, so a retry would pay "
            "again. Complete it, or use force if that payment has been undone."
        )
    return (
        "force: the proxy that holds this request is silent, but may still send it until "
        f"{record.deadline_at:%Y-%m-%d %H:%M:%S} UTC. Wait until then, or use force if you "
        "know that proxy to be dead."
    )


def _outage(error: Unavailable, advice: str = "") -> Rejection:
    return Rejection("database_unavailable", f"The database is unavailable ({error}).{advice}")


async def _with_earlier_decisions(
    store: Store, decisions: Sequence[ManualDecision], results: list[DecisionResult]
) -> list[DecisionResult]:
    """Tells an operator who came second who was first, and why they decided as they did."""
    rejected = {
        index: decisions[index]
        for index, result in enumerate(results)
        if result.rejection and result.rejection.may_follow_decision
    }
    if rejected:
        last = await store.search.last_decisions([each.id for each in rejected.values()])
        for index, decision in rejected.items():
            results[index] = _citing(last.get((decision.id, decision.attempt)), results[index])
    return results


def _citing(earlier: AuditEntry | None, result: DecisionResult) -> DecisionResult:
    if earlier is None or result.rejection is None:
        return result
    detail = (
        f"{result.rejection.detail} It was {_PAST_TENSE[earlier.action]} by {earlier.actor} "
        f"at {earlier.at:%Y-%m-%d %H:%M:%S} UTC: {earlier.reason}"
    )
    return DecisionResult(result.record, result.rejection._replace(detail=detail), earlier)


def _as_changed_by(decision: ManualDecision, record: RecordDetails) -> RecordDetails:
    """For a dry run. It changes only the fields that `_check` reads."""
    if decision.action == "complete":
        return replace(record, state=State.COMPLETED, can_reopen=True)
    if decision.action == "reopen":
        now = datetime.now(UTC)
        return replace(record, state=State.IN_DOUBT, reopened_at=now, can_reopen=False)
    return record


def _batches(decisions: Sequence[ManualDecision]) -> list[list[int]]:
    """The decisions' indexes, in batches. Two decisions on one record never share a batch."""
    seen: Counter[bytes] = Counter()
    rounds: defaultdict[int, list[int]] = defaultdict(list)
    for index, decision in enumerate(decisions):
        rounds[seen[decision.id]].append(index)
        seen[decision.id] += 1
    return [
        indexes[start : start + _BATCH_SIZE]
        for indexes in rounds.values()
        for start in range(0, len(indexes), _BATCH_SIZE)
    ]
