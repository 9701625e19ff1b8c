"""Every interleaving of two proxies, one key and an operator, over the product's transition table.

There is no clock: a lease may lapse and a deadline may pass between any two steps, which is what a
pause looks like. Whatever an owner or the operator has told the database may arrive at any later
time, more than once or never. A claim arrives at most once, and its acknowledgement may be lost.

A proxy reads records and answers with the product's own `decide` and `classify`. The route holds
its doubt, and nothing expires: beyond either, the promise is not made.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from proxy.core.decision import Step, Whose, decide
from proxy.core.records import Record
from proxy.core.transitions import DOUBTFUL, Event, State, after
from proxy.messages import Response
from proxy.rules.classify import classify
from proxy.rules.rule import Rule
from tests.rules import support

PROXIES = 2
REOPENINGS = 2  # of one record

_DECISIONS = (Event.SETTLE_PAID, Event.SETTLE_UNPAID, Event.REOPEN)
_RULE = support.rule()
_CALLER = support.identity(_RULE, "key")
# What an ordinary stack may answer, by what became of the request.
_ANSWERS = {
    "charged": [Response(status, [], b"") for status in (201, 303, 500, 503, 504)],
    "void": [
        Response(400, [], b""),
        Response(500, [], b""),
        Response(503, [(b"Retry-After", b"1")], b""),
    ],
}


@cache
def step_for(state, owner=None, caller=_CALLER):
    """For a request that is the same as the record's."""
    record = Record(caller.id, state, "", 1, owner, b"", _RULE.policy, 0, 201, 1)
    return decide(
        None if state is State.ABSENT else record,
        Whose.OTHER if caller.mismatch(record) else Whose.OWN,
        True,
    )


@cache
def _endings(rule, request):
    return {classify(rule, answer, 0): answer.status for answer in _ANSWERS.get(request, ())}


class Attempt(NamedTuple):
    owner: str = "claiming"  # then "cleared" to send, "waiting" for the answer, and "gone"
    claim_on_its_way: bool = True
    request: str = "unsent"  # then "on its way", and "charged" or "void"
    overdue: bool = False  # deadline + absent_after has passed
    # The events that are on their way to the database. An operator's also names the id that it was
    # prepared under, by how often the record had been reopened. An owner's has None there.
    told: frozenset = frozenset()


class World(NamedTuple):
    state: State = State.ABSENT
    holder: int | None = None  # the attempt that the record names
    attempts: tuple[Attempt, ...] = ()
    is_decided: bool = False  # completed by the operator, and so open to reopening
    reopenings: int = 0  # of the holder's record; each gives it a new public id

    @property
    def charges(self):
        return sum(attempt.request == "charged" for attempt in self.attempts)

    def changed(self, number, *, tell=None, **fields):
        attempt = self.attempts[number]
        if tell:
            seen = self.reopenings if tell in _DECISIONS else None
            fields["told"] = attempt.told | {(tell, seen)}
        attempts = list(self.attempts)
        attempts[number] = attempt._replace(**fields)
        return self._replace(attempts=tuple(attempts))

    def recorded(self, event, number):
        """The world after an event reaches the database, or None if the table refuses it."""
        state = after(self.state, event, same_attempt=number == self.holder)
        if state is None or (event is Event.REOPEN and not self.is_decided):
            return None
        holder = number if event is Event.CLAIM else self.holder
        holder = None if state is State.ABSENT else holder
        reopenings = 0 if state is State.ABSENT else self.reopenings + (event is Event.REOPEN)
        return World(state, holder, self.attempts, event is Event.SETTLE_PAID, reopenings)


@dataclass(frozen=True)
class Model:
    attempts: int = 3
    rule: Rule = _RULE
    operator_errs: bool = False  # may complete a record that was never paid, and reopen any
    # The operator may release a paid record, but a colleague who knows better completes it first,
    # and it is reopened later. That release is still on its way.
    release_is_overruled: bool = False
    ids_change: bool = True  # the safeguard: a reopening gives the record a new public id
    # The two things that the promise assumes.
    nothing_is_sent_late: bool = True
    operator_waits: bool = True

    start = World()

    def steps(self, world):
        """Each (attempt, what happens, next world)."""
        busy = sum(attempt.owner != "gone" for attempt in world.attempts)
        if busy < PROXIES and len(world.attempts) < self.attempts:
            begun = world._replace(attempts=(*world.attempts, Attempt()))
            yield len(world.attempts), "a proxy sends its claim", begun
        for number, attempt in enumerate(world.attempts):
            for actor in (self._database, self._owner, self._backend, self._operator):
                for what, following in actor(world, number, attempt):
                    yield number, what, following

    def _database(self, world, number, attempt):
        if attempt.claim_on_its_way:
            arrived = world.changed(number, claim_on_its_way=False)
            if step_for(world.state) is Step.FORWARD:
                won = arrived.recorded(Event.CLAIM, number)
                yield "the claim wins, but no acknowledgement arrives", won
                if attempt.owner == "claiming":
                    yield "the claim wins", won.changed(number, owner="cleared", tell=Event.RENEW)
            else:
                yield "the claim loses", arrived.changed(number, owner="gone")
        for event, seen in sorted(attempt.told):
            is_stale = self.ids_change and seen not in (None, world.reopenings)
            is_bounded = event is not Event.REOPEN or world.reopenings < REOPENINGS
            if not is_stale and is_bounded and (following := world.recorded(event, number)):
                yield f"{event.name} is recorded", following
        if number == world.holder and (lapsed := world.recorded(Event.LAPSE, number)):
            yield "the lease lapses", lapsed

    def _owner(self, world, number, attempt):
        def leaves(last_word):
            return world.changed(number, owner="gone", tell=last_word)

        if attempt.owner != "gone":
            yield "its proxy crashes", leaves(None)
        if attempt.owner in ("claiming", "cleared"):
            yield "its proxy gives up before sending", leaves(Event.NO_EFFECT)
        if attempt.owner == "cleared" and not (attempt.overdue and self.nothing_is_sent_late):
            sent = world.changed(number, owner="waiting", request="on its way")
            yield "its proxy sends the request", sent
        if attempt.owner == "waiting":
            yield "its proxy gets no answer", leaves(Event.LOSE_TRACK)
            for event, status in _endings(self.rule, attempt.request).items():
                yield f"its proxy gets a {status}", leaves(event)

    def _backend(self, world, number, attempt):
        if attempt.request == "on its way":
            yield "the backend charges", world.changed(number, request="charged")
            yield "the request is refused or lost", world.changed(number, request="void")
        elif not attempt.overdue and number == world.holder:  # only a holder's time is ever read
            yield "its time runs out", world.changed(number, overdue=True)

    def _operator(self, world, number, attempt):
        """A probe takes the same steps."""
        if number == world.holder and world.is_decided:
            if self.operator_errs or self.release_is_overruled:
                yield "the operator reopens it", world.changed(number, tell=Event.REOPEN)
            if self.release_is_overruled:
                overruled = world.changed(number, tell=Event.SETTLE_UNPAID)
                yield "a release that was prepared before the completion is sent", overruled
        if number != world.holder or world.state not in DOUBTFUL:
            return
        if self.operator_errs:
            yield "the operator takes it for paid", world.changed(number, tell=Event.SETTLE_PAID)
        if world.charges:
            yield "the operator finds a charge", world.changed(number, tell=Event.SETTLE_PAID)
        elif attempt.overdue or not self.operator_waits:
            yield "the operator finds no charge", world.changed(number, tell=Event.SETTLE_UNPAID)


def explore(model, is_wrong):
    """Every world that can be reached, and the shortest story that ends in a wrong one."""
    reached = {model.start: None}
    queue = deque(reached)
    while queue:
        world = queue.popleft()
        if is_wrong(world):
            return reached.keys(), _story(reached, world)
        for number, what, following in model.steps(world):
            if following not in reached:
                reached[following] = (world, number, what)
                queue.append(following)
    return reached.keys(), None


def _story(reached, world):
    lines = []
    while step := reached[world]:
        world, number, what = step
        lines.append(f"attempt {number + 1}: {what}")
    return lines[::-1]
