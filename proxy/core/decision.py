"""What a record means for a request that meets it.

Enforce mode acts on this decision, shadow mode counts it, and the model check runs it.
"""

from enum import Enum

from proxy.core.records import Record
from proxy.core.transitions import State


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
    record: Record | None, *, is_own: bool, is_same: bool | None, may_ask: bool = False
) -> Step:
    """`is_own` says whether the record is this caller's, and `is_same` whether it was made for this
    very request, with None if nobody can tell."""
    if record is None:
        return Step.FORWARD
    if not is_own:  # first, since any other answer would tell of the record
        return Step.CALLER_CHANGED
    if is_same is False:
        return Step.KEY_REUSED
    if record.state is State.COMPLETED:
        return Step.REPLAY if is_same and record.response_size else Step.RESPONSE_UNAVAILABLE
    if record.state is State.IN_FLIGHT:
        return Step.WAIT
    if may_ask:
        return Step.ASK
    return Step.TAKE_OVER if is_same and record.may_be_retried else Step.OUTCOME_UNKNOWN
