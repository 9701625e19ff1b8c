"""`records settle`: from a report and the open records to a plan, and from that to decisions."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Self

from pydantic import Field, field_validator, model_validator

from proxy.admin.decisions import GivenAnswer, Reasoned
from proxy.admin.inputs import Moment, Text
from proxy.admin.operators import Operator
from proxy.admin.references import public_id
from proxy.admin.refusals import Refusal
from proxy.admin.views import View
from proxy.core.transitions import DOUBTFUL
from proxy.doubts.decisions import Ruling
from proxy.doubts.reports.csv_file import Report, ReportRow, trimmed
from proxy.doubts.reports.plan import Course, Criteria, Proposal, Settlement
from proxy.store.search import RecordDetails
from proxy.templates import fill

_COLUMN = re.compile(r'\{(?=\s*[^\s}])([^{}"]+)\}')


class SettleOrder(Reasoned):
    match: tuple[Text, Text]  # a remembered name, and a column
    where: list[tuple[Text, Text]]
    route: Text | None
    release_before: Moment | None
    release_after: Moment | None
    status: int
    headers: dict[str, str]
    body: Text | None
    separator: str | None = Field(min_length=1, max_length=1, pattern=r'[^"\r\n\w]')
    apply: bool

    @field_validator("body")
    @classmethod
    def _keeps_values_as_text(cls, body: str | None) -> str | None:
        if body and re.match(r"""\s*(\[|\{\s*["'])""", body) and not _is_json(body):
            raise ValueError('expected JSON, with each column in quotes, as in {"id": "{Id}"}')
        return body

    @model_validator(mode="after")
    def _has_a_span(self) -> Self:
        after, before = self.release_after, self.release_before
        if after and not (before and after < before):
            raise Refusal("invalid", "release_after: expected a later --release-before too")
        return self

    def criteria(self) -> Criteria:
        where = {name: [v for each, v in self.where if each == name] for name, _ in self.where}
        return Criteria(*self.match, where, self.release_before, self.release_after)


class PlannedDoubt(View):
    id: str
    key: str
    route: str
    value: str | None
    claimed_at: datetime
    deadline_at: datetime
    action: Course
    why: str
    status: int | None = None  # the answer to store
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


async def settle(me: Operator, lines: Iterable[str], order: SettleOrder) -> SettlementPlan:
    """Raises BadReport or Refusal before anything has changed."""
    criteria = order.criteria()
    report = Report(lines, [criteria.column, *criteria.where], order.separator)
    response_of = _answers(report, order)
    records = await _open_records(me, criteria.name, order.route)
    settlement = Settlement(records, report, criteria)
    doubts, rulings = [], []
    for proposal in settlement.proposals():
        doubts.append(doubt := _planned(proposal))
        if proposal.row:
            answer = response_of(proposal.row)
            doubt.status, doubt.body = answer.status, answer.body
            rulings.append(me.ruling(doubt.id, "complete", answer))
        elif proposal.course == "release":
            rulings.append(Ruling("release", proposal.record.id, proposal.record.attempt))
    if order.apply:
        fenced = [each._replace(unless_reopened=True) for each in rulings]
        acted_on = [each for each in doubts if each.action != "leave"]
        for doubt, result in zip(acted_on, await me.rule(fenced, order.reason), strict=True):
            doubt.ok, doubt.code, doubt.detail = result.ok, result.code, result.detail
    counted = [each for each in doubts if each.ok is not False]
    releases = [each for each in counted if each.action == "release"]
    return SettlementPlan(
        applied=order.apply,
        rows=settlement.rows,
        rows_picked=settlement.picked,
        complete=sum(each.action == "complete" for each in counted),
        release=len(releases),
        leave=sum(each.action == "leave" for each in counted),
        failed=len(doubts) - len(counted),
        oldest_release=min(releases, key=lambda each: each.claimed_at, default=None),
        warnings=list(_warnings(order, settlement, doubts)),
        doubts=doubts,
    )


async def _open_records(me: Operator, name: str, route: str | None) -> list[RecordDetails]:
    """Those of the one route whose doubts have that name."""
    records = [each async for each in me.store.search.open_records(route)]
    doubts = [each for each in records if each.state in DOUBTFUL]
    routes = sorted({each.route for each in doubts if name in (each.remembered or {})})
    if len(routes) > 1:
        raise Refusal(
            "invalid",
            f"route: the doubts of {', '.join(routes)} all remember {name}. "
            "Say with --route which of them this report is about.",
        )
    return [each for each in records if each.route in routes] if routes else records


def _answers(report: Report, order: SettleOrder) -> Callable[[ReportRow], GivenAnswer]:
    template = "" if order.body is None and order.status in (204, 205, 304) else order.body
    is_json = template is None or _is_json(template)
    places = {name: report.place_of(name) for name in _COLUMN.findall(template or "")}
    headers = dict(order.headers)
    if template != "" and "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = "application/json" if is_json else "text/plain; charset=utf-8"

    def answer(body: str) -> GivenAnswer:
        return GivenAnswer.parse({"status": order.status, "headers": headers, "body": body})

    def response_of(row: ReportRow) -> GivenAnswer:
        if template is None:
            return answer(json.dumps(report.named(row)))
        values = {name: trimmed(row.cells[place]) for name, place in places.items()}
        return answer(fill(template, values, _inside_json if is_json else str))

    answer(template or "")  # a bad status or header is refused even if no row matches
    return response_of


def _planned(proposal: Proposal) -> PlannedDoubt:
    record = proposal.record
    return PlannedDoubt(
        id=public_id(record.id, record.attempt),
        key=record.key,
        route=record.route,
        value=proposal.value,
        claimed_at=record.claimed_at,
        deadline_at=record.deadline_at,
        action=proposal.course,
        why=proposal.why,
    )


def _warnings(
    order: SettleOrder, settlement: Settlement, doubts: list[PlannedDoubt]
) -> Iterable[str]:
    actions = {each.action for each in doubts}
    if not any(each.value for each in doubts):
        on_route = f" of route {order.route}" if order.route else ""
        yield f"No doubt{on_route} remembers {order.match[0]}."
    if order.where and not settlement.picked:
        yield "No row passes --where."
    if order.release_before and settlement.flaw:
        yield f"Nothing is released: {settlement.flaw}."
    if "release" in actions and "complete" not in actions:
        yield f"No doubt is completed. Is this the right report, and {order.match[1]} the column?"
    if order.release_before and order.release_before > datetime.now(UTC):
        yield "--release-before lies ahead, and no report knows of payments that are yet to land."


def _inside_json(value: str) -> str:
    return json.dumps(value)[1:-1]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
