"""`/api/overview`: how many records are in doubt, and this proxy's counters, for the console."""

import asyncio
from collections import Counter, defaultdict
from datetime import UTC, datetime

from pydantic import Field

from proxy.admin.views import View
from proxy.config.admin import OperatorRole
from proxy.store import Store, Unavailable
from proxy.telemetry import metrics

_DATABASE_WAIT_S = 2.0  # Arbitrary. After this, the console shows the counters alone.
_RECENT_S = 24 * 3600.0
_LET_THROUGH = ("forwarded", "passthrough")

# Under `enforce`, each of these is a repeat of an earlier request, and is kept from the backend.
_DUPLICATES = (
    "replayed",
    "in_progress",
    "outcome_unknown",
    "caller_changed",
    "response_unavailable",
)


class DoubtsView(View):
    count: int
    oldest_seconds: float


class ShadowRoute(View):
    route: str
    requests: int
    duplicates: int = Field(description="Repeats that `enforce` would have kept from the backend.")
    refused: int = Field(description="Others that it would have refused, as for a missing key.")
    kinds: dict[str, int] = Field(
        description="The duplicates and the refused by outcome, the commonest first."
    )


class Overview(View):
    """Counts are those of all this proxy's workers since it started; `doubts` is of all proxies."""

    operator: str = Field(description="The name of the token that was used.")
    role: OperatorRole
    now: datetime
    doubts: DoubtsView | None = Field(description="Null while the database is unavailable.")
    outcomes: dict[str, int] = Field(description="Requests by outcome, the commonest first.")
    shadow: list[ShadowRoute]
    unguarded_writes: int
    late_successes: int
    recent_late_successes: int | None = Field(
        description="Of all proxies, in the last 24 hours. Null while the database is unavailable."
    )
    failing_controls: list[str] = Field(description="Routes whose probe fails its control.")


async def gather(operator: str, store: Store, role: OperatorRole) -> Overview:
    doubt: DoubtsView | None
    late: int | None
    try:
        count, oldest_s = await store.doubts.count(_DATABASE_WAIT_S)
        doubt = DoubtsView(count=count, oldest_seconds=oldest_s)
        late = await store.search.count_late_successes(_RECENT_S, _DATABASE_WAIT_S)
    except Unavailable:
        doubt = late = None
    return await asyncio.to_thread(_with_counters, operator, role, doubt, late)


def _with_counters(
    operator: str, role: OperatorRole, doubt: DoubtsView | None, late: int | None
) -> Overview:
    totals: Counter[str] = Counter()
    outcomes: Counter[str] = Counter()
    shadow: defaultdict[str, Counter[str]] = defaultdict(Counter)
    failing: list[str] = []
    for family in metrics.families():
        if family.name == "idempotency_probe_control_failing":
            failing = sorted(each.labels["route"] for each in family.samples if each.value)
        for name, labels, value, *_ in family.samples if family.type == "counter" else ():
            totals[name] += int(value)
            if name == "idempotency_requests_total":
                outcomes[labels["outcome"]] += int(value)
            elif name == "idempotency_shadow_total":
                shadow[labels["route"]][labels["outcome"]] += int(value)
    return Overview(
        operator=operator,
        role=role,
        now=datetime.now(UTC),
        doubts=doubt,
        outcomes=dict((+outcomes).most_common()),
        shadow=[_shadow_route(route, shadow[route]) for route in sorted(shadow)],
        unguarded_writes=totals["idempotency_unguarded_writes_total"],
        late_successes=totals["idempotency_late_successes_total"],
        recent_late_successes=late,
        failing_controls=failing,
    )


def _shadow_route(route: str, outcomes: Counter[str]) -> ShadowRoute:
    kinds = {kind: count for kind, count in (+outcomes).most_common() if kind not in _LET_THROUGH}
    duplicates = sum(outcomes[each] for each in _DUPLICATES)
    return ShadowRoute(
        route=route,
        requests=outcomes.total(),
        duplicates=duplicates,
        refused=sum(kinds.values()) - duplicates,
        kinds=kinds,
    )
