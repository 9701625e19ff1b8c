"""The guarded path: acting on what core/decision.py says of a request's record."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable

from proxy.bodies import replays
from proxy.core.decision import Step
from proxy.core.records import AttemptResult, Claim, Record
from proxy.core.transitions import Event
from proxy.engine.attempts import Attempts
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import Forwarder, GuardedRequest, Reply
from proxy.errors import Overloaded, Problem
from proxy.rules.identity import Identity
from proxy.store import Store, Unavailable

_WAIT_FOR_ROOM_S = 1
_RECENT_IDS = 65_536

# Asks the backend about a doubt that a retry has met, and settles it if it can.
ProbeNow = Callable[[GuardedRequest, Record], Awaitable[None]]


class Guard:
    def __init__(
        self, store: Store, judge: BodyInspector, attempts: Attempts, probe: ProbeNow
    ) -> None:
        self._store, self._judge, self._attempts, self._probe = store, judge, attempts, probe
        self._recent_ids = array("q", [0]) * _RECENT_IDS  # hashes of those that it has claimed

    async def response(self, call: GuardedRequest, line: Forwarder) -> Reply:
        """Raises Overloaded or Unavailable, and has then sent nothing."""
        may_ask, waiting_since = call.rule.probe is not None, time.monotonic()
        while True:
            if line.has_caller_left:
                raise Overloaded("caller_left")
            claimed_at = time.monotonic()
            with call.trace.span("claim"):
                record = await self._find(call) if self._looks_first(call) else None
                record = record or await self._claim(call, claim := call.new_claim())
            if record is None:  # Step.FORWARD, and the key is ours
                return await self._attempts.forward(call, line, claim, claimed_at)
            if record.is_fence and await self._store.fences.remove_unneeded([record.id]):
                continue

            match step := await self._judge.decide(call, record, may_ask=may_ask):
                case Step.REPLAY:
                    return await self._replay(call, record)
                case Step.WAIT if await self._attempts.wait_for(call, record, waiting_since):
                    pass
                case Step.ASK:
                    may_ask = False
                    await self._probe(call, record)
                case Step.TAKE_OVER:
                    _must_stay(call)
                    await self._store.events.announce(
                        record.id
                    )  # or the doubt could pass unnoticed
                    if taken := await self._store.records.take_over(record, call.new_claim()):
                        return await self._attempts.forward(call, line, taken, claimed_at)
                case _:
                    return Reply(step.value, record.attempt)

    async def look_up(self, identity: Identity) -> Record:
        """The caller's record, found as a payment would find it. Raises Problem or Unavailable."""
        records = await find(self._store, identity)
        record = next((each for each in records if identity.owns(each)), None)
        if record is None and records:
            raise Problem("caller_changed")
        if record is None:
            raise identity.if_absent or Problem("key_unknown")
        return record

    def _looks_first(self, call: GuardedRequest) -> bool:
        """A look costs a retry less than a claim does, and a first request a round trip more."""
        identity, mark = call.identity, hash(call.identity.id)
        if self._recent_ids[mark % _RECENT_IDS] == mark or not call.reservation.may_stay:
            return True
        return identity.if_absent is not None or any(
            each.id != identity.id for each in identity.others
        )

    async def _find(self, call: GuardedRequest) -> Record | None:
        record = await self._judge.choose(call, await find(self._store, call.identity))
        if record is None and call.identity.if_absent:
            raise call.identity.if_absent
        return record

    async def _claim(self, call: GuardedRequest, claim: Claim) -> Record | None:
        """None if the key is won under every active scheme; otherwise the record that holds it."""
        store = self._store
        _must_stay(call)
        store.route_tables.check_membership()
        record, mark = await store.records.claim(claim), hash(claim.id)
        self._recent_ids[mark % _RECENT_IDS] = mark
        if record or not call.identity.others:
            return record
        try:
            for fence_id in call.identity.ids_to_fence:
                if rival := await self._fence(fence_id, claim):
                    await store.attempts.end_once(AttemptResult(claim, Event.NO_EFFECT))
                    return rival
        except (Unavailable, Overloaded):
            store.attempts.disown(claim)
            raise
        return None

    async def _fence(self, fence_id: bytes, claim: Claim) -> Record | None:
        """None once the fence stands; otherwise the record that another proxy has made there."""
        while not await self._store.fences.place(fence_id, claim):
            if (rival := await self._store.records.read(fence_id)) and not rival.is_fence:
                return rival
            await self._store.records.delete_if_expired(fence_id)
        return None

    async def _replay(self, call: GuardedRequest, record: Record) -> Reply:
        if record.response is None:
            try:
                async with asyncio.timeout(_WAIT_FOR_ROOM_S):
                    await call.reservation.take_for_answer(record.response_size or 0)
            except TimeoutError:
                raise Overloaded("buffered") from None
        if (stored := await self._store.records.response_of(record)) is None:
            return Reply(Step.RESPONSE_UNAVAILABLE.value, record.attempt)
        if call.rule.replay_merge or replays.needs_decoding(stored, call.request.accept_encoding):
            stored = await self._judge.adapt(call, stored)
        return Reply("replayed", record.attempt, replays.marked(stored, record.age_s))


async def find(store: Store, identity: Identity) -> list[Record]:
    """The live records under all of a request's key schemes, the oldest first.

    A fence counts only at the id that the request would claim, and only if there is no record.
    """
    if not identity.others:
        return [record] if (record := await store.records.read(identity.id)) else []
    found = await store.records.read_all(identity.ids)
    if records := [each for each in found if not each.is_fence]:
        return sorted(records, key=lambda each: each.age_s, reverse=True)
    return [each for each in found if each.id == identity.id]


def _must_stay(call: GuardedRequest) -> None:
    if not call.reservation.may_stay:
        raise Overloaded("share")
