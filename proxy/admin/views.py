"""What an operator is shown: records, audit entries and the results of decisions.

No view holds a stored response. The names and descriptions of the models are public, because they
become the OpenAPI document. Ids and cursors, the opaque strings in these views, are made here too.
"""

import base64
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self, TypeVar
from uuid import UUID

from msgspec import DecodeError, msgpack
from pydantic import BaseModel, ConfigDict, Field

from proxy.admin.inputs import ERRORS, OperatorError, PublicState
from proxy.core.records import NEVER_S
from proxy.core.transitions import DOUBTFUL
from proxy.doubts.decisions import Action, DecisionResult
from proxy.store.search import AuditEntry, AuditPosition, Position, RecordDetails

# An id holds a record's primary key (32 bytes), its attempt (16) and perhaps a time (8). The prefix
# stops it from starting with a hyphen, which a command would take for a flag.
_ID = re.compile(r"rec_([A-Za-z0-9_-]{64}|[A-Za-z0-9_-]{75})")
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_CHECKSUM_BYTES = 4
_Position = TypeVar("_Position", Position, AuditPosition)


def public_id(record_id: bytes, attempt: str, reopened_at: datetime | None = None) -> str:
    """A reopened record's id also holds the time, so that no earlier decision can name it."""
    time = ((reopened_at - _EPOCH) // _MICROSECOND).to_bytes(8) if reopened_at else b""
    return f"rec_{_encode(record_id + UUID(attempt).bytes + time)}"


def id_after_reopening(result: DecisionResult) -> str | None:
    if not (result.record and result.reopened_at):
        return None
    return public_id(result.record.id, result.record.attempt, result.reopened_at)


def parse_id(text: str) -> tuple[bytes, str, datetime | None]:
    """The primary key, the attempt, and when the record was last reopened."""
    if found := _ID.fullmatch(text):
        raw = _decode(found[1])
        with suppress(OverflowError):
            reopened_at = _EPOCH + int.from_bytes(raw[48:]) * _MICROSECOND if raw[48:] else None
            return raw[:32], str(UUID(bytes=raw[32:48])), reopened_at
    raise OperatorError("not_found", "id: expected a record's id, as a listing gives it (rec_...)")


def cursor(position: Position | AuditPosition, keys: Sequence[str]) -> str:
    """The checksum keeps a mistyped cursor, or one of another listing, from skipping rows."""
    packed = msgpack.encode(position)
    checksum = zlib.crc32(packed + "\0".join(keys).encode()).to_bytes(_CHECKSUM_BYTES)
    return f"cur_{_encode(checksum + packed)}"


def parse_cursor(text: str, kind: type[_Position], keys: Sequence[str]) -> _Position:
    with suppress(ValueError, DecodeError):
        position = msgpack.decode(_decode(text.removeprefix("cur_"))[_CHECKSUM_BYTES:], type=kind)
        if cursor(position, keys) == text and position.at.tzinfo:
            return position
    raise OperatorError("invalid", "cursor: expected the `next` of an earlier page of this listing")


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


_EARLIER = "The earlier decision that stands in the way, if there is one."
_NEXT = "The cursor of the next page, or null at the end. A page may be short, or empty, before."


class View(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def copied_from(cls, source: object, **computed: Any) -> Self:
        """Each field that is not computed is the source's attribute of the same name."""
        copied = {name: getattr(source, name) for name in cls.model_fields if name not in computed}
        return cls(**copied, **computed)


class Record(View, title="RecordView"):
    id: str = Field(description="Opaque. It ends with its attempt, or when the record is reopened.")
    key: str
    state: PublicState
    route: str
    method: str
    path: str
    attempt: str = Field(description="The backend got this as `X-Idempotency-Attempt`.")
    attempts: int = Field(description="More than 1 only under `on_doubt: retry`.")
    remembered: dict[str, str] | None = Field(
        description="The route's `remember` values. Null if their encryption key is not at hand."
    )
    status: int | None = Field(description="The stored response's, once completed.")
    has_answer: bool = Field(description="False if open, erased or too large to keep.")
    claimed_at: datetime
    deadline_at: datetime = Field(description="No proxy sends this attempt after this time.")
    in_doubt_since: datetime | None
    completed_at: datetime | None
    expires_at: datetime | None = Field(description="Null if time alone never frees the key.")
    doubt_reason: str | None = Field(description="Why it is in doubt; null in other states.")
    past_doubt_since: datetime | None = Field(description="When a doubt that is now over began.")
    past_doubt_reason: str | None = Field(
        description="Why it was in doubt before it was completed."
    )
    release_needs_force: bool
    late_status: int | None = Field(description="The backend's success, if it came too late.")
    can_reopen: bool = Field(description="A probe or an operator completed it, not the backend.")
    reopened_at: datetime | None = Field(description="Since then, only a person can decide it.")
    probes: int = Field(description="How many times it has had its turn to be probed.")
    probed_at: datetime | None
    probe_result: str | None = Field(description="What the last probe found.")

    @classmethod
    def of(cls, row: RecordDetails) -> Self:
        is_doubtful = row.state in DOUBTFUL
        was_doubtful = not is_doubtful and bool(row.can_reopen or row.doubt_reason)
        # A reopened record keeps the cause of its first doubt, if its proxy gave one.
        past_cause = row.cause if was_doubtful else None
        if row.reopened_at:
            past_cause = row.doubt_reason or past_cause
        never_expires = row.policy is not None and row.policy.ttl_s >= NEVER_S
        return cls.copied_from(
            row,
            id=public_id(row.id, row.attempt, row.reopened_at),
            state=row.state.public,
            in_doubt_since=row.lease_until if is_doubtful else None,
            expires_at=None if never_expires else row.expires_at,
            doubt_reason=row.cause if is_doubtful else None,
            past_doubt_since=row.lease_until if was_doubtful else None,
            past_doubt_reason=past_cause,
            # Release 2 stopped the probing of a reopened record by setting this far in the future.
            probed_at=None if row.reopened_at else row.probed_at,
        )


class RecordPage(View):
    records: list[Record]
    next: str | None = Field(description=_NEXT)


class Entry(View):
    at: datetime
    actor: str = Field(description="An operator's name, a system user, `probe` or `proxy`.")
    action: str = Field(
        description="A decision's action, `late_success`, `history_loss` or `resume`. The last "
        "two are about no one record, and have an empty key and route."
    )
    key: str
    route: str
    reason: str
    forced: bool = Field(description="It was a release with `force`.")
    status: int | None = Field(
        description="What a completion stored, or a late success returned. Null in other entries, "
        "and in those of earlier releases."
    )
    attempt: str
    record: str = Field(description="The record's id at the time.")

    @classmethod
    def of(cls, row: AuditEntry) -> Self:
        return cls.copied_from(row, record=public_id(row.record_id, row.attempt, row.reopened_at))


class AuditPage(View):
    entries: list[Entry]
    next: str | None = Field(description=_NEXT)


class Decided(View):
    action: Action
    id: str = Field(description="After `reopen`, this is the record's new id.")
    key: str
    state: Literal["absent", "completed", "in_doubt"] = Field(description="After the decision.")
    decided: Entry | None = Field(description="The earlier erasure, if this one changed nothing.")


class BulkResult(View):
    id: str = Field(description="As it was given.")
    new_id: str | None = Field(description="The record's id after a `reopen`; otherwise null.")
    action: Action
    ok: bool
    code: str | None = Field(
        description="Null if `ok`; else as a single decision's problem has it."
    )
    detail: str | None
    key: str | None = Field(description="Null if the id names no record.")
    decided: Entry | None = Field(description=f"{_EARLIER} If `ok`, an earlier erasure.")

    @classmethod
    def of(cls, given_id: str, action: Action, result: DecisionResult) -> Self:
        record, rejection, earlier, _ = result
        known = record or earlier
        return cls(
            id=given_id,
            new_id=id_after_reopening(result),
            action=action,
            ok=rejection is None,
            code=rejection.code if rejection else None,
            detail=rejection.detail if rejection else None,
            key=known.key if known else None,
            decided=Entry.of(earlier) if earlier else None,
        )


class BulkResults(View):
    dry_run: bool
    results: list[BulkResult] = Field(description="One for each decision, in the same order.")


class HistoryLoss(View):
    """What one worker found missing after the database was promoted or restored."""

    noticed_at: datetime
    keys: int = Field(description="How many the worker put back, as doubts.")
    since: datetime = Field(description="The loss began no earlier than this.")
    uncovered_until: datetime | None = Field(
        description="If set, claims between `since` and this time could not be put back."
    )
    resumed_at: datetime | None
    stops_payments: bool = Field(description="New keys get 503 until an operator resumes.")
    summary: str


class HistoryLosses(View):
    paused: bool = Field(description="One of the losses stops payments.")
    losses: list[HistoryLoss]


class Resumed(View):
    losses: list[str] = Field(description="Summaries of the losses that had stopped payments.")


class Problem(View, title="ProblemView"):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str = Field(description="If a field is at fault, this starts with its name.")
    code: str = Field(json_schema_extra={"enum": list(ERRORS)})
    error: dict[str, str]
    decided: Entry | None = Field(None, description=_EARLIER)
