"""Working through one route's due doubts, quickly while its endpoint is well.

Doubts that were never asked about have a lane of their own, so that neither the number nor the
errors of the old ones hold up a new one.
"""

import time
from collections import deque

# Per worker: 10,000 in under a minute, and no faster, to leave the CPU to payments.
FULL_PACE, _LEAST_PACE = 220.0, 1.0  # doubts a second
TICK_S = 0.05
_MAX_ASKING, _MAX_OPEN = 32, 256

# Up to about three errors in ten, the pace holds. From its least it is back after 32 answers.
_AFTER_ERROR, _AFTER_ANSWER = 0.8, 1.1


class Lane:
    def __init__(self) -> None:
        self.due: deque[bytes] = deque()
        self._pace, self._credit, self._credited_at = FULL_PACE, 0.0, 0.0
        self._asking: set[object] = set()  # these wait for the endpoint's first answer
        self._open = 0

    def next_ids(self, room: float) -> list[bytes]:
        """As many as may be begun now."""
        now, most = time.monotonic(), max(1.0, self._pace * 3 * TICK_S)
        self._credit = min(most, self._credit + (now - self._credited_at) * self._pace)
        self._credited_at = now
        limits = _MAX_ASKING - len(self._asking), _MAX_OPEN - self._open, len(self.due)
        return [self.due.popleft() for _ in range(int(min(room, self._credit, *limits)))]

    def begin(self) -> object:
        """Gives a token for `answered` and `end`."""
        self._asking.add(token := object())
        self._credit, self._open = self._credit - 1, self._open + 1
        return token

    def answered(self, token: object, is_well: bool) -> None:
        self._asking.discard(token)
        pace = self._pace * _AFTER_ANSWER + 1 if is_well else self._pace * _AFTER_ERROR
        self._pace = min(max(pace, _LEAST_PACE), FULL_PACE)

    def end(self, token: object) -> None:
        self._asking.discard(token)
        self._open -= 1
