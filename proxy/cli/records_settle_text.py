"""What `records settle` prints for people. The other commands do not import it or the planner."""

from collections.abc import Iterator

from proxy.cli.records_settle import SettlementPlan
from proxy.cli.records_text import time_text
from proxy.cli.tables import table
from proxy.doubts.reports.plan import NOT_IN_REPORT
from proxy.errors import printable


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
        yield printable(f"The answer for {first.value}: {first.status} {first.body}")
    if oldest := plan.oldest_release:
        yield printable(
            f"The oldest release is {oldest.value} (key {oldest.key}), claimed at "
            f"{time_text(oldest.claimed_at)}. The report must reach back that far."
        )
    yield from (printable(f"Warning: {each}") for each in plan.warnings)
    if not plan.applied:
        yield "Nothing has changed. To carry this out, add --apply."
