"""What `records` prints for people. Nothing is wrapped or cut, so that ids can be copied."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import singledispatch

from rich.cells import cell_len

from proxy.admin.views import (
    BulkResult,
    BulkResults,
    Decided,
    Entry,
    RecordPage,
    RecordView,
    Resumed,
    View,
)
from proxy.cli.records_settle import SettlementPlan
from proxy.doubts.reports.plan import NOT_IN_REPORT
from proxy.errors import printable

_WIDEST_PADDING = 48  # Arbitrary. One very long key should not widen its column for every row.
_CONSEQUENCES = {
    "release": "Released {}. Its next retry will reach the backend.",
    "complete": "Completed {}. If its route is enforced, retries will get your answer.",
    "erase": "Erased the answer of {}. If its route is enforced, retries will get 410.",
    "reopen": "Reopened {}. It is in doubt until a person decides. Its new id is {id}",
}


@singledispatch
def lines(view: View) -> Iterator[str]:
    raise TypeError(type(view))


@lines.register
def _records(page: RecordPage) -> Iterator[str]:
    rows = [
        (
            time_text(each.claimed_at),
            each.state,
            str(each.status or "-"),
            each.key,
            f"{each.method} {each.path}",
            each.id,
        )
        for each in page.records
    ]
    if rows:
        yield from table([("CLAIMED", "STATE", "STATUS", "KEY", "REQUEST", "ID"), *rows])
    else:
        yield "No records match."
    yield from continuation(page.next)


@lines.register
def _record(record: RecordView) -> Iterator[str]:
    rows: list[tuple[str, object]] = []
    for name, value in record:
        if name == "remembered" and value is None:
            rows.append((name, "(sealed under a key that is not in encryption.keys)"))
        elif name == "remembered":
            rows += [(f"{name}.{each}", text) for each, text in value.items()]
        elif isinstance(value, bool):
            rows.append((name, "yes" if value else "no"))
        elif value is not None:
            rows.append((name, time_text(value) if isinstance(value, datetime) else value))
    return table([(name, str(value)) for name, value in rows])


@lines.register
def _decided(decided: Decided) -> Iterator[str]:
    if decided.decided:
        yield printable(f"{decided.key}: {_already_erased(decided.decided)}")
    else:
        yield _CONSEQUENCES[decided.action].format(printable(decided.key), id=decided.id)


def _already_erased(entry: Entry) -> str:
    return f"{entry.actor} had already erased it, at {time_text(entry.at)}: {entry.reason}"


def _remark(result: BulkResult) -> str:
    if result.ok and result.decided:
        return _already_erased(result.decided)
    return f"Its new id is {result.new_id}" if result.new_id else result.detail or ""


@lines.register
def _results(bulk: BulkResults) -> Iterator[str]:
    rows = [(e.action, e.key or e.id, e.code or "ok", _remark(e)) for e in bulk.results]
    yield from table([("ACTION", "KEY", "RESULT", ""), *rows])
    applied = f"{sum(each.ok for each in bulk.results):,} of {len(rows):,}"
    yield (
        f"\n{applied} would apply. Nothing has changed."
        if bulk.dry_run
        else f"\n{applied} applied."
    )


@lines.register
def _resumed(view: Resumed) -> Iterator[str]:
    yield from view.losses
    yield "New keys are accepted again." if view.losses else "Nothing was waiting to be resumed."


@lines.register
def _plan(plan: SettlementPlan) -> Iterator[str]:
    listed = [each for each in plan.doubts if each.why != NOT_IN_REPORT]
    rows = [
        ("FAILED" if e.ok is False else e.action, e.value or "-", e.key, e.id, e.detail or e.why)
        for e in sorted(listed, key=lambda each: (each.ok is False, each.action))
    ]
    if rows:
        yield from table([("ACTION", "VALUE", "KEY", "ID", "WHY"), *rows])
        yield ""
    yield f"The report has {plan.rows:,} rows, of which {plan.rows_picked:,} may complete a doubt."
    verbs = (
        ("Completed", "released", "left")
        if plan.applied
        else ("Would complete", "release", "leave")
    )
    absent = len(plan.doubts) - len(listed)
    yield (
        f"{verbs[0]} {plan.complete:,}, {verbs[1]} {plan.release:,} and {verbs[2]} {plan.leave:,}"
        + (f" ({absent:,} not in the report)." if absent else ".")
        + (f" {plan.failed:,} failed." if plan.failed else "")
    )
    if first := next((each for each in plan.doubts if each.action == "complete"), None):
        yield printable(f"The answer for {first.value}: {first.status} {first.body}")
    if oldest := plan.oldest_release:
        yield printable(
            f"The oldest release is {oldest.value} (key {oldest.key}), claimed at "
            f"{time_text(oldest.claimed_at)}. The report must reach back that far."
        )
    yield from (printable(f"Warning: {each}") for each in plan.warnings)
    if not plan.applied:
        yield "Nothing has changed. To carry this out, add --apply."


def continuation(cursor: str | None) -> Iterator[str]:
    if cursor:
        yield f"\nFor more, add: --cursor {cursor}"


def time_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Every cell is escaped here: keys, paths and reasons come from outsiders."""
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = zip(*cells, strict=True)
    widths = [min(_WIDEST_PADDING, max(map(cell_len, column))) for column in columns]
    for row in cells:
        padded = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()
