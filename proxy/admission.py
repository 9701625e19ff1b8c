"""Admission control: whatever a request needs, it takes from a quota, or it is refused at once.

Nothing waits here, and nothing that has been admitted is dropped. The quota of a queue is what the
queue can get through in a short time, so a request that is let in is served while its caller is
still listening.

A quota is shared fairly without any configuration. Each tenant and route may hold only a multiple
of what is still free. So one that is alone gets nearly all of the quota, and yet there is always
some left for the next.
"""

import math
import time
from collections.abc import Hashable

# Whom a request counts against, each with the multiple of the free quota that it may hold.
QuotaKeys = tuple[tuple[Hashable, int], ...]

# One tenant on one route can use about 8/9 of a quota, and a whole route or tenant about 17/18. The
# values are arbitrary, except that the first must be the lower.
_TENANT_ON_ROUTE, _TENANT_OR_ROUTE = 8, 17
_WEIGHT_OF_LATEST = 0.4  # Arbitrary. A queue's pace follows its last few batches.


def quota_keys(route: str, tenant: Hashable) -> QuotaKeys:
    return (
        ((route, tenant), _TENANT_ON_ROUTE),
        (route, _TENANT_OR_ROUTE),
        ((tenant,), _TENANT_OR_ROUTE),
    )


class Quota:
    __slots__ = ("_held", "capacity", "used")

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.used = 0
        self._held: dict[Hashable, int] = {}

    def has_room(self, amount: int) -> bool:
        return self.used + amount <= self.capacity

    def admits(self, keys: QuotaKeys, amount: int) -> bool:
        return self.used + amount <= self.capacity and self.is_fair(keys, amount)

    def is_fair(self, keys: QuotaKeys, amount: int, own: int = 0) -> bool:
        """Whether these may have more. `own`, which the asking request holds, does not count."""
        free = self.capacity - self.used - amount + 1
        if self.used < free:  # Nobody can be over while less than half is used.
            return True
        for key, multiple in keys:
            if (held := self._held.get(key, 0) - own) and held >= multiple * free:
                return False
        return True

    def take(self, keys: QuotaKeys, amount: int) -> None:
        """With a negative amount, gives back."""
        self.used += amount
        held = self._held
        for key, _ in keys:
            if total := held.get(key, 0) + amount:
                held[key] = total
            else:
                held.pop(key, None)


class Backlog(Quota):
    """The quota of a queue: what it gets through in `patience_s`, at its latest pace."""

    __slots__ = ("_least", "_patience_s", "_unit_s")

    def __init__(self, patience_s: float, *, least: int, first_guess: float = math.inf) -> None:
        super().__init__(first_guess)
        self._patience_s, self._least = patience_s, least
        self._unit_s = patience_s / first_guess

    def note_pace(self, amount: int, seconds: float) -> None:
        self._unit_s += (seconds / amount - self._unit_s) * _WEIGHT_OF_LATEST
        self.capacity = max(self._patience_s / max(self._unit_s, 1e-12), self._least)


class Rate:
    """A token bucket, which holds one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._interval_s, self._full_at = 1 / per_second, 0.0

    @property
    def is_low(self) -> bool:
        """More than half is used."""
        return self._full_at > time.monotonic() + 0.5

    def take(self) -> bool:
        now = time.monotonic()
        if self._full_at >= now + 1:
            return False
        self._full_at = max(self._full_at, now) + self._interval_s
        return True
