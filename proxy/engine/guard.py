"""The guarded path: claim the key, and either forward the request or act on the key's record."""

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
from proxy.errors import Overloaded, Problem, Unavailable
from proxy.rules.identity import Identity
from proxy.store import Store

# Asks the backend about a doubt that a retry has met, and settles it if it can.
ProbeNow = Callable[[GuardedRequest, Record], Awaitable[None]]

_WAIT_FOR_MEMORY_S = 1  # Arbitrary. After this, a large replay is shed.
_RECENT_IDS = 65_536  # About twenty seconds of payments at full speed, in half a megabyte.


class Guard:
    def __init__(
        self, store: Store, inspector: BodyInspector, attempts: Attempts, probe: ProbeNow
    ) -> None:
        self._store, self._inspector, self._attempts = store, inspector, attempts
        self._probe = probe
        # A hash table of the ids that this worker has claimed lately. It is only a hint: a retry is
        # cheaper to answer with a read than with a claim that loses.
        self._recent_ids = array("q", [0]) * _RECENT_IDS

    async def handle(self, guarded: GuardedRequest, forwarder: Forwarder) -> Reply:
        """Raises Problem or Unavailable, and has then sent nothing."""
        may_probe, waiting_since = guarded.rule.probe is not None, time.monotonic()
        while True:
            if forwarder.has_caller_left:
                raise Overloaded("caller_left")
            claimed_at = time.monotonic()
            with guarded.trace.span("claim"):
                found = await self._claim_or_find(guarded)
            if isinstance(found, Claim):
                return await self._attempts.start(guarded, forwarder, found, claimed_at)
            if found.is_fence and await self._store.fences.remove_unneeded([found.id]):
                continue

            match step := await self._inspector.decide(guarded, found, may_ask=may_probe):
                case Step.REPLAY:
                    return await self._replay(guarded, found)
                case Step.WAIT if await self._attempts.wait_for(guarded, found, waiting_since):
                    pass
                case Step.ASK:
                    may_probe = False
                    await self._probe(guarded, found)
                case Step.TAKE_OVER:
                    if claim := await self._take_over(guarded, found):
                        return await self._attempts.start(guarded, forwarder, claim, claimed_at)
                case _:
                    return Reply(step.value, found.attempt)

    async def look_up(self, identity: Identity) -> Record:
        """The caller's record, found as a payment would find it. Raises Problem or Unavailable."""
        records = await find(self._store, identity)
        for record in records:
            if identity.owns(record):
                return record
        if records:
            raise Problem("caller_changed")
        raise identity.if_absent or Problem("key_unknown")

    async def _claim_or_find(self, guarded: GuardedRequest) -> Claim | Record:
        """The claim, if it has won the key; otherwise the record that holds the key."""
        store, identity = self._store, guarded.identity
        id_hash = hash(identity.id)
        is_over_quota = guarded.reservation.is_over_quota
        if (
            self._recent_ids[id_hash % _RECENT_IDS] == id_hash
            or is_over_quota  # It may still have its replay.
            or identity.if_absent
            or (identity.others and len(identity.ids) > 1)
        ):
            if record := await self._inspector.choose(guarded, await find(store, identity)):
                return record
            if identity.if_absent:
                raise identity.if_absent
            if is_over_quota:
                raise Overloaded("share")

        store.route_tables.check_membership()
        claim = guarded.new_claim()
        record = await store.records.claim(claim)
        self._recent_ids[id_hash % _RECENT_IDS] = id_hash
        if record is None and identity.others:
            record = await self._find_rival(identity, claim)
        return record or claim

    async def _find_rival(self, identity: Identity, claim: Claim) -> Record | None:
        """Looks for a record of this request at another id, and gives the claim back to it.

        The claim is already committed, so two requests that race cannot both miss each other.
        """
        try:
            for fence_id in identity.ids_to_fence:
                if rival := await self._place_fence(fence_id, claim):
                    await self._store.attempts.end_once(AttemptResult(claim, Event.NO_EFFECT))
                    return rival
        except (Unavailable, Overloaded):
            self._store.attempts.disown(claim)
            raise
        return None

    async def _place_fence(self, fence_id: bytes, claim: Claim) -> Record | None:
        """None once the fence stands; otherwise the record that another proxy has made there."""
        while not await self._store.fences.place(fence_id, claim):
            if (rival := await self._store.records.read(fence_id)) and not rival.is_fence:
                return rival
            await self._store.records.delete_if_expired(fence_id)
        return None

    async def _take_over(self, guarded: GuardedRequest, doubt: Record) -> Claim | None:
        """For `on_doubt: retry`. None if the record has changed meanwhile."""
        if guarded.reservation.is_over_quota:
            raise Overloaded("share")
        # The doubt is about to end, and could do so before the watcher has told `notify` of it.
        await self._store.events.announce(doubt.id)
        return await self._store.records.take_over(doubt, guarded.new_claim())

    async def _replay(self, guarded: GuardedRequest, record: Record) -> Reply:
        if record.response is None:  # It is large, and is read only once there is room for it.
            try:
                async with asyncio.timeout(_WAIT_FOR_MEMORY_S):
                    await guarded.reservation.reserve_for_response(record.response_size or 0)
            except TimeoutError:
                raise Overloaded("buffered") from None
        if (stored := await self._store.records.response_of(record)) is None:
            return Reply(Step.RESPONSE_UNAVAILABLE.value, record.attempt)
        accept_encoding = guarded.request.accept_encoding
        if guarded.rule.replay_merge or replays.needs_decoding(stored, accept_encoding):
            stored = await self._inspector.adapt(guarded, stored)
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
