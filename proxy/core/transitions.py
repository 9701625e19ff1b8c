"""Every way in which a record may change. The store's SQL is tested against this table.

A key reaches the backend only after CLAIM or RETRY. So the promise rests on the ways back to a
state that can be claimed, and each of them needs a reason:

- NO_EFFECT: the owner has proof that it sent nothing, or the backend refused the request;
- SETTLE_UNPAID: a probe or an operator established that nothing happened;
- EXPIRE and EXPIRE_DOUBT: the route says how long a key is remembered.

Silence is not a reason. An owner that stops renewing may be dead, or only paused with its request
already at the backend, so LAPSE leads to doubt and never frees the key.

LAPSED and IN_DOUBT look the same from outside. They differ in who may act: the owner of a lapsed
lease may come back with the facts, while IN_DOUBT is the owner's own last word.

Whoever acts on what it saw earlier may be out of date: the key may since have been freed and
claimed again. Such events are fenced: they name an attempt, and apply only to that attempt.
"""

from enum import StrEnum, auto


class State(StrEnum):
    ABSENT = auto()
    IN_FLIGHT = auto()
    LAPSED = auto()
    IN_DOUBT = auto()
    COMPLETED = auto()
    EXPIRED = auto()

    @property
    def public(self) -> str:
        """The name that callers and operators know."""
        return State.IN_DOUBT.value if self is State.LAPSED else self.value


class Event(StrEnum):
    # By a request.
    CLAIM = auto()
    RETRY = auto()  # only under `on_doubt: retry`
    # By the attempt's owner.
    RENEW = auto()
    SUCCEED = auto()
    NO_EFFECT = auto()
    LOSE_TRACK = auto()
    # By a probe or an operator.
    SETTLE_PAID = auto()
    SETTLE_UNPAID = auto()
    ERASE = auto()
    REOPEN = auto()  # only after SETTLE_PAID, which may have been wrong
    # By the database's clock.
    LAPSE = auto()
    EXPIRE = auto()
    EXPIRE_DOUBT = auto()  # only under `on_doubt: expire`
    SWEEP = auto()


_OWNED = (State.IN_FLIGHT, State.LAPSED)
DOUBTFUL = (State.LAPSED, State.IN_DOUBT)

_ROWS = (
    ((State.ABSENT, State.EXPIRED), Event.CLAIM, State.IN_FLIGHT),
    (_OWNED, Event.RENEW, State.IN_FLIGHT),
    (_OWNED, Event.SUCCEED, State.COMPLETED),
    (_OWNED, Event.NO_EFFECT, State.ABSENT),
    (_OWNED, Event.LOSE_TRACK, State.IN_DOUBT),
    ((State.IN_FLIGHT,), Event.LAPSE, State.LAPSED),
    (DOUBTFUL, Event.RETRY, State.IN_FLIGHT),
    (DOUBTFUL, Event.SETTLE_PAID, State.COMPLETED),
    (DOUBTFUL, Event.SETTLE_UNPAID, State.ABSENT),
    (DOUBTFUL, Event.EXPIRE_DOUBT, State.EXPIRED),
    ((State.COMPLETED,), Event.ERASE, State.COMPLETED),
    ((State.COMPLETED,), Event.REOPEN, State.IN_DOUBT),
    ((State.COMPLETED,), Event.EXPIRE, State.EXPIRED),
    ((State.EXPIRED,), Event.SWEEP, State.ABSENT),
)

TRANSITIONS = {(start, event): end for starts, event, end in _ROWS for start in starts}

FENCED = frozenset(Event) - {
    Event.CLAIM,
    Event.LAPSE,
    Event.EXPIRE,
    Event.EXPIRE_DOUBT,
    Event.SWEEP,
}


def after(state: State, event: Event, *, same_attempt: bool = True) -> State | None:
    """The state that follows, or None if the event must change nothing."""
    if event in FENCED and not same_attempt:
        return None
    return TRANSITIONS.get((state, event))


def ending(event: Event, *, is_takeover: bool) -> Event:
    """An attempt's last event. A retry that had no effect says nothing of the attempt before it."""
    return Event.LOSE_TRACK if is_takeover and event is Event.NO_EFFECT else event
