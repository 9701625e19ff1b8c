"""A server's clock, which may step: set by hand or by NTP, or replaced in a failover.

The store predicts that clock from its own monotonic one, and no statement strays far from the
prediction, so a step has no effect before it is noticed. Once noticed, a step forward becomes a
margin for the records from before it. fragments.sql applies both.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from proxy.store import statements
from proxy.store.statements import Query
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

SQL = statements.load("clock")

TOLERANCE_S = 1.0  # less than this between two looks is drift; fragments.sql says it too
MAX_MARGINS = 16

# Unlike time.monotonic(), it runs on while the machine is suspended.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

_Fetch = Callable[..., Awaitable[Sequence[Any]]]


def steady_time() -> float:
    return time.clock_gettime(_STEADY)


class Offset(NamedTuple):
    """What the server's clock is ahead of ours. A slow answer leaves a wide range."""

    least: float
    most: float

    def step_to(self, later: "Offset") -> float:
        """0 if drift explains it. Otherwise it errs forwards, which only delays."""
        gap = max(later.least - self.most, self.least - later.most)
        return later.most - self.least if gap > TOLERANCE_S else 0

    def narrowed_by(self, later: "Offset") -> "Offset":
        return Offset(*(min(max(each, later.least), later.most) for each in self))


class Margin(NamedTuple):
    before: float  # when the step was noticed, by the clock as it was
    after: float  # and as it became
    seconds: float  # how far the clock has moved ahead since the records from before

    def renewed_from(self, lease_s: float) -> float:
        """A lease that ends later was renewed since the step, or will be before it ends."""
        # After a long step, that includes those renewed before anyone had noticed it.
        out_of_the_old_clocks_reach = max(self.before + lease_s, (self.before + self.after) / 2)
        return min(self.after + lease_s / 2, out_of_the_old_clocks_reach)


class StepHistory(NamedTuple):
    """The steps that any proxy has noticed."""

    steps: int = 0
    total_s: float = 0
    margins: tuple[Margin, ...] = ()  # oldest first

    def with_step(self, step_s: float, before: float, after: float) -> Self:
        moved = [each._replace(seconds=each.seconds + step_s) for each in self.margins]
        margins = [each for each in (*moved, Margin(before, after, step_s)) if each.seconds > 0]
        if len(margins) > MAX_MARGINS:
            margins[:2] = [margins[1]._replace(seconds=margins[0].seconds)]
        return type(self)(self.steps + 1, self.total_s + step_s, tuple(margins))


class Clock:
    def __init__(self, node: int, ask_node: _Fetch, ask_history: _Fetch, lease_s: float) -> None:
        self.is_known = False
        self._node, self._ask_node, self._ask_history = node, ask_node, ask_history
        self._lease_s = lease_s
        self._offset, self._history = Offset(0, 0), StepHistory()
        self._has_table = False
        self._values: dict[str, Any] = {}
        self._turn = asyncio.Lock()

    def is_needed_first(self, sql: str) -> bool:
        return not self.is_known and isinstance(sql, Query) and bool(sql.usual.clock_names)

    def complete(self, sql: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The statement and all its arguments, as the driver takes them."""
        if not isinstance(sql, Query):
            return sql, *arguments
        text, names = sql.stepped if self._history.margins else sql.usual
        values = self._values
        values["clock_predicted"] = time.clock_gettime(_STEADY) + self._offset.least
        return text, *arguments, *[values[name] for name in names]

    async def time_without_steps(self) -> float:
        """The server's Unix time, as it would be if its clock had never stepped."""
        if not self.is_known:
            await self.look()
        return steady_time() + self._offset.least - self._history.total_s

    async def look(self) -> None:
        if not self.is_known:  # many may ask at once, and none should wait for another's failure
            history, offset = await self._read_history(), await self._read_offset()
            if not self.is_known:
                self._adopt(offset, history)
            return
        async with self._turn:
            # In this order, a step that is in the history is in the offset too.
            history, offset = await self._read_history(), await self._read_offset()
            if not (step_s := self._offset.step_to(offset)):
                self._adopt(self._offset.narrowed_by(offset), history)
            elif noted := await self._noted(step_s, offset, history):
                self._adopt(offset, noted)
                log.warning("the database's clock stepped", seconds=round(step_s, 1))

    async def _noted(
        self, step_s: float, offset: Offset, history: StepHistory
    ) -> StepHistory | None:
        """The history with this step in it, once. None if another proxy has just changed it."""
        if history.steps > self._history.steps:
            step_s -= history.total_s - self._history.total_s
            if step_s <= TOLERANCE_S + offset.most - offset.least:
                return history
        steady = time.clock_gettime(_STEADY)
        after = steady + offset.most
        noted = history.with_step(step_s, after - step_s + TOLERANCE_S, after)
        statement = SQL["note_step"](
            node=self._node,
            steps=noted.steps,
            total_s=noted.total_s,
            margins=json.dumps(noted.margins),
        )
        if not await self._ask_history(*statement):
            return None
        metrics.CLOCK_STEPS.inc()
        return noted

    async def _read_offset(self) -> Offset:
        asked_at = time.clock_gettime(_STEADY)
        [[now]] = await self._ask_node(*SQL["time"]())
        return Offset(now - time.clock_gettime(_STEADY), now - asked_at)

    async def _read_history(self) -> StepHistory:
        if not self._has_table:  # `doctor` runs before `migrate` too
            [[self._has_table]] = await self._ask_history(*SQL["has_history"]())
        rows = await self._ask_history(*SQL["history"](node=self._node)) if self._has_table else ()
        for steps, total_s, margins in rows:
            return StepHistory(steps, total_s, tuple(Margin(*each) for each in json.loads(margins)))
        return StepHistory()

    def _adopt(self, offset: Offset, history: StepHistory) -> None:
        self.is_known, self._offset, self._history = True, offset, history
        renewed = (each.renewed_from(self._lease_s) for each in history.margins)
        self._values = {
            "clock_margins": [*(each.seconds for each in history.margins), 0.0],
            "clock_claims": list(accumulate((each.before for each in history.margins), max)),
            "clock_leases": list(accumulate(renewed, max)),
        }
