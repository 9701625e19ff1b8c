"""What a provider's report says of each doubt. Whatever is unclear is left to a person."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from proxy.core.transitions import DOUBTFUL
from proxy.doubts.reports.csv_file import Report, ReportRow, folded, trimmed
from proxy.doubts.reports.mentions import Mentions, is_lost
from proxy.store.search import RecordDetails

Course = Literal["complete", "release", "leave"]

NOT_IN_REPORT = "it is not in the report"


@dataclass(frozen=True)
class Criteria:
    name: str  # of the remembered value
    column: str
    where: Mapping[str, Sequence[str]]  # each column must have one of its values
    release_before: datetime | None = None
    release_after: datetime | None = None


class Proposal(NamedTuple):
    record: RecordDetails
    value: str | None
    course: Course
    why: str
    row: ReportRow | None = None


@dataclass
class _Findings:
    rows: int = 0
    picked: int = 0
    picked_rows: Counter[str] = field(default_factory=Counter)  # of the wanted values only
    first_row: dict[str, ReportRow] = field(default_factory=dict)
    in_column: set[str] = field(default_factory=set)
    in_ragged_row: set[str] = field(default_factory=set)
    flaw: str | None = None  # why a value's absence proves nothing


class Settlement:
    """Reads the whole report when made, and keeps only the rows of these open records."""

    def __init__(
        self, records: Sequence[RecordDetails], report: Report, criteria: Criteria
    ) -> None:
        self._records, self._criteria = records, criteria
        values = [value for each in records if (value := self._value_of(each))]
        self._holders = Counter(map(folded, values))
        self._with_zeros = {each.lstrip("0") for each in self._holders if each.startswith("0")}
        self._mentions = Mentions(values if criteria.release_before else ())
        self._found = found = self._read(report, values)
        self.rows, self.picked, self.flaw = found.rows, found.picked, found.flaw

    def proposals(self) -> list[Proposal]:
        doubts = (each for each in self._records if each.state in DOUBTFUL)
        return [self._propose(each, self._value_of(each)) for each in doubts]

    def _value_of(self, record: RecordDetails) -> str | None:
        return trimmed((record.remembered or {}).get(self._criteria.name, "")) or None

    def _read(self, report: Report, values: list[str]) -> _Findings:
        found, mentions, criteria = _Findings(), self._mentions, self._criteria
        place = report.place_of(criteria.column)
        where: defaultdict[int, set[str]] = defaultdict(set)
        for column, allowed in criteria.where.items():
            where[report.place_of(column)].update(map(folded, allowed))
        has_values, last_cell = False, ""
        mentions.note_text(report.title)
        for row in report.rows():
            cells = row.cells
            found.rows += 1
            value = folded(cells[place]) if place < len(cells) else ""
            if row.is_ragged:
                found.in_ragged_row.update(self._holders.keys() & map(folded, cells))
                found.flaw = found.flaw or (
                    f"line {row.line} has {len(cells)} cells and the header has "
                    f"{len(report.columns)}. Mend that line, or delete it if it is only a footer"
                )
                continue
            is_picked = all(folded(cells[n]) in allowed for n, allowed in where.items())
            found.picked += is_picked
            if value in self._holders:
                found.in_column.add(value)
                if is_picked:
                    found.picked_rows[value] += 1
                    found.first_row.setdefault(value, row)
            if criteria.release_before:
                mentions.note_text(" ".join(cells))
                last_cell = value if place == len(cells) - 1 else ""
                if value:
                    has_values = True
                    mentions.note_cell(value)
                    if not found.flaw and is_lost(value):
                        found.flaw = (
                            f"line {row.line} has {trimmed(cells[place])[:40]!r}, which a "
                            "spreadsheet has rewritten. Use the report as the provider made it"
                        )
        if report.ends_in_mid_line and last_cell:  # it may be cut short
            mentions.seen.update(each for each in values if folded(each).startswith(last_cell))
        if not has_values:
            found.flaw = found.flaw or f"no row has a value under {criteria.column!r}"
        return found

    def _propose(self, record: RecordDetails, value: str | None) -> Proposal:
        if value is None:
            sealed = "its values are sealed under a key that is not in encryption.keys"
            absent = f"it remembers no {self._criteria.name}"
            return Proposal(record, None, "leave", sealed if record.remembered is None else absent)
        if why := self._doubt_about(record, folded(value)):
            return Proposal(record, value, "leave", why)
        if row := self._found.first_row.get(folded(value)):
            return Proposal(record, value, "complete", f"line {row.line}", row)
        if why := self._reason_to_hold(record, value):
            return Proposal(record, value, "leave", why)
        return Proposal(record, value, "release", "it stands in no row")

    def _doubt_about(self, record: RecordDetails, value: str) -> str | None:
        rows = self._found.picked_rows[value]
        if record.reopened_at:
            return "it has been reopened"
        if self._holders[value] > 1:
            return f"{self._holders[value]} open records have this value"
        if rows > 1:
            return f"{rows} rows match, the first on line {self._found.first_row[value].line}"
        if value in self._found.in_ragged_row:
            return "it stands in a row with too few or too many cells"
        if rows and value in self._with_zeros:
            return "another open record has this value with leading zeros"
        return None

    def _reason_to_hold(self, record: RecordDetails, value: str) -> str | None:
        before, after = self._criteria.release_before, self._criteria.release_after
        if folded(value) in self._found.in_column:
            return "it stands only in rows that --where leaves out"
        if before is None:
            return NOT_IN_REPORT
        if value in self._mentions.seen:
            return "it may stand in the report, in another spelling or column"
        if self.flaw:
            return "it was not found, but the report is flawed"
        if record.deadline_at >= before or (after and record.deadline_at <= after):
            return "it is not in the report, but its deadline is outside the span"
        if record.policy is None:
            return "its terms cannot be read"
        if record.release_needs_force:
            return "releasing it takes force"
        return None
