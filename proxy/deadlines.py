"""Many deadlines on one timer, because starting and cancelling a timer per request is slow."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")

# Each check goes through all the deadlines, so checks are at least this far apart. Arbitrary.
_STEP_S = 0.02


class Deadlines(Generic[Item]):
    def __init__(self, when_overdue: Callable[[Item], None]) -> None:
        self.due: dict[Item, float] = {}  # In time.monotonic(). Delete an entry to cancel it.
        self._when_overdue = when_overdue
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def set(self, item: Item, due_at: float) -> None:
        self.due[item] = due_at
        if due_at < self._timer_at:
            self._schedule(due_at)

    def rest(self) -> None:
        """Stops the timer if no deadline is left."""
        if not self.due:
            self._schedule(math.inf)

    def _schedule(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = None, when
        if when < math.inf:
            left_s = max(when - time.monotonic(), 0.001)
            self._timer = asyncio.get_running_loop().call_later(left_s, self._expire)

    def _expire(self) -> None:
        now = time.monotonic()
        try:
            for item in [each for each, due_at in self.due.items() if due_at <= now]:
                del self.due[item]
                self._when_overdue(item)
        finally:
            self._schedule(max(min(self.due.values(), default=math.inf), now + _STEP_S))
