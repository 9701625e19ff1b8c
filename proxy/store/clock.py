"""Keeps leases and expiry right when a database server's clock steps (jumps).

A clock steps when it is set by hand or by NTP, or when a failover replaces the server. A step
forward would make records expire early, and a retry would then be charged again.

The proxy therefore predicts the server's time from its own monotonic clock, and passes the
prediction to each statement, which strays no more than a second from it. So a step has no effect
until it is noticed. Each worker compares the two clocks once a second, and records a step in
idempotency_clocks. A step forward then becomes a margin: that many seconds are taken off the time
when a record from before the step is read. fragments.sql applies both the prediction and margins.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

from proxy.store import statements
from proxy.store.statements import Statement
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

SQL = statements.load("clock")

# A smaller change between two readings is taken for drift. fragments.sql has the same number.
TOLERANCE_S = 1.0
MAX_MARGINS = 16  # Arbitrary. Beyond it the oldest two are merged, which only delays expiry.

# Unlike time.monotonic(), it runs on while the machine is suspended.
steady_time = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

_Fetch = Callable[..., Awaitable[Sequence[Any]]]


class Offset(NamedTuple):
    """How far the server's clock is ahead of ours. The range is as wide as the round trip."""

    least: float
    most: float

    def step_to(self, later: "Offset") -> float:
        """Returns 0 for mere drift, or else the largest possible step, which is the safe guess."""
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
        beyond_old_leases = max(self.before + lease_s, (self.before + self.after) / 2)
        return min(self.after + lease_s / 2, beyond_old_leases)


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
    """One node's clock. `ask_history` reaches the server that holds idempotency_clocks."""

    def __init__(self, node: int, ask_node: _Fetch, ask_history: _Fetch, lease_s: float) -> None:
        self.is_known = False
        # The server's epoch while there is no pause, and how to find it out. See pause.py.
        self.epoch: str | None = None
        self.look_for_pause: Callable[[int], Awaitable[object]] | None = None
        self._node, self._ask_node, self._ask_history = node, ask_node, ask_history
        self._lease_s = lease_s
        self._offset, self._history = Offset(0, 0), StepHistory()
        self._has_table = False
        self._values: dict[str, Any] = {}
        self._lock = asyncio.Lock()

    async def prepare_for(self, sql: str | Statement) -> None:
        """Reads what the statement needs to be told and is not yet known."""
        names = sql.clock_names if isinstance(sql, Statement) else ()
        if names and not self.is_known:
            await self.look()
        if self.epoch is None and self.look_for_pause and "clock_epoch" in names:
            await self.look_for_pause(self._node)

    def bind(self, sql: str | Statement, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the text and all the arguments, including the clock's, for the driver."""
        if isinstance(sql, str):
            return sql, *arguments
        values = self._values
        values["clock_predicted"] = self.predicted()
        values["clock_epoch"] = self.epoch
        return sql.text, *arguments, *map(values.__getitem__, sql.clock_names)

    def predicted(self) -> float:
        """The server's Unix time."""
        return steady_time() + self._offset.least

    async def time_without_steps(self) -> float:
        """The server's Unix time, as it would be if its clock had never stepped."""
        if not self.is_known:
            await self.look()
        return self.predicted() - self._history.total_s

    async def look(self) -> None:
        """Compares the server's clock with ours, and records a step if there was one."""
        if not self.is_known:
            # This takes no lock, so that no request waits for another's try to time out first.
            history, offset = await self._read_history(), await self._read_offset()
            if not self.is_known:
                self._adopt(offset, history)
            return
        async with self._lock:
            # In this order, a step that is in the history is in the offset too.
            history, offset = await self._read_history(), await self._read_offset()
            if not (step_s := self._offset.step_to(offset)):
                self._adopt(self._offset.narrowed_by(offset), history)
            elif noted := await self._record_step(step_s, offset, history):
                self._adopt(offset, noted)
                log.warning("the database's clock stepped", seconds=round(step_s, 1))

    async def _record_step(
        self, step_s: float, offset: Offset, history: StepHistory
    ) -> StepHistory | None:
        """The history with this step in it, once. None if another proxy has just changed it."""
        if history.steps > self._history.steps:
            step_s -= history.total_s - self._history.total_s
            if step_s <= TOLERANCE_S + offset.most - offset.least:
                return history
        after = steady_time() + offset.most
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
        asked_at = steady_time()
        [[now]] = await self._ask_node(*SQL["time"]())
        return Offset(now - steady_time(), now - asked_at)

    async def _read_history(self) -> StepHistory:
        if not self._has_table:  # `doctor` may run before `migrate` has made the table.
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
