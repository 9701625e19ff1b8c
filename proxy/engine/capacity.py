"""`limits.in_flight` and `limits.buffered`: what a worker's guarded requests may hold together."""

import asyncio
import time
from itertools import chain

from proxy.admission import Quota, QuotaKeys, quota_keys
from proxy.errors import Overloaded
from proxy.rules.rule import Rule
from proxy.rules.selectors import Sources
from proxy.telemetry import metrics

# An answer cannot be refused: the backend has acted. One this small is never made to wait either.
_SMALL_ANSWER_BYTES = 64 * 1024
_SMALL_REQUEST_BYTES = 8 * 1024  # places run out before such requests can crowd anyone's bytes out
_POLL_S = 0.02
_TURN_S = 1.0  # then another may overdraw, or a stalled answer would put whole ones in doubt

# Those who have had their share may still be given a replay, out of half of what is free.
_GUESTS: QuotaKeys = ((None, 1),)


class Capacity:
    def __init__(self, places: int, buffered_bytes: int) -> None:
        self.places, self.bytes = Quota(places), Quota(buffered_bytes)
        # Few enough to crowd nobody out. They count against no party, which saves finding it.
        self.uncounted_places = places // 20
        self.overdrawn_by: Reservation | None = None
        self.turn_ends_at = 0.0
        self._reported, self._will_report = 0, False

    def take_places(self, parties: QuotaKeys, count: int) -> None:
        """The gauge is dear, so it follows once in a turn of the loop."""
        self.places.take(parties, count)
        if not self._will_report:
            self._will_report = True
            asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        metrics.IN_FLIGHT.inc(self.places.used - self._reported)
        self._reported, self._will_report = self.places.used, False


class Reservation:
    """One request's part. It is given back when the request, and any work left behind, is over."""

    def __init__(self, room: Capacity, rule: Rule, head: Sources) -> None:
        self._room, self._rule, self._head = room, rule, head
        self._bytes = self._answer_bytes = 0
        self._charged = 0  # those of its bytes that count against its parties
        self._parties: QuotaKeys = ()
        self._place: QuotaKeys | None = None
        self._users = 1

    @property
    def parties(self) -> QuotaKeys:
        """Found once: a long cookie is slow to read, and each piece of a body asks."""
        if not self._parties:
            values = map(self._head.values, self._rule.tenant_selectors)
            self._parties = quota_keys(self._rule.name, tuple(chain.from_iterable(values)))
        return self._parties

    @property
    def may_stay(self) -> bool:
        """Whether it may be forwarded, or wait."""
        return self._place is not _GUESTS

    def check_room(self, size: int) -> None:
        """Raises Overloaded if a body of this size would be refused, before any of it is read."""
        if not self._room.places.has_room(1):
            raise Overloaded("in_flight")
        self._check_bytes(size)

    def take_place(self) -> None:
        room = self._room
        if not room.bytes.has_room(0):
            raise Overloaded("buffered")
        if room.places.used < room.uncounted_places:
            self._place = ()
        elif not room.places.has_room(1):
            raise Overloaded("in_flight")
        elif room.places.is_fair(parties := self.parties, 1):
            self._place = parties
        elif room.places.is_fair(_GUESTS, 1):
            self._place = _GUESTS
        else:
            raise Overloaded("share")
        room.take_places(self._place, 1)

    def take_bytes(self, size: int) -> None:
        allowance, total = self._room.bytes, self._bytes + size
        if total <= _SMALL_REQUEST_BYTES and allowance.has_room(size):  # most payments
            allowance.used, self._bytes = allowance.used + size, total
        elif size:
            self._check_bytes(size)
            self._hold(size)

    async def take_for_answer(self, size: int) -> None:
        """Waits for room. Answers take turns to overdraw, so that they cannot all be stuck."""
        room = self._room
        self._answer_bytes += size
        while self._answer_bytes > _SMALL_ANSWER_BYTES and not room.bytes.has_room(size):
            if room.overdrawn_by is self:
                break
            if room.overdrawn_by is None or time.monotonic() >= room.turn_ends_at:
                room.overdrawn_by, room.turn_ends_at = self, time.monotonic() + _TURN_S
                break
            await asyncio.sleep(_POLL_S)
        self._hold(size)

    def retain(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._users:
            return
        room = self._room
        room.bytes.used -= self._bytes - self._charged
        if self._charged:
            room.bytes.take(self.parties, -self._charged)
        if self._place is not None:
            room.take_places(self._place, -1)
        if room.overdrawn_by is self:
            room.overdrawn_by = None

    def _check_bytes(self, size: int) -> None:
        allowance = self._room.bytes
        if not allowance.has_room(size):
            raise Overloaded("buffered")
        is_large = self._bytes + size > _SMALL_REQUEST_BYTES
        if is_large and not allowance.is_fair(self.parties, size, self._charged):
            raise Overloaded("share")

    def _hold(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _SMALL_REQUEST_BYTES:
            self._charged += size
            self._room.bytes.take(self.parties, size)
        else:
            self._room.bytes.used += size
