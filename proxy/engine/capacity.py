"""`limits.in_flight` and `limits.buffered`: what a worker's guarded requests may hold together.

A request holds a `Reservation` from its first byte until it, and any attempt that it leaves
running, is over. The reservation takes one slot, and as many bytes as the request and its response
keep in memory. A request that does not fit is shed at once; see proxy/admission.py.

A response cannot be shed. It is read as far as its first piece, and waits in its socket for room.
"""

import asyncio
import time

from proxy.admission import Quota, QuotaKeys, Rate, quota_keys
from proxy.errors import Overloaded
from proxy.rules.rule import Rule
from proxy.rules.selectors import Sources
from proxy.telemetry import metrics

# With the default limits, all slots filled with messages of these sizes fit in `buffered`. So such
# a request counts against no tenant, and such a response never waits for room.
_SMALL_REQUEST_BYTES = 8 * 1024
_SMALL_RESPONSE_BYTES = 32 * 1024
_RESPONSE_COPIES = 2  # It is copied to join its pieces, and again to store it.
_POLL_S = 0.02
# How long one response alone may exceed `buffered`. Then the next may too, since one that has
# stalled would otherwise hold the others up until their keys went into doubt.
_OVERDRAFT_S = 1.0
# A tenant that is over its quota may still get replays, out of half of the slots that are free.
_OVER_QUOTA: QuotaKeys = ((None, 1),)
# To look for a replay, and to log the refusal, costs half as much as a payment. A flood of those
# would leave no CPU for the requests that were admitted. This many take under a tenth of a core.
CAREFUL_REFUSALS_PER_S = 500
# In a flood, only this many requests start in one turn of the loop. Otherwise every slot would fill
# with a request that waits for the CPU, until its caller gave up. What a turn leaves unused is
# saved, so that ordinary bursts do not keep a flood going. Both are from `scripts/bench flood`.
_STARTS_PER_TURN, _MOST_SAVED_STARTS = 24, 256


class Capacity:
    def __init__(self, slots: int, buffered_bytes: int) -> None:
        self.slots, self.bytes = Quota(slots), Quota(buffered_bytes)
        # So few slots can crowd nobody out. They count against no tenant, which spares a calm
        # worker from working out whose each request is.
        self.uncounted_slots = slots // 20
        self.overdrawn_by: Reservation | None = None
        self.overdraft_ends_at = 0.0
        self.careful_refusals = Rate(CAREFUL_REFUSALS_PER_S)
        self.starts = Quota(_STARTS_PER_TURN)  # in this turn of the loop, if there is a flood
        self._reported, self._will_report = 0, False

    def take_slots(self, keys: QuotaKeys, count: int) -> None:
        self.slots.take(keys, count)
        if not self._will_report:  # The gauge is slow, so it is set once per turn of the loop.
            self._will_report = True
            asyncio.get_running_loop().call_soon(self._end_turn)

    def _end_turn(self) -> None:
        metrics.IN_FLIGHT.inc(self.slots.used - self._reported)
        self._reported, self._will_report = self.slots.used, False
        if (unused := self.starts.capacity - self.starts.used) < _MOST_SAVED_STARTS:
            self.starts = Quota(unused + _STARTS_PER_TURN)


class Reservation:
    def __init__(self, capacity: Capacity, rule: Rule, head: Sources) -> None:
        self._capacity, self._rule, self._head = capacity, rule, head
        self._bytes = self._response_bytes = 0
        self._counted_bytes = 0  # those of its bytes that count against its tenant and route
        self._quota_keys: QuotaKeys = ()
        self._slot: QuotaKeys | None = None  # what its slot counts against, once it has one
        self.is_over_quota = False  # It may have a replay, but may not be forwarded or wait.
        self.users = 1  # Work that outlasts the request adds one, and calls `release` too.

    @property
    def quota_keys(self) -> QuotaKeys:
        if not self._quota_keys:
            tenant: list[str] = []
            for selector in self._rule.tenant_selectors:
                tenant += self._head.values(selector)
            self._quota_keys = quota_keys(self._rule.name, tuple(tenant))
        return self._quota_keys

    def check_room(self, size: int) -> None:
        """Raises Overloaded if a body of this size would be refused, before any of it is read."""
        if self._slot is None and not self._capacity.slots.has_room(1):
            raise Overloaded("in_flight")
        self._check_bytes(size)

    def admit(self) -> str | None:
        """For a request that has arrived whole. Returns the reason to shed it unread, if any.

        Outside a flood, a request that gets no slot here still goes on. It may be a retry, which
        `reserve_slot` lets through to its replay, and otherwise its refusal is logged.
        """
        capacity, refusals = self._capacity, self._capacity.careful_refusals
        is_flood = refusals.is_low
        if is_flood and not capacity.starts.admits(self.quota_keys, 1):
            refusals.take()  # This keeps the bucket low for as long as the flood lasts.
            return "share"
        if reason := self._take_slot():
            return None if refusals.take() else reason
        if is_flood:
            capacity.starts.take(self.quota_keys, 1)
        return None

    def reserve_slot(self) -> None:
        if self._slot is None and (reason := self._take_slot()):
            if reason != "share" or not self._capacity.slots.is_fair(_OVER_QUOTA, 1):
                raise Overloaded(reason)
            self._slot, self.is_over_quota = _OVER_QUOTA, True
            self._capacity.take_slots(_OVER_QUOTA, 1)

    def reserve_bytes(self, size: int) -> None:
        if size:
            self._check_bytes(size)
            self._hold(size)

    def count_response(self, size: int) -> None:
        """This much of the response is in memory in all, whether there was room or not."""
        if size > self._response_bytes:
            self._hold(_RESPONSE_COPIES * (size - self._response_bytes))
            self._response_bytes = size

    async def reserve_for_response(self, size: int) -> None:
        """A response cannot be refused, since the backend has acted. So this waits for room, and
        responses take turns to exceed the limit, or they could all wait for each other."""
        capacity, more = self._capacity, _RESPONSE_COPIES * max(size - self._response_bytes, 0)
        while size > _SMALL_RESPONSE_BYTES and not capacity.bytes.has_room(more):
            if capacity.overdrawn_by is self:
                break
            if capacity.overdrawn_by is None or time.monotonic() >= capacity.overdraft_ends_at:
                capacity.overdrawn_by = self
                capacity.overdraft_ends_at = time.monotonic() + _OVERDRAFT_S
                break
            await asyncio.sleep(_POLL_S)
        self.count_response(size)

    def release(self) -> None:
        self.users -= 1
        if self.users:
            return
        capacity = self._capacity
        capacity.bytes.used -= self._bytes - self._counted_bytes
        if self._counted_bytes:
            capacity.bytes.take(self.quota_keys, -self._counted_bytes)
        if self._slot is not None:
            capacity.take_slots(self._slot, -1)
        if capacity.overdrawn_by is self:
            capacity.overdrawn_by = None

    def _take_slot(self) -> str | None:
        """Returns why not, if it cannot."""
        capacity, slots = self._capacity, self._capacity.slots
        if capacity.bytes.used > capacity.bytes.capacity:
            return "buffered"
        if slots.used < capacity.uncounted_slots:
            self._slot = ()
        elif not slots.has_room(1):
            return "in_flight"
        elif slots.is_fair(self.quota_keys, 1):
            self._slot = self.quota_keys
        else:
            return "share"
        capacity.take_slots(self._slot, 1)
        return None

    def _check_bytes(self, size: int) -> None:
        quota = self._capacity.bytes
        if not quota.has_room(size):
            raise Overloaded("buffered")
        is_large = self._bytes + size > _SMALL_REQUEST_BYTES
        if is_large and not quota.is_fair(self.quota_keys, size, self._counted_bytes):
            raise Overloaded("share")

    def _hold(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _SMALL_REQUEST_BYTES:
            self._counted_bytes += size
            self._capacity.bytes.take(self.quota_keys, size)
        else:
            self._capacity.bytes.used += size
