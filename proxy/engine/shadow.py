"""`mode: shadow`: what `enforce` would have done with a request that is forwarded regardless."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from proxy.bodies import replays
from proxy.core.decision import Step
from proxy.core.records import AttemptResult, Record
from proxy.core.transitions import Event, State
from proxy.engine.guard import find
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import GuardedRequest
from proxy.errors import NotSent, Overloaded, ResponseLost
from proxy.messages import Response
from proxy.store import Store, Unavailable


class Seen(NamedTuple):
    response: Response
    is_whole: bool


# What came of forwarding a request.
Sighting = asyncio.Future[Seen | NotSent | ResponseLost]


class _Flight(NamedTuple):
    """A request that would hold its key. Shadow mode claims nothing, so only its worker knows."""

    record: Record
    sighting: Sighting
    noted: asyncio.Future[None]


class ShadowObserver:
    def __init__(self, store: Store, judge: BodyInspector) -> None:
        self._store, self._judge = store, judge
        self._flights: dict[bytes, _Flight] = {}

    async def observe(
        self, call: GuardedRequest, sighting: Sighting, count: Callable[[str], None]
    ) -> None:
        """Counts the outcome once, and then notes what `enforce` would have stored."""
        identity = call.identity
        record = Record(
            identity.id,
            State.IN_FLIGHT,
            "",
            1,
            identity.owner,
            call.fingerprint,
            call.rule.policy,
            0,
        )
        flight = _Flight(record, sighting, asyncio.get_running_loop().create_future())
        try:
            try:
                step = await self._wait_for_turn(call, flight) or await self._by_record(call)
            except Unavailable:
                count("database_unavailable")
                return
            count((Step.FORWARD if step is Step.TAKE_OVER else step).value)
            # The store keeps the first answer for a key, and ignores this one if there is a record.
            if step is not Step.REPLAY and not identity.if_absent:
                with suppress(Unavailable, Overloaded):
                    await self._note(call, await sighting, is_first=step is Step.FORWARD)
        finally:
            if self._flights.get(identity.id) is flight:
                del self._flights[identity.id]
            flight.noted.set_result(None)

    async def _wait_for_turn(self, call: GuardedRequest, flight: _Flight) -> Step | None:
        """The step, if a request that is still on its way decides it."""
        give_up = time.monotonic() + call.rule.wait
        while (first := self._flights.setdefault(call.identity.id, flight)) is not flight:
            if not first.sighting.done():
                step = await self._judge.decide(call, first.record)
                if step is not Step.WAIT:
                    return step
                await asyncio.wait([first.sighting], timeout=max(give_up - time.monotonic(), 0))
                if not first.sighting.done():
                    return step
            await asyncio.wait([first.noted])
        return None

    async def _by_record(self, call: GuardedRequest) -> Step:
        store, identity = self._store, call.identity
        records, doubt = await asyncio.gather(
            find(store, identity), store.shadow.read_doubt(identity.id)
        )
        if found := await self._judge.choose(call, records) or doubt:
            return await self._judge.decide(call, found)
        if identity.if_absent:
            raise identity.if_absent
        return Step.FORWARD

    async def _note(
        self, call: GuardedRequest, seen: Seen | NotSent | ResponseLost, *, is_first: bool
    ) -> None:
        if isinstance(seen, Seen):
            event = await self._judge.classify(call, seen.response, is_whole=seen.is_whole)
            if event is Event.SUCCEED and seen.is_whole:
                response = replays.to_store(seen.response, call.request.accept_encoding)
                await self._store.shadow.add_completed(
                    AttemptResult(
                        call.new_claim(), event, status=response.status, response=response
                    )
                )
        else:
            event = Event.NO_EFFECT if isinstance(seen, NotSent) else Event.LOSE_TRACK
        if event is Event.LOSE_TRACK and is_first:
            await self._store.shadow.note_doubt(call.new_claim())
