"""Manual decisions: an operator releases, completes, erases or reopens a record.

The API, the console and the `records` command all end up in `DecisionRunner`. It reads the records,
checks each decision against its record, and writes those that pass. The check exists to explain a
rejection and to make dry runs possible. Safety does not rest on it: each SQL statement repeats the
conditions, so of two operators who decide at the same moment, only one succeeds.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
# For each action, its event in the state machine, and what to say if the state does not allow it.
_ACTIONS = {
    "release": (Event.SETTLE_UNPAID, "Only a record in doubt can be released"),
    "complete": (Event.SETTLE_PAID, "Only a record in doubt can be completed"),
    "erase": (Event.ERASE, "Only a completed record's response can be erased"),
    "reopen": (Event.REOPEN, "Only a completed record can be reopened"),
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


_NO_RECORD = "id: no such record. It may have been released, or expired."
_NEW_ATTEMPT = "id: that attempt is over, and its key has a new one. Look it up again."
_STALE = "id: the record has since been reopened, and has a new id. Look it up again."
_REOPENED = Rejection("wrong_state", "It has been reopened, so it is left to a person.", True)
_COMPLETED_BY_BACKEND = Rejection("wrong_state", "The backend's own response cannot be reopened.")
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
            if result.rejection:
                continue
            # Only the fields that `_check` reads need to change.
            record = records[decision.id]
            if decision.action == "release":
                del records[decision.id]
            elif decision.action == "complete":
                records[decision.id] = replace(record, state=State.COMPLETED, can_reopen=True)
            elif decision.action == "reopen":
                now = datetime.now(UTC)
                records[decision.id] = replace(record, state=State.IN_DOUBT, reopened_at=now)
        return await _citing_earlier(self._store, decisions, results)

    async def apply(self, decisions: Sequence[ManualDecision]) -> list[DecisionResult]:
        """Each succeeds or fails alone. Once the database cannot be read, the rest are skipped."""
        results: list[DecisionResult] = []
        for batch in _batches(decisions):
            try:
                records = await self._read(batch)
            except Unavailable as error:
                skipped = DecisionResult(None, _outage(error))
                return results + [skipped] * (len(decisions) - len(results))
            done = await asyncio.gather(*(self._apply(d, records.get(d.id)) for d in batch))
            with suppress(Unavailable):
                done = await _citing_earlier(self._store, batch, done)
            results += done
        return results

    async def _apply(
        self, decision: ManualDecision, record: RecordDetails | None
    ) -> DecisionResult:
        result = _check(decision, record)
        if result.rejection or record is None:
            return result
        try:
            written = await self._write(decision, record)
        except Unavailable as error:  # A write that timed out may still commit.
            return DecisionResult(record, _outage(error, MAYBE_RECORDED))
        if not written:
            return await self._why_not_written(decision) or DecisionResult(record, _CHANGED)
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

    async def _why_not_written(self, decision: ManualDecision) -> DecisionResult | None:
        """The record changed between the read and the write, so this reads it again."""
        with suppress(Unavailable):
            result = _check(decision, (await self._read([decision])).get(decision.id))
            if result.rejection:
                return result
            if decision.action == "erase":  # Erasing again succeeds, and names who did it first.
                erasures = await self._store.search.last_decisions([decision.id], ["erase"])
                if earlier := erasures.get((decision.id, decision.attempt)):
                    return result._replace(earlier=earlier)
        return None

    async def _read(self, decisions: Sequence[ManualDecision]) -> dict[bytes, RecordDetails]:
        records = await self._store.search.details([each.id for each in decisions])
        return {record.id: record for record in records}


async def look_up(
    store: Store, record_id: bytes, attempt: str, reopened_at: datetime | None
) -> DecisionResult:
    """The record that a public id names or, if the id is out of date, what became of it."""
    records = await store.search.details([record_id])
    record = records[0] if records else None
    if not (detail := _why_id_is_stale(record, attempt, reopened_at)):
        return DecisionResult(record)
    earlier = (await store.search.last_decisions([record_id])).get((record_id, attempt))
    return _citing(earlier, DecisionResult(None, Rejection("not_found", detail, True)))


def _why_id_is_stale(
    record: RecordDetails | None, attempt: str, reopened_at: datetime | None
) -> str | None:
    if record is None:
        return _NO_RECORD
    if record.attempt != attempt:
        return _NEW_ATTEMPT
    return _STALE if record.reopened_at != reopened_at else None


def _check(decision: ManualDecision, record: RecordDetails | None) -> DecisionResult:
    """The same conditions as in proxy/store/sql/decisions.sql, with a message for each."""
    event, state_required = _ACTIONS[decision.action]
    stale = _why_id_is_stale(record, decision.attempt, decision.reopened_at)
    rejection = None
    if stale == _STALE and decision.unless_reopened:
        rejection = _REOPENED
    elif stale or record is None:
        rejection = Rejection("not_found", stale or _NO_RECORD, may_follow_decision=True)
    elif after(record.state, event) is None:
        detail = f"{state_required}, and this one is {record.state.public.replace('_', ' ')}."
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


async def _citing_earlier(
    store: Store, decisions: Sequence[ManualDecision], results: list[DecisionResult]
) -> list[DecisionResult]:
    """Tells an operator who came second who was first, and why they decided as they did."""
    pairs = list(zip(decisions, results, strict=True))
    ids = [d.id for d, result in pairs if result.rejection and result.rejection.may_follow_decision]
    last = await store.search.last_decisions(ids)
    return [_citing(last.get((d.id, d.attempt)), result) for d, result in pairs]


def _citing(earlier: AuditEntry | None, result: DecisionResult) -> DecisionResult:
    if not (earlier and result.rejection and result.rejection.may_follow_decision):
        return result
    detail = (
        f"{result.rejection.detail} It was {_PAST_TENSE[earlier.action]} by {earlier.actor} "
        f"at {earlier.at:%Y-%m-%d %H:%M:%S} UTC: {earlier.reason}"
    )
    return DecisionResult(result.record, result.rejection._replace(detail=detail), earlier)


def _batches(decisions: Sequence[ManualDecision]) -> Iterator[list[ManualDecision]]:
    """The decisions in order. Two on one record never share a batch, so the first applies first."""
    batch: dict[bytes, ManualDecision] = {}
    for decision in decisions:
        if decision.id in batch or len(batch) == _BATCH_SIZE:
            yield list(batch.values())
            batch = {}
        batch[decision.id] = decision
    yield list(batch.values())
