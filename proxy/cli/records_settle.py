"""`records settle`: its options, its output, and carrying out what doubts/reports plans."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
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
from proxy.cli.records_text import time_text
from proxy.cli.tables import table
from proxy.core.transitions import DOUBTFUL
from proxy.doubts.decisions import DecisionRunner, ManualDecision
from proxy.doubts.reports.csv_file import BadReport, Report, ReportRow, cell_value, read_lines
from proxy.doubts.reports.plan import NOT_IN_REPORT, MatchOptions, Plan, PlanItem, PlannedAction
from proxy.errors import printable
from proxy.messages import Response
from proxy.store.search import RecordDetails
from proxy.templates import fill_body, is_json

_COLUMN_PLACEHOLDER = re.compile(r'\{(?=\s*[^\s}])([^{}"]+)\}')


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
    matching = options.matching()
    try:
        columns = [matching.column, *matching.where]
        report = Report(read_lines(file, encoding), columns, options.separator)
        response_for = _response_maker(operator, report, options)
        plan = Plan(await _open_records(operator, matching), report, matching)
    except BadReport as error:
        raise OperatorError("invalid", f"{file}: {error}. Nothing has changed.") from None
    await plan.compare_with_other_records(operator.store)

    # Every response is made first, so that a bad one is found before anything changes.
    doubts, decisions = [], []
    for item in plan.items:
        response = response_for(item.row) if item.row else None
        doubts.append(_shown(item, response))
        if item.action != "leave":
            decision = ManualDecision(item.action, item.record.id, item.record.attempt)
            decisions.append(decision._replace(response=response, unless_reopened=True))
    if options.apply:
        runner = DecisionRunner(operator.store, operator.name, options.reason)
        decided = [each for each in doubts if each.action != "leave"]
        for doubt, result in zip(decided, await runner.apply(decisions), strict=True):
            doubt.ok = result.rejection is None
            if result.rejection:
                doubt.code, doubt.detail = result.rejection.code, result.rejection.detail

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


async def _open_records(operator: Operator, options: MatchOptions) -> list[RecordDetails]:
    """The open records of the one route whose doubts remember the value to match."""
    records = [each async for each in operator.store.search.open_records(options.route)]
    doubts = [each for each in records if each.state in DOUBTFUL]
    routes = sorted({each.route for each in doubts if options.name in each.placeholders()})
    if len(routes) > 1:
        raise OperatorError(
            "invalid",
            f"route: the doubts of {', '.join(routes)} all remember {options.name}. "
            "Say with --route which of them this report is about.",
        )
    return [each for each in records if each.route in routes] if routes else records


def _response_maker(
    operator: Operator, report: Report, options: SettleOptions
) -> Callable[[ReportRow], Response]:
    """Returns a function that makes a row's response. With no --body, that is the row as JSON."""
    template = "" if options.body is None and options.status in BODILESS_STATUSES else options.body
    indexes = {name: report.index_of(name) for name in _COLUMN_PLACEHOLDER.findall(template or "")}
    headers = dict(options.headers)
    content_type = {name.lower(): value for name, value in headers.items()}.get("content-type")
    if template != "" and content_type is None:
        is_text = template is not None and not is_json(template)
        headers["Content-Type"] = "text/plain; charset=utf-8" if is_text else "application/json"

    def response_with(body: str) -> Response:
        given = {"status": options.status, "headers": headers, "body": body}
        return operator.response_to_store(ResponseInput.parse(given))

    def response_for(row: ReportRow) -> Response:
        if template is None:
            return response_with(json.dumps(report.named(row)))
        values = {name: cell_value(row.cells[index]) for name, index in indexes.items()}
        return response_with(fill_body(template, values, content_type or ""))

    response_with(template or "")  # A bad status or header is refused even if no row matches.
    return response_for


def _shown(item: PlanItem, response: Response | None) -> PlannedDoubt:
    record = item.record
    return PlannedDoubt(
        id=public_id(record.id, record.attempt, record.reopened_at),
        key=record.key,
        route=record.route,
        value=item.value,
        claimed_at=record.claimed_at,
        deadline_at=record.deadline_at,
        action=item.action,
        why=item.why,
        status=response.status if response else None,
        body=response.body.decode() if response else None,
    )


def plan_text(plan: SettlementPlan) -> Iterator[str]:
    listed = [each for each in plan.doubts if each.why != NOT_IN_REPORT]
    rows = [("ACTION", "VALUE", "KEY", "ID", "WHY")]
    for each in sorted(listed, key=lambda each: (each.ok is False, each.action)):
        action = "FAILED" if each.ok is False else each.action
        rows.append((action, each.value or "-", each.key, each.id, each.detail or each.why))
    if listed:
        yield from table(rows)
        yield ""
    yield f"The report has {plan.rows:,} rows, of which {plan.rows_picked:,} may complete a doubt."
    totals = f"Would complete {plan.complete:,}, release {plan.release:,} and leave {plan.leave:,}"
    if plan.applied:
        totals = f"Completed {plan.complete:,}, released {plan.release:,} and left {plan.leave:,}"
    if absent := len(plan.doubts) - len(listed):
        totals += f" ({absent:,} not in the report)"
    yield f"{totals}. {plan.failed:,} failed." if plan.failed else f"{totals}."
    if first := next((each for each in plan.doubts if each.action == "complete"), None):
        yield printable(f"The response for {first.value}: {first.status} {first.body}")
    if oldest := plan.oldest_release:
        yield printable(
            f"The oldest release is {oldest.value} (key {oldest.key}), claimed at "
            f"{time_text(oldest.claimed_at)}. The report must reach back that far."
        )
    yield from (printable(f"Warning: {each}") for each in plan.warnings)
    if not plan.applied:
        yield "Nothing has changed. To carry this out, add --apply."
