"""What an operator is shown, which is never a stored answer. It becomes the OpenAPI document."""

from datetime import datetime
from typing import Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field

from proxy.admin.inputs import PublicState
from proxy.admin.references import public_id
from proxy.core.records import NEVER_S
from proxy.core.transitions import DOUBTFUL
from proxy.doubts.decisions import Action
from proxy.store.search import AuditEntry, RecordDetails

EARLIER_DECISION = "The earlier decision that stands in the way, if there is one."

_LAPSED = "the proxy that held the request fell silent before it recorded an answer"
_REOPENED = "its completion was taken back; the audit trail says by whom, and why"
_NEXT = "The cursor of the next page, or null at the end. A page may be short, or empty, before."


class View(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RecordView(View):
    id: str = Field(description="Opaque. It names one attempt, and dies with that attempt.")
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
    status: int | None = Field(description="The stored answer's, once completed.")
    has_answer: bool = Field(description="False if open, erased or too large to keep.")
    claimed_at: datetime
    deadline_at: datetime = Field(description="No proxy sends this attempt after this time.")
    in_doubt_since: datetime | None
    completed_at: datetime | None
    expires_at: datetime | None = Field(description="Null if time alone never frees the key.")
    doubt_reason: str | None = Field(description="Why it is in doubt; null in other states.")
    release_needs_force: bool
    late_status: int | None = Field(description="The backend's success, if it came too late.")
    can_reopen: bool = Field(description="A probe or an operator completed it, not the backend.")
    reopened_at: datetime | None = Field(description="Since then, only a person can decide it.")
    probes: int = Field(description="How many times it has had its turn to be probed.")
    probed_at: datetime | None
    probe_result: str | None = Field(description="What the last probe found.")

    @classmethod
    def of(cls, row: RecordDetails, *, can_reopen: bool) -> Self:
        why = _REOPENED if row.reopened_at else row.doubt_reason or _LAPSED
        is_doubtful = row.state in DOUBTFUL
        never_expires = row.policy is not None and row.policy.ttl_s >= NEVER_S
        return cls(
            id=public_id(row.id, row.attempt),
            key=row.key,
            state=cast(PublicState, row.state.public),
            route=row.route,
            method=row.method,
            path=row.path,
            attempt=row.attempt,
            attempts=row.attempts,
            remembered=row.remembered,
            status=row.status,
            has_answer=row.has_answer,
            claimed_at=row.claimed_at,
            deadline_at=row.deadline_at,
            in_doubt_since=row.lease_until if is_doubtful else None,
            completed_at=row.completed_at,
            expires_at=None if never_expires else row.expires_at,
            doubt_reason=why if is_doubtful else None,
            release_needs_force=row.release_needs_force,
            late_status=row.late_status,
            can_reopen=can_reopen,
            reopened_at=row.reopened_at,
            probes=row.probes,
            probed_at=None if row.reopened_at else row.probed_at,  # release 2 set it far ahead
            probe_result=row.probe_result,
        )


class RecordPage(View):
    records: list[RecordView]
    next: str | None = Field(description=_NEXT)


class Entry(View):
    at: datetime
    actor: str = Field(description="An operator's name, a system user, `probe` or `proxy`.")
    action: str = Field(description="A decision's action, or `late_success`.")
    key: str
    route: str
    reason: str
    forced: bool = Field(description="It was a release with `force`.")
    attempt: str
    record: str = Field(description="The record's id at the time.")

    @classmethod
    def of(cls, row: AuditEntry) -> Self:
        shown = {name: getattr(row, name) for name in cls.model_fields if name != "record"}
        return cls(**shown, record=public_id(row.record_id, row.attempt))


class AuditPage(View):
    entries: list[Entry]
    next: str | None = Field(description="The cursor of the next page, or null at the end.")


class Decided(View):
    action: Action
    id: str
    key: str
    state: Literal["absent", "completed", "in_doubt"] = Field(description="After the decision.")


class BulkResult(View):
    id: str
    action: Action
    ok: bool
    code: str | None = Field(
        description="Null if `ok`; else as a single decision's problem has it."
    )
    detail: str | None
    key: str | None = Field(description="Null if the id names no record.")
    decided: Entry | None = Field(description=EARLIER_DECISION)


class BulkResults(View):
    dry_run: bool
    results: list[BulkResult] = Field(description="One for each decision, in the same order.")
