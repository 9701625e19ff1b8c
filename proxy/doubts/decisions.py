"""Decisions by people, one or many: what would come of each, and carrying them out."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Literal, NamedTuple

from proxy.core.records import NEVER_S
from proxy.core.transitions import Event, State, after
from proxy.messages import Response
from proxy.store import Store, Unavailable
from proxy.store.decisions import Decision
from proxy.store.search import AuditEntry, RecordDetails
from proxy.telemetry.logs import log

Action = Literal["release", "complete", "erase", "reopen"]

_AT_ONCE = 100
_EVENTS = {
    "release": Event.SETTLE_UNPAID,
    "complete": Event.SETTLE_PAID,
    "erase": Event.ERASE,
    "reopen": Event.REOPEN,
}


class Ruling(NamedTuple):
    """What a person wants done to one attempt."""

    action: Action
    id: bytes
    attempt: str
    force: bool = False
    answer: Response | None = None  # for `complete`
    unless_reopened: bool = False


class Obstacle(Enum):
    GONE = auto()
    NEW_ATTEMPT = auto()
    WRONG_STATE = auto()
    BACKENDS_OWN = auto()
    REOPENED = auto()
    NEEDS_FORCE = auto()
    CHANGED = auto()  # and back again, between two looks


# Those that someone else's decision may have put there.
_OVERTAKEN = (Obstacle.GONE, Obstacle.NEW_ATTEMPT, Obstacle.WRONG_STATE, Obstacle.REOPENED)


class Effect(NamedTuple):
    """What came of a ruling, or would."""

    record: RecordDetails | None  # as the ruling found it
    obstacle: Obstacle | Unavailable | None = None
    earlier: AuditEntry | None = None  # the decision that stands in its way


class _Standing(NamedTuple):
    record: RecordDetails
    can_reopen: bool


class Decider:
    def __init__(self, store: Store, actor: str, reason: str) -> None:
        self._store, self._actor, self._reason = store, actor, reason

    async def predict(self, rulings: Sequence[Ruling]) -> list[Effect]:
        """Each ruling sees what those before it would have done."""
        standings = await self._look(rulings)
        effects = []
        for ruling in rulings:
            effects.append(effect := _foreseen(ruling, standings.get(ruling.id)))
            if effect.obstacle is None:
                before = standings.pop(ruling.id)
                if ruling.action != "release":
                    standings[ruling.id] = _following(ruling, before)
        return await self._explained(rulings, effects)

    async def carry_out(self, rulings: Sequence[Ruling]) -> list[Effect]:
        """Each stands alone. After an outage, those that were not yet tried are left."""
        effects: dict[int, Effect] = {}
        outage = None
        for places in _rounds(rulings):
            if outage is None:
                try:
                    found = await self._round([rulings[place] for place in places])
                except Unavailable as error:
                    outage = Unavailable(str(error))
            if outage is not None:
                found = [Effect(None, outage)] * len(places)
            effects.update(zip(places, found, strict=True))
        return [effects[place] for place in range(len(rulings))]

    async def _round(self, rulings: list[Ruling]) -> list[Effect]:
        """Raises Unavailable only before it has written anything."""
        standings = await self._look(rulings)
        effects = await asyncio.gather(
            *(self._try(each, _foreseen(each, standings.get(each.id))) for each in rulings)
        )
        try:
            # The statement alone decides. Those that it refused are read again, only to explain.
            raced = [n for n, effect in enumerate(effects) if effect.obstacle is Obstacle.CHANGED]
            standings = await self._look([rulings[n] for n in raced])
            for n in raced:
                again = _foreseen(rulings[n], standings.get(rulings[n].id))
                effects[n] = again if again.obstacle else effects[n]
            return await self._explained(rulings, effects)
        except Unavailable:
            return effects

    async def _try(self, ruling: Ruling, foreseen: Effect) -> Effect:
        if foreseen.obstacle or (record := foreseen.record) is None:
            return foreseen
        try:
            if not await self._write(ruling, record):
                return Effect(record, Obstacle.CHANGED)
        except Unavailable as error:
            return Effect(record, error)
        details = {"force": ruling.force} if ruling.action == "release" else {}
        log.info(
            "an operator decided",
            action=ruling.action,
            actor=self._actor,
            key=record.key,
            **details,
        )
        return foreseen

    async def _write(self, ruling: Ruling, record: RecordDetails) -> bool:
        store = self._store
        decision = Decision(
            ruling.id, ruling.attempt, self._actor, self._reason, ruling.unless_reopened
        )
        match ruling.action:
            case "release":
                return await store.decisions.release(decision, force=ruling.force)
            case "complete":
                assert ruling.answer
                ttl_s = record.policy.ttl_s if record.policy else NEVER_S
                return await store.decisions.complete(decision, ruling.answer, ttl_s)
            case "erase":
                return await store.decisions.erase(decision)
            case "reopen":
                return await store.decisions.reopen(decision)

    async def _look(self, rulings: Sequence[Ruling]) -> dict[bytes, _Standing]:
        records = await self._store.search.details([each.id for each in rulings])
        asked = [each.id for each in rulings if each.action == "reopen"]
        reopenable = await self._store.decisions.reopenable(asked) if asked else set()
        return {r.id: _Standing(r, (r.id, r.attempt) in reopenable) for r in records}

    async def _explained(self, rulings: Sequence[Ruling], effects: list[Effect]) -> list[Effect]:
        pairs = list(zip(rulings, effects, strict=True))
        refused = [r.id for r, effect in pairs if effect.obstacle in _OVERTAKEN]
        last = await self._store.search.last_decisions(refused) if refused else {}
        return [
            e._replace(earlier=last.get((r.id, r.attempt))) if e.obstacle in _OVERTAKEN else e
            for r, e in pairs
        ]


def _foreseen(ruling: Ruling, standing: _Standing | None) -> Effect:
    if standing is None:
        return Effect(None, Obstacle.GONE)
    record = standing.record
    if record.attempt != ruling.attempt:
        return Effect(record, Obstacle.NEW_ATTEMPT)
    if after(record.state, _EVENTS[ruling.action]) is None:
        return Effect(record, Obstacle.WRONG_STATE)
    if ruling.action == "reopen" and not standing.can_reopen:
        return Effect(record, Obstacle.BACKENDS_OWN)
    if ruling.unless_reopened and record.reopened_at:
        return Effect(record, Obstacle.REOPENED)
    if ruling.action == "release" and record.release_needs_force and not ruling.force:
        return Effect(record, Obstacle.NEEDS_FORCE)
    return Effect(record)


def _following(ruling: Ruling, before: _Standing) -> _Standing:
    if ruling.action == "complete":
        return _Standing(replace(before.record, state=State.COMPLETED), True)
    if ruling.action == "reopen":
        reopened = replace(before.record, state=State.IN_DOUBT, reopened_at=datetime.now(UTC))
        return _Standing(reopened, False)
    return before


def _rounds(rulings: Sequence[Ruling]) -> list[list[int]]:
    """The rulings' places, in groups that may run at once: no record stands twice in one."""
    seen: Counter[bytes] = Counter()
    turns: defaultdict[int, list[int]] = defaultdict(list)
    for place, ruling in enumerate(rulings):
        turns[seen[ruling.id]].append(place)
        seen[ruling.id] += 1
    return [
        turn[n : n + _AT_ONCE] for turn in turns.values() for n in range(0, len(turn), _AT_ONCE)
    ]
