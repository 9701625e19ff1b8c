"""What a record means for a request, and what an answer means for a record.

Enforce mode acts on these two functions, shadow mode counts them, and the model check runs them.
"""

from enum import Enum

from proxy.core.answers import Answer
from proxy.core.headers import joined
from proxy.core.identity import Identity
from proxy.core.outcomes import meaning_of
from proxy.core.records import Record
from proxy.core.rules import Rule
from proxy.core.transitions import Event, State

_EVENTS = {"store": Event.SUCCEED, "free": Event.NO_EFFECT, "doubt": Event.LOSE_TRACK}


class Step(Enum):
    FORWARD = "forwarded"
    TAKE_OVER = "taken_over"  # forward it, in place of an attempt that is in doubt
    REPLAY = "replayed"
    ASK = "asked"  # probe, then look again
    WAIT = "in_progress"  # look again, for as long as the route waits
    # Refusals. Each value is an error's code.
    CALLER_CHANGED = "caller_changed"
    KEY_REUSED = "key_reused"
    OUTCOME_UNKNOWN = "outcome_unknown"
    RESPONSE_UNAVAILABLE = "response_unavailable"


def decide(
    identity: Identity, record: Record | None, is_same: bool | None, *, may_ask: bool = False
) -> Step:
    """`is_same` says if the record was made for this very request; None if nobody can tell."""
    if record is None:
        return Step.FORWARD
    if not identity.owns(record):  # first, since any other answer would tell of the record
        return Step.CALLER_CHANGED
    if is_same is False:
        return Step.KEY_REUSED
    if record.state is State.COMPLETED:
        return Step.REPLAY if is_same and record.answer_size else Step.RESPONSE_UNAVAILABLE
    if record.state is State.IN_FLIGHT:
        return Step.WAIT
    if may_ask:
        return Step.ASK
    return Step.TAKE_OVER if is_same and record.may_be_retried else Step.OUTCOME_UNKNOWN


def classify(rule: Rule, answer: Answer, max_bytes: int, *, is_whole: bool = True) -> Event:
    """What the backend's answer means. Its body is read only up to `max_bytes`, once decoded."""
    if rule.outcomes:
        outcome = meaning_of(rule.outcomes, answer, max_bytes, is_whole=is_whole)
        if outcome is not None:
            return _EVENTS[outcome.then]
    status = answer.status
    if status in rule.doubt_statuses:
        return Event.LOSE_TRACK
    if status in rule.store_statuses:
        return Event.SUCCEED
    if rule.doubts_server_errors and status >= 500 and not _is_refusal(answer):
        return Event.LOSE_TRACK
    return Event.NO_EFFECT


def _is_refusal(answer: Answer) -> bool:
    """The server errors that are sent on purpose, before any work."""
    asks_for_retry = answer.status == 503 and joined(answer.headers, b"retry-after")
    return answer.status == 501 or bool(asks_for_retry)
