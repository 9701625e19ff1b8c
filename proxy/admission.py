"""Admission: whatever a request needs, it takes from an allowance, or it is refused at once.

Nothing waits here, and nothing that has been admitted is dropped. The allowance of a queue is what
it can get through in a short time, so whoever is let in is served while its caller still listens.
"""

import math
from collections.abc import Hashable

# Whom a request counts against. Each may hold its factor times what is still free, so alone it
# gets nearly all, several leave some between them, and a tiny allowance has no reserve.
QuotaKeys = tuple[tuple[Hashable, int], ...]

_NARROW, _WIDE = 8, 17
_WEIGHT_OF_LATEST = 0.4


def quota_keys(route: str, tenant: Hashable) -> QuotaKeys:
    """A tenant on one route is stopped first, which leaves room for the rest of each."""
    return ((route, tenant), _NARROW), (route, _WIDE), ((tenant,), _WIDE)


class Quota:
    __slots__ = ("_held", "capacity", "used")

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.used = 0
        self._held: dict[Hashable, int] = {}

    def has_room(self, amount: int) -> bool:
        return self.used + amount <= self.capacity

    def is_fair(self, parties: QuotaKeys, amount: int, own: int = 0) -> bool:
        """Whether these parties may have more. What the asking request holds does not count."""
        free = self.capacity - self.used - amount + 1
        if self.used < free:  # as it is on any calm day
            return True
        for party, factor in parties:
            if (held := self._held.get(party, 0) - own) and held >= factor * free:
                return False
        return True

    def take(self, parties: QuotaKeys, amount: int) -> None:
        """With a negative amount, gives back."""
        self.used += amount
        held = self._held
        for party, _ in parties:
            if total := held.get(party, 0) + amount:
                held[party] = total
            else:
                held.pop(party, None)


class Backlog(Quota):
    """The allowance of a queue: what it gets through in `patience_s`, at its latest pace."""

    __slots__ = ("_least", "_patience_s", "_unit_s")

    def __init__(self, patience_s: float, *, least: int, first_guess: float = math.inf) -> None:
        super().__init__(first_guess)
        self._patience_s, self._least = patience_s, least
        self._unit_s = patience_s / first_guess

    def note_pace(self, amount: int, seconds: float) -> None:
        self._unit_s += (seconds / amount - self._unit_s) * _WEIGHT_OF_LATEST
        self.capacity = max(self._patience_s / max(self._unit_s, 1e-12), self._least)
