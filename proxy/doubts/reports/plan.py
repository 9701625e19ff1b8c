"""Choosing an action for each doubt from a provider's report, and carrying the plan out.

A doubt is completed if exactly one row matches it, and that row neither failed nor could be another
payment's. It is released if its value appears nowhere in an undamaged report that lists some record
of its route. Whatever is unclear is left to a person, with the reason.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from proxy.core.transitions import DOUBTFUL, State
from proxy.doubts.decisions import DecisionResult, DecisionRunner, ManualDecision
from proxy.doubts.reports.csv_file import Report, ReportRow, cell_value, folded, trimmed
from proxy.doubts.reports.mentions import Mentions, is_overwritten
from proxy.messages import Response
from proxy.rules.status_words import meaning_of_word
from proxy.store import Store
from proxy.store.search import ANY_NAME, RecordDetails
from proxy.templates import fill_body, is_json

PlannedAction = Literal["complete", "release", "leave"]

NOT_IN_REPORT = "it is not in the report"

_COLUMN_PLACEHOLDER = re.compile(r'\{(?=\s*[^\s}])([^{}"]+)\}')
_STATUS_COLUMN = re.compile(r"status|state|result|outcome|type", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # CaptureFailed has two.
_OWN_NAMES = ("key", "attempt")  # Every record has these, whatever its route remembers.
_VALUES_AT_ONCE = 1000


class AmbiguousRoute(Exception):
    """The report could be about any of several routes. The message names them."""


@dataclass(frozen=True)
class MatchOptions:
    name: str  # of the remembered value, or `key` or `attempt`
    column: str
    where: Mapping[str, Sequence[str]]  # each column must have one of its values
    release_before: datetime | None = None
    release_after: datetime | None = None
    route: str | None = None


@dataclass
class PlanItem:
    record: RecordDetails
    value: str | None
    action: PlannedAction
    why: str
    row: ReportRow | None = None  # the row that completes it
    response: Response | None = None  # what to store, made from that row
    result: DecisionResult | None = None  # set once the action has been tried


@dataclass
class _Findings:
    rows: int = 0
    picked: int = 0  # rows that pass `where`
    picked_rows: Counter[str] = field(default_factory=Counter)  # by the records' values
    first_row: dict[str, ReportRow] = field(default_factory=dict)
    in_column: set[str] = field(default_factory=set)
    in_ragged_row: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)  # what a value's first row says
    # The column's other values, kept only until the report is seen to list one of the doubts.
    others: dict[str, None] = field(default_factory=dict)
    lists_a_record: bool = False
    damage: str | None = None  # If the report is damaged, a value's absence from it proves nothing.


class Plan:
    """Reads the whole report when it is created, but keeps only the rows that match a record.

    Call `compare_with_completed` before showing or applying it.
    """

    def __init__(
        self, records: Sequence[RecordDetails], report: Report, options: MatchOptions
    ) -> None:
        self._options = options
        values = [value for each in records if (value := self._value_of(each))]
        self._record_counts = Counter(map(folded, values))
        self._with_zeros = {
            each.lstrip("0") for each in self._record_counts if each.startswith("0")
        }
        self._with_markers = {cell_value(v) for v in self._record_counts if cell_value(v) != v}
        self._doubts = [each for each in records if each.state in DOUBTFUL]
        self._paid_on: dict[str, str] = {}  # the route of a completed record with this value
        self._has_unreadable = False
        self._mentions = Mentions(values if options.release_before else ())
        self._found = found = self._read(report, values)
        self.rows, self.picked = found.rows, found.picked
        self.items = [self._plan_for(each) for each in self._doubts]

    async def compare_with_completed(self, store: Store) -> None:
        """A completed record may own a matching row, or show that this is the right report."""
        found, name = self._found, self._options.name
        routes = {each.record.route for each in self.items if each.value}
        others = list(reversed(found.others))  # The newest rows are likeliest to have a record.
        for at in range(0, len(others) if routes else 0, _VALUES_AT_ONCE):
            records = await store.search.find_by_values(name, others[at : at + _VALUES_AT_ONCE])
            if any(each.route in routes and each.state is State.COMPLETED for each in records):
                found.lists_a_record = True
                break

        matched = {each.value for each in self.items if each.row and each.value}
        in_rows = {cell_value(each.row.cells[self._index]) for each in self.items if each.row}
        # The index heeds letter case, and a report's rows are matched without it.
        spellings = {form for v in matched | in_rows for form in (v, v.lower(), v.upper())}
        if matched and name != "attempt":
            under = name if name == "key" else ANY_NAME
            for each in await store.search.find_by_values(under, spellings):
                if each.state is State.COMPLETED:
                    values = [each.key] if name == "key" else (each.remembered or {}).values()
                    self._paid_on |= dict.fromkeys(map(folded, values), each.route)
        if name not in _OWN_NAMES and (matched or (others and not found.lists_a_record)):
            await self._compare_with_unindexed(store, routes)
        self.items = [self._plan_for(each) for each in self._doubts]

    async def _compare_with_unindexed(self, store: Store, routes: set[str]) -> None:
        found = self._found
        async for route, remembered in store.doubts.completed_without_index():
            if remembered is None:
                self._has_unreadable = True
                continue
            for value in found.first_row.keys() & map(folded, remembered.values()):
                self._paid_on[value] = route
            if route in routes and remembered.get(self._options.name, "").strip() in found.others:
                found.lists_a_record = True

    async def apply(self, runner: DecisionRunner) -> None:
        """Each item that completes a doubt must have been given its `response`."""
        items, decisions = [], []
        for item in self.items:
            if item.action != "leave":
                decision = ManualDecision(item.action, item.record.id, item.record.attempt)
                decisions.append(decision._replace(response=item.response, unless_reopened=True))
                items.append(item)
        for item, result in zip(items, await runner.apply(decisions), strict=True):
            item.result = result

    def warnings(self) -> Iterator[str]:
        """Signs that the operator has the wrong report or the wrong options."""
        options, actions = self._options, {each.action for each in self.items}
        if not any(each.value for each in self.items):
            on_route = f" of route {options.route}" if options.route else ""
            yield f"No doubt{on_route} remembers {options.name}."
        if options.where and not self.picked:
            yield "No row passes --where."
        if options.release_before and self._found.damage:
            yield f"Nothing is released: {self._found.damage}."
        elif options.release_before and not self._found.lists_a_record:
            yield "Nothing is released: the report lists none of the route's live records."
        if "release" in actions and "complete" not in actions:
            column = options.column
            yield f"No doubt is completed. Is this the right report, and {column} the column?"
        if options.release_before and options.release_before > datetime.now(UTC):
            yield (
                "--release-before lies ahead, and no report knows of payments that are yet to land."
            )

    def _value_of(self, record: RecordDetails) -> str | None:
        return trimmed(_values_of(record).get(self._options.name, "")) or None

    def _read(self, report: Report, values: list[str]) -> _Findings:
        found, mentions, options = _Findings(), self._mentions, self._options
        self._index = index = report.index_of(options.column)
        of_doubts = {folded(self._value_of(each) or "") for each in self._doubts} - {""}
        where: defaultdict[int, set[str]] = defaultdict(set)
        for column, allowed in options.where.items():
            where[report.index_of(column)].update(map(folded, allowed))
        has_values, last_cell = False, ""
        mentions.note_text(report.title)
        for row in report.rows():
            cells = row.cells
            as_written = cell_value(cells[index]) if index < len(cells) else ""
            value = folded(as_written)
            if row.is_summary:  # It is searched all the same, in case it is a payment after all.
                mentions.note_row(cells)
                if not row.is_ragged and value in self._record_counts:
                    found.in_ragged_row.add(value)
                continue
            found.rows += 1
            if row.is_ragged:
                in_row = (folded(cell_value(cell)) for cell in cells)
                found.in_ragged_row.update(self._record_counts.keys() & in_row)
                found.damage = found.damage or (
                    f"line {row.line} has {len(cells)} cells and the header has "
                    f"{len(report.columns)}. Mend that line, or delete it if it is only a footer"
                )
                continue
            is_picked = all(folded(cell_value(cells[n])) in allowed for n, allowed in where.items())
            found.picked += is_picked
            if value in self._record_counts:
                found.in_column.add(value)
                if is_picked:
                    found.picked_rows[value] += 1
                    if found.first_row.setdefault(value, row) is row and (
                        failure := _failure_in(report, row, {index, *where})
                    ):
                        found.failures[value] = failure
            if options.release_before:
                if value in of_doubts:
                    found.lists_a_record, found.others = True, {}
                elif value and not found.lists_a_record:
                    found.others[as_written] = None
                mentions.note_row(cells)
                last_cell = value if index == len(cells) - 1 else ""
                if value:
                    has_values = True
                    mentions.note_cell(value)
                    if not found.damage and is_overwritten(value):
                        found.damage = (
                            f"line {row.line} has {as_written[:40]!r}, which a "
                            "spreadsheet has rewritten. Use the report as the provider made it"
                        )
        if report.ends_in_mid_line and last_cell:  # The last value may be cut short.
            mentions.seen.update(each for each in values if folded(each).startswith(last_cell))
        if not has_values:
            found.damage = found.damage or f"no row has a value under {options.column!r}"
        return found

    def _plan_for(self, record: RecordDetails) -> PlanItem:
        if (value := self._value_of(record)) is None:
            sealed = "its values are sealed under a key that is not in encryption.keys"
            absent = f"it remembers no {self._options.name}"
            return PlanItem(record, None, "leave", sealed if record.remembered is None else absent)
        if why := self._why_ambiguous(record, folded(value)):
            return PlanItem(record, value, "leave", why)
        if row := self._found.first_row.get(folded(value)):
            if why := self._why_not_complete(folded(value)):
                return PlanItem(record, value, "leave", f"line {row.line} matches, but {why}")
            return PlanItem(record, value, "complete", f"line {row.line}", row)
        if why := self._why_not_release(record, value):
            return PlanItem(record, value, "leave", why)
        return PlanItem(record, value, "release", "it stands in no row")

    def _why_ambiguous(self, record: RecordDetails, value: str) -> str | None:
        rows = self._found.picked_rows[value]
        if record.reopened_at:
            return "it has been reopened"
        if self._record_counts[value] > 1:
            return f"{self._record_counts[value]} open records have this value"
        if rows > 1:
            return f"{rows} rows match, the first on line {self._found.first_row[value].line}"
        if value in self._found.in_ragged_row:
            return "it stands in a total, or in a row with too few or too many cells"
        if rows and value in self._with_zeros:
            return "another open record has this value with leading zeros"
        if rows and value in self._with_markers:
            return "another open record has this value with what looks like a text marker"
        return None

    def _why_not_complete(self, value: str) -> str | None:
        if failure := self._found.failures.get(value):
            return failure
        if route := self._paid_on.get(value):
            return f"a completed record of route {route} has this value too"
        if self._has_unreadable:
            return "it may be that of a completed record whose key is not in encryption.keys"
        return None

    def _why_not_release(self, record: RecordDetails, value: str) -> str | None:
        before, after = self._options.release_before, self._options.release_after
        if folded(value) in self._found.in_column:
            return "it stands only in rows that --where leaves out"
        if before is None:
            return NOT_IN_REPORT
        if value in self._mentions.seen:
            return "it may stand in the report, in another spelling or column"
        if self._found.damage:
            return "it was not found, but the report is flawed"
        if not self._found.lists_a_record:
            return "it was not found, but neither was any other record of its route"
        if self._options.name == "attempt" and record.attempts > 1:
            return "an earlier attempt with another id may have been paid"
        if record.deadline_at >= before or (after and record.deadline_at <= after):
            return "it is not in the report, but its deadline is outside the span"
        if record.policy is None:
            return "its terms cannot be read"
        if record.release_needs_force:
            return "releasing it takes force"
        return None


def _values_of(record: RecordDetails) -> dict[str, str]:
    return {**(record.remembered or {}), "key": record.key, "attempt": record.attempt}


def _failure_in(report: Report, row: ReportRow, ignored: set[int]) -> str | None:
    """A status may be a phrase. Other columns count only as a whole, since they hold names too."""
    for index, (column, cell) in enumerate(zip(report.columns, row.cells, strict=False)):
        text = cell_value(cell)
        words = _WORD.findall(text) if _STATUS_COLUMN.search(column) else []
        # Other words for pending mean something else in a phrase, as in "Payment Received".
        in_phrase = any(meaning_of_word(w) == "failed" or w.lower() == "pending" for w in words)
        if index not in ignored and (in_phrase or meaning_of_word(text) in ("failed", "pending")):
            return f"it has {text[:40]!r} under {column!r}"
    return None


async def open_records(store: Store, options: MatchOptions) -> list[RecordDetails]:
    """The open records of the one route whose doubts remember the value to match.

    Records in flight are included, because a row with their value may be their payment.
    """
    records = [each async for each in store.search.open_records(options.route)]
    doubts = [each for each in records if each.state in DOUBTFUL]
    routes = sorted({each.route for each in doubts if options.name in _values_of(each)})
    if len(routes) > 1:
        raise AmbiguousRoute(
            f"the doubts of {', '.join(routes)} all remember {options.name}. "
            "Say with --route which of them this report is about."
        )
    return [each for each in records if each.route in routes] if routes else records


class BodyTemplate:
    """Makes a response body from a row. With no template, the body is the whole row as JSON."""

    def __init__(self, report: Report, template: str | None) -> None:
        self._report, self._template = report, template
        self.is_json = template is None or is_json(template)
        names = _COLUMN_PLACEHOLDER.findall(template or "")
        self._indexes = {name: report.index_of(name) for name in names}

    def body_for(self, row: ReportRow, content_type: str) -> str:
        if self._template is None:
            return json.dumps(self._report.named(row))
        values = {name: cell_value(row.cells[index]) for name, index in self._indexes.items()}
        return fill_body(self._template, values, content_type)
