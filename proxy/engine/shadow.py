"""`mode: shadow`: what `enforce` would have done with a request that is forwarded regardless.

Shadow mode claims nothing, so it never holds a request up. It does store each success afterwards,
so that a retry which comes after the switch to `enforce` is replayed.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from proxy.bodies import replays
from proxy.core.decision import Step
from proxy.core.records import AttemptResult, Record
from proxy.core.transitions import Event, State
from proxy.engine.guard import another_callers, find_same_request, find_without_claiming
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import GuardedRequest
from proxy.errors import NotSent, Overloaded, ResponseLost, Unavailable
from proxy.messages import Response
from proxy.store import Store


class CopiedResponse(NamedTuple):
    response: Response
    is_whole: bool


ForwardResult = CopiedResponse | NotSent | ResponseLost


class _InFlight(NamedTuple):
    """A request that would be holding its key. With no claim, only its own worker knows of it."""

    record: Record
    result: asyncio.Future[ForwardResult]
    stored: asyncio.Future[None]


class ShadowObserver:
    def __init__(self, store: Store, inspector: BodyInspector) -> None:
        self._store, self._inspector = store, inspector
        self._in_flight: dict[bytes, _InFlight] = {}

    async def observe(
        self,
        guarded: GuardedRequest,
        result: asyncio.Future[ForwardResult],
        count: Callable[[str], None],
    ) -> None:
        """Counts the outcome once, and then stores what `enforce` would have stored."""
        identity, policy = guarded.identity, guarded.rule.policy
        record = Record(
            identity.id, State.IN_FLIGHT, "", 1, identity.owner, guarded.fingerprint, policy, 0
        )
        record.caller = identity.describe_caller()
        own = _InFlight(record, result, asyncio.get_running_loop().create_future())
        try:
            try:
                step = await self._wait_for_turn(guarded, own) or await self._by_record(guarded)
            except Unavailable:
                count("database_unavailable")
                return
            count((Step.FORWARD if step is Step.TAKE_OVER else step).value)
            # The store keeps the first response for a key, and ignores this one if it has a record.
            if step is not Step.REPLAY and not identity.if_absent:
                with suppress(Unavailable, Overloaded):
                    await self._store_result(guarded, await result, is_first=step is Step.FORWARD)
        finally:
            if self._in_flight.get(identity.id) is own:
                del self._in_flight[identity.id]
            own.stored.set_result(None)

    async def _wait_for_turn(self, guarded: GuardedRequest, own: _InFlight) -> Step | None:
        """The step, if it is decided by an earlier request that is still at the backend."""
        give_up = time.monotonic() + guarded.rule.wait
        while (first := self._in_flight.setdefault(guarded.identity.id, own)) is not own:
            if not first.result.done():
                step = await self._inspector.decide(guarded, first.record)
                if step is not Step.WAIT:
                    return step
                await asyncio.wait([first.result], timeout=max(give_up - time.monotonic(), 0))
                if not first.result.done():
                    return step
            await asyncio.wait([first.stored])
        return None

    async def _by_record(self, guarded: GuardedRequest) -> Step:
        store, identity = self._store, guarded.identity
        records, doubts = await asyncio.gather(
            find_without_claiming(store, identity),
            asyncio.gather(*map(store.shadow.read_doubt, identity.ids)),
        )
        found = await self._inspector.choose(guarded, records or list(filter(None, doubts)))
        if found := found or await find_same_request(store, guarded):
            step = await self._inspector.decide(guarded, found)
            if step is Step.CALLER_CHANGED:
                raise another_callers(guarded.rule, identity, found)
            return step
        if identity.if_absent:
            raise identity.if_absent
        return Step.FORWARD

    async def _store_result(
        self, guarded: GuardedRequest, result: ForwardResult, *, is_first: bool
    ) -> None:
        if isinstance(result, CopiedResponse):
            event = await self._inspector.classify(guarded, result.response, result.is_whole)
            if event is Event.SUCCEED and result.is_whole:
                response = replays.to_store(result.response, guarded.request)
                success = AttemptResult(guarded.new_claim(), event, "", response.status, response)
                await self._store.shadow.add_completed(success)
        else:
            event = Event.NO_EFFECT if isinstance(result, NotSent) else Event.LOSE_TRACK
        if event is Event.LOSE_TRACK and is_first:
            await self._store.shadow.note_doubt(guarded.new_claim())
