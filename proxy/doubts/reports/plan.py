"""Choosing an action for each doubt from a provider's report.

A doubt is completed if exactly one row matches it, and that row neither failed nor could be another
payment's. It is released if its value appears nowhere in an undamaged report that lists some record
of its route. Whatever is unclear is left to a person, with the reason.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from proxy.core.transitions import DOUBTFUL, State
from proxy.doubts.reports.csv_file import Report, ReportRow, cell_value, folded, trimmed
from proxy.doubts.reports.mentions import Mentions, is_overwritten
from proxy.rules.status_words import meaning_of_word
from proxy.store import Store
from proxy.store.search import ANY_NAME, RecordDetails

PlannedAction = Literal["complete", "release", "leave"]

NOT_IN_REPORT = "it is not in the report"

# A check of the address or the security code can fail though the payment succeeds.
_STATUS_COLUMN = re.compile(
    r"^(?!.*(avs|cv[vc])).*(status|state|result|outcome|response|type)", re.IGNORECASE | re.DOTALL
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # CaptureFailed has two.
_VALUES_AT_ONCE = 1000


class MatchOptions(NamedTuple):
    name: str  # of the remembered value, or `key` or `attempt`
    column: str
    where: Mapping[str, Sequence[str]]  # each column must have one of its values
    release_before: datetime | None = None
    release_after: datetime | None = None
    route: str | None = None


class PlanItem(NamedTuple):
    record: RecordDetails
    value: str | None
    action: PlannedAction
    why: str
    row: ReportRow | None = None  # the row that completes it


class Plan:
    """Reads the whole report when it is created, but keeps only the rows that match a record.

    `records` are one route's open records. Those in flight count too, because a row with their
    value may be their payment. Call `compare_with_other_records` before acting on `items`.
    """

    def __init__(
        self, records: Sequence[RecordDetails], report: Report, options: MatchOptions
    ) -> None:
        self._options, self._report, self._index = options, report, report.index_of(options.column)
        self._where: defaultdict[int, set[str]] = defaultdict(set)
        for column, allowed in options.where.items():
            self._where[report.index_of(column)].update(map(folded, allowed))
        self._doubts = [each for each in records if each.state in DOUBTFUL]
        self._values = [value for each in records if (value := self._value_of(each))]
        self.rows = self.picked = 0  # The picked rows are those that pass `where`.

        # What is known of each record's value. These are keyed by the folded value.
        self._record_counts = Counter(map(folded, self._values))
        self._row_counts: Counter[str] = Counter()  # picked rows; 0 if it is only in others
        self._first_rows: dict[str, ReportRow] = {}
        self._in_odd_row: set[str] = set()
        self._objections: dict[str, str] = {}  # why its row may be another payment's

        # What shows whether a value that is in no row was really not paid.
        self._mentions = Mentions(self._values if options.release_before else ())
        self._damage: str | None = None
        self._lists_a_record = False
        self._other_values: dict[str, None] = {}  # kept only until it lists a record

        for value in self._record_counts:
            like = "another open record has this value with"
            if value.startswith("0"):
                self._objections[value.lstrip("0")] = f"{like} leading zeros"
            if cell_value(value) != value:
                self._objections[cell_value(value)] = f"{like} what looks like a text marker"
        self._read()

    @property
    def items(self) -> list[PlanItem]:
        return [self._plan_for(each) for each in self._doubts]

    async def compare_with_other_records(self, store: Store) -> None:
        """Another record may own a matching row, or show that this is the right report."""
        name = self._options.name
        routes = {each.route for each in self._doubts if self._value_of(each)}
        others = list(reversed(self._other_values))  # The newest are likeliest to have a record.
        for at in range(0, len(others) if routes else 0, _VALUES_AT_ONCE):
            records = await store.search.find_by_values(name, others[at : at + _VALUES_AT_ONCE])
            if any(each.route in routes and each.state is State.COMPLETED for each in records):
                self._lists_a_record = True
                break

        matched = [each for each in self.items if each.row]
        if matched and name != "attempt":
            await self._look_for_other_owners(store, matched)
        if name not in ("key", "attempt") and (matched or (others and not self._lists_a_record)):
            await self._compare_with_unindexed(store, routes)

    def warnings(self) -> Iterator[str]:
        """Signs that the operator has the wrong report or the wrong options."""
        options, actions = self._options, {each.action for each in self.items}
        if not any(map(self._value_of, self._doubts)):
            on_route = f" of route {options.route}" if options.route else ""
            yield f"No doubt{on_route} remembers {options.name}."
        if options.where and not self.picked:
            yield "No row passes --where."
        if options.release_before and self._damage:
            yield f"Nothing is released: {self._damage}."
        elif options.release_before and not self._lists_a_record:
            yield "Nothing is released: the report lists none of the route's live records."
        if "release" in actions and "complete" not in actions:
            column = options.column
            yield f"No doubt is completed. Is this the right report, and {column} the column?"
        if options.release_before and options.release_before > datetime.now(UTC):
            yield (
                "--release-before lies ahead, and no report knows of payments that are yet to land."
            )

    async def _look_for_other_owners(self, store: Store, matched: list[PlanItem]) -> None:
        doubts = {folded(each.value or ""): each.record for each in matched}
        written = {each.value or "" for each in matched}
        written |= {cell_value(self._first_rows[value].cells[self._index]) for value in doubts}
        # The index heeds letter case, and a report's rows are matched without it.
        spellings = {form for each in written for form in (each, each.lower(), each.upper())}
        by_key = self._options.name == "key"
        for other in await store.search.find_by_values("key" if by_key else ANY_NAME, spellings):
            values = [other.key] if by_key else (other.remembered or {}).values()
            for value in doubts.keys() & map(folded, values):
                doubt, owner = doubts[value], f"record of route {other.route} has this value too"
                if other.state is State.COMPLETED:
                    self._objections[value] = f"a completed {owner}"
                # A sale comes before its refund, so of two open records only the later must wait.
                elif other.route != doubt.route and other.claimed_at <= doubt.claimed_at:
                    self._objections[value] = f"an earlier open {owner}"

    async def _compare_with_unindexed(self, store: Store, routes: set[str]) -> None:
        has_unreadable = False
        async for route, remembered in store.doubts.completed_without_index():
            if remembered is None:
                has_unreadable = True
                continue
            for value in self._first_rows.keys() & map(folded, remembered.values()):
                self._objections[value] = f"a completed record of route {route} has this value too"
            value = remembered.get(self._options.name, "").strip()
            self._lists_a_record |= route in routes and value in self._other_values
        if has_unreadable:
            why = "it may be that of a completed record whose key is not in encryption.keys"
            self._objections = dict.fromkeys(self._first_rows, why) | self._objections

    def _value_of(self, record: RecordDetails) -> str | None:
        return trimmed(record.placeholders().get(self._options.name, "")) or None

    def _read(self) -> None:
        report, index, mentions = self._report, self._index, self._mentions
        of_doubts = {folded(self._value_of(each) or "") for each in self._doubts} - {""}
        has_values, last_cell = False, ""
        for cells in report.titles:  # They may be a section of payments with fewer columns.
            mentions.note_row(cells)
        for row in report.rows():
            self.rows += not row.is_summary
            if row.is_summary or row.is_ragged:
                self._note_odd_row(row)
                continue
            as_written = cell_value(row.cells[index])
            value = folded(as_written)
            self._match(row, value)
            if not self._options.release_before:
                continue
            mentions.note_row(row.cells)
            last_cell = value if index == len(row.cells) - 1 else ""
            if not value:
                continue
            has_values = True
            mentions.note_cell(as_written)
            if value in of_doubts:
                self._lists_a_record, self._other_values = True, {}
            elif not self._lists_a_record:
                self._other_values[as_written] = None
            if not self._damage and is_overwritten(value):
                self._damage = (
                    f"line {row.line} has {as_written[:40]!r}, which a spreadsheet has rewritten. "
                    "Use the report as the provider made it"
                )
        if report.ends_in_mid_line and last_cell:  # The last value may be cut short.
            mentions.seen.update(v for v in self._values if folded(v).startswith(last_cell))
        if not has_values:
            self._damage = self._damage or f"no row has a value under {self._options.column!r}"

    def _match(self, row: ReportRow, value: str) -> None:
        is_picked = all(folded(cell_value(row.cells[n])) in ok for n, ok in self._where.items())
        self.picked += is_picked
        if value in self._record_counts:
            self._row_counts[value] += is_picked
            if is_picked:
                self._first_rows.setdefault(value, row)

    def _note_odd_row(self, row: ReportRow) -> None:
        if row.is_summary:  # It is searched all the same, in case it is a payment after all.
            self._mentions.note_row(row.cells)
            cells = [] if row.is_ragged else [row.cells[self._index]]
        else:
            cells = row.cells
            self._damage = self._damage or (
                f"line {row.line} has {len(cells)} cells and the header has "
                f"{len(self._report.columns)}. Mend that line, or delete it if it is only a footer"
            )
        self._in_odd_row |= self._record_counts.keys() & map(folded, map(cell_value, cells))

    def _plan_for(self, record: RecordDetails) -> PlanItem:
        if (value := self._value_of(record)) is None:
            sealed = "its values are sealed under a key that is not in encryption.keys"
            absent = f"it remembers no {self._options.name}"
            return PlanItem(record, None, "leave", sealed if record.remembered is None else absent)
        if why := self._why_ambiguous(record, folded(value)):
            return PlanItem(record, value, "leave", why)
        if row := self._first_rows.get(folded(value)):
            if why := self._failure_in(row) or self._objections.get(folded(value)):
                return PlanItem(record, value, "leave", f"line {row.line} matches, but {why}")
            return PlanItem(record, value, "complete", f"line {row.line}", row)
        if why := self._why_not_release(record, value):
            return PlanItem(record, value, "leave", why)
        return PlanItem(record, value, "release", "it stands in no row")

    def _why_ambiguous(self, record: RecordDetails, value: str) -> str | None:
        if record.reopened_at:
            return "it has been reopened"
        if self._record_counts[value] > 1:
            return f"{self._record_counts[value]} open records have this value"
        if (rows := self._row_counts[value]) > 1:
            return f"{rows} rows match, the first on line {self._first_rows[value].line}"
        if value in self._in_odd_row:
            return "it stands in a total, or in a row with too few or too many cells"
        return None

    def _failure_in(self, row: ReportRow) -> str | None:
        """A status may be a phrase. Other columns hold names too, so they count only as a whole."""
        for index, (column, cell) in enumerate(zip(self._report.columns, row.cells, strict=False)):
            if index == self._index or index in self._where:
                continue
            text = cell_value(cell)
            words = _WORD.findall(text) if _STATUS_COLUMN.search(column) else []
            if _is_unpaid_phrase(words) or meaning_of_word(text) not in ("done", None):
                return f"it has {text[:40]!r} under {column!r}"
        return None

    def _why_not_release(self, record: RecordDetails, value: str) -> str | None:
        before, after = self._options.release_before, self._options.release_after
        if folded(value) in self._row_counts:
            return "it stands only in rows that --where leaves out"
        if before is None:
            return NOT_IN_REPORT
        if value in self._mentions.seen:
            return "it may stand in the report, in another spelling or column"
        if self._damage:
            return "it was not found, but the report is flawed"
        if not self._lists_a_record:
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


def _is_unpaid_phrase(words: list[str]) -> bool:
    """Other words for pending mean something else in a phrase, as in "Payment Received"."""
    for before, word in pairwise(["", *map(str.lower, words)]):
        meaning = None if (before, word) == ("no", "error") else meaning_of_word(word)
        if meaning in ("failed", "unpaid") or word == "pending" or (before == "not" and meaning):
            return True
    return False
