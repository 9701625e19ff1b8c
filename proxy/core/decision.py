"""What a record means for a request that meets it.

Enforce mode acts on this decision, shadow mode counts it, and the model check runs it.
"""

from enum import Enum, auto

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


class Whose(Enum):
    """Whose record a request has met."""

    OWN = auto()
    SAME_ACCOUNT = auto()  # It is this very request, sent under another credential.
    OTHER = auto()


def decide(
    record: Record | None, whose: Whose, is_same: bool | None, *, may_ask: bool = False
) -> Step:
    """`is_same` says if the record was made for this very request; None if nobody can tell."""
    if record is None:
        return Step.FORWARD
    if whose is Whose.SAME_ACCOUNT and record.state is State.IN_FLIGHT:
        return Step.WAIT  # The backend may yet refuse the old credential, which frees the key.
    if whose is not Whose.OWN:  # This comes early, since any other step would tell of the record.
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
