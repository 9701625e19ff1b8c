"""`/api/overview`: how many records are in doubt, and this proxy's counters, for the console."""

import asyncio
from collections import Counter, defaultdict
from datetime import UTC, datetime

from pydantic import Field

from proxy.admin.operators import Operator
from proxy.admin.views import View
from proxy.config.admin import OperatorRole
from proxy.store import Unavailable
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


class Doubts(View, title="DoubtsView"):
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
    doubts: Doubts | None = Field(description="Null while the database is unavailable.")
    outcomes: dict[str, int] = Field(description="Requests by outcome, the commonest first.")
    shadow: list[ShadowRoute]
    unguarded_writes: int
    late_successes: int
    recent_late_successes: int | None = Field(
        description="Of all proxies, in the last 24 hours. Null while the database is unavailable."
    )
    failing_controls: list[str] = Field(description="Routes whose probe fails its control.")


async def show(operator: Operator) -> Overview:
    """The console's figures"""
    try:
        count, oldest_s = await operator.store.doubts.count(_DATABASE_WAIT_S)
        late = await operator.store.search.count_late_successes(_RECENT_S, _DATABASE_WAIT_S)
        doubts = Doubts(count=count, oldest_seconds=oldest_s)
    except Unavailable:
        doubts, late = None, None
    return await asyncio.to_thread(_with_counters, operator, doubts, late)


def _with_counters(operator: Operator, doubts: Doubts | None, late: int | None) -> Overview:
    totals: Counter[str] = Counter()
    outcomes: Counter[str] = Counter()
    shadow: defaultdict[str, Counter[str]] = defaultdict(Counter)
    failing: list[str] = []
    for family in metrics.families():
        for name, labels, value, *_ in family.samples:
            if name == "idempotency_requests_total":
                outcomes[labels["outcome"]] += int(value)
            elif name == "idempotency_shadow_total":
                shadow[labels["route"]][labels["outcome"]] += int(value)
            elif name == "idempotency_probe_control_failing" and value:
                failing.append(labels["route"])
            elif family.type == "counter":
                totals[name] += int(value)
    return Overview(
        operator=operator.name,
        role=operator.role,
        now=datetime.now(UTC),
        doubts=doubts,
        outcomes=dict((+outcomes).most_common()),
        shadow=[_shadow_route(route, shadow[route]) for route in sorted(shadow)],
        unguarded_writes=totals["idempotency_unguarded_writes_total"],
        late_successes=totals["idempotency_late_successes_total"],
        recent_late_successes=late,
        failing_controls=sorted(failing),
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
