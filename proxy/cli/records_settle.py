"""The options and the JSON output of `records settle`. proxy/doubts/reports has the logic."""

import re
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from proxy.admin.inputs import (
    BODILESS_STATUSES,
    OperatorError,
    ResponseInput,
    Text,
    TimeWithZone,
    WithReason,
)
from proxy.admin.operators import Operator
from proxy.admin.views import View, public_id
from proxy.doubts.decisions import DecisionRunner
from proxy.doubts.reports.csv_file import BadReport, Report, read_lines
from proxy.doubts.reports.plan import (
    AmbiguousRoute,
    BodyTemplate,
    MatchOptions,
    Plan,
    PlanItem,
    PlannedAction,
    open_records,
)
from proxy.messages import Response
from proxy.templates import is_json


class SettleOptions(WithReason):
    match: tuple[Text, Text]  # a remembered name, `key` or `attempt`; and a column
    where: list[tuple[Text, Text]]
    route: Text | None
    release_before: TimeWithZone | None
    release_after: TimeWithZone | None
    status: int
    headers: dict[str, str]
    body: Text | None
    separator: str | None = Field(min_length=1, max_length=1, pattern=r'[^"\r\n\w]')
    apply: bool

    @field_validator("body")
    @classmethod
    def _keeps_values_as_text(cls, body: str | None) -> str | None:
        if body and re.match(r"""\s*(\[|\{\s*["'])""", body) and not is_json(body):
            raise ValueError('expected JSON, with each column in quotes, as in {"id": "{Id}"}')
        return body

    @model_validator(mode="after")
    def _has_both_ends(self) -> Self:
        after, before = self.release_after, self.release_before
        if after and not (before and after < before):
            raise OperatorError("invalid", "release_after: expected a later --release-before too")
        return self

    def matching(self) -> MatchOptions:
        where = {name: [v for each, v in self.where if each == name] for name, _ in self.where}
        return MatchOptions(*self.match, where, self.release_before, self.release_after, self.route)


class PlannedDoubt(View):
    id: str
    key: str
    route: str
    value: str | None
    claimed_at: datetime
    deadline_at: datetime
    action: PlannedAction
    why: str
    status: int | None = None  # of the response to store
    body: str | None = None
    ok: bool | None = None  # null unless it was tried
    code: str | None = None
    detail: str | None = None


class SettlementPlan(View):
    applied: bool
    rows: int
    rows_picked: int
    complete: int
    release: int
    leave: int
    failed: int
    oldest_release: PlannedDoubt | None
    warnings: list[str]
    doubts: list[PlannedDoubt]


async def settle_report(
    operator: Operator, file: Path, encoding: str, options: SettleOptions
) -> SettlementPlan:
    try:
        plan = await _make_plan(operator, file, encoding, options)
    except BadReport as error:
        raise OperatorError("invalid", f"{file}: {error}. Nothing has changed.") from None
    except AmbiguousRoute as error:
        raise OperatorError("invalid", f"route: {error}") from None
    if options.apply:
        await plan.apply(DecisionRunner(operator.store, operator.name, options.reason))
    doubts = [_shown(item) for item in plan.items]
    counts = Counter("failed" if each.ok is False else each.action for each in doubts)
    releases = [each for each in doubts if each.action == "release" and each.ok is not False]
    return SettlementPlan(
        applied=options.apply,
        rows=plan.rows,
        rows_picked=plan.picked,
        complete=counts["complete"],
        release=counts["release"],
        leave=counts["leave"],
        failed=counts["failed"],
        oldest_release=min(releases, key=lambda each: each.claimed_at, default=None),
        warnings=list(plan.warnings()),
        doubts=doubts,
    )


async def _make_plan(operator: Operator, file: Path, encoding: str, options: SettleOptions) -> Plan:
    """Makes and checks every response too, so that a bad one is found before anything changes."""
    matching = options.matching()
    columns = [matching.column, *matching.where]
    report = Report(read_lines(file, encoding), columns, options.separator)
    text = "" if options.body is None and options.status in BODILESS_STATUSES else options.body
    template = BodyTemplate(report, text)
    headers = dict(options.headers)
    content_type = {name.lower(): value for name, value in headers.items()}.get("content-type")
    if text != "" and content_type is None:
        is_text = not template.is_json
        headers["Content-Type"] = "text/plain; charset=utf-8" if is_text else "application/json"

    def response_with(body: str) -> Response:
        given = {"status": options.status, "headers": headers, "body": body}
        return operator.response_to_store(ResponseInput.parse(given))

    response_with(text or "")  # A bad status or header is refused even if no row matches.
    plan = Plan(await open_records(operator.store, matching), report, matching)
    await plan.compare_with_completed(operator.store)
    for item in plan.items:
        if item.row:
            item.response = response_with(template.body_for(item.row, content_type or ""))
    return plan


def _shown(item: PlanItem) -> PlannedDoubt:
    record = item.record
    doubt = PlannedDoubt(
        id=public_id(record.id, record.attempt, record.reopened_at),
        key=record.key,
        route=record.route,
        value=item.value,
        claimed_at=record.claimed_at,
        deadline_at=record.deadline_at,
        action=item.action,
        why=item.why,
    )
    if item.response:
        doubt.status, doubt.body = item.response.status, item.response.body.decode()
    if item.result:
        doubt.ok = item.result.rejection is None
        if rejection := item.result.rejection:
            doubt.code, doubt.detail = rejection.code, rejection.detail
    return doubt
