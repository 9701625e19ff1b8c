"""What one record should be: the transition table, plus the times at which the clock acts."""

from dataclasses import dataclass, field, replace

from proxy.core.records import RecordPolicy
from proxy.core.transitions import DOUBTFUL, Event, State, after
from proxy.messages import Response

# Time moves in whole hours, so the real seconds that a test takes never cross a boundary.
HOUR = 3600.0
LEASE, DEADLINE, TTL = 1 * HOUR, 3 * HOUR, 6 * HOUR

_BEGINS_AN_ATTEMPT = (Event.CLAIM, Event.RETRY)


@dataclass
class Expected:
    tried: set = field(repr=False)  # every (state, event, same attempt) so far, for all records
    now: float = 0
    state: State = State.ABSENT
    attempt: str | None = None
    attempts: int = 0
    policy: RecordPolicy | None = None
    status: int | None = None
    response: Response | None = None
    is_decided: bool = False  # completed by an operator
    was_reopened: bool = False
    is_unheard: bool = False  # its owner has not had its last word
    claimed_at: float = 0
    attempted_at: float = 0
    since: float = 0  # the last event that starts a lease, a doubt or a ttl

    def apply(self, event, attempt=None, *, successor=None, status=None, response=None):
        """True if the table lets the event happen. `successor` is the Claim that it brings in."""
        same_attempt = attempt in (None, self.attempt)
        self.tried.add((self.state, event, same_attempt))
        state = after(self.state, event, same_attempt=same_attempt)
        if state is None or (event is Event.REOPEN and not self.is_decided):
            return False
        self.state = state
        if event is Event.CLAIM:
            self.policy, self.claimed_at, self.attempts = successor.policy, self.now, 0
            self.was_reopened = False
        if event in _BEGINS_AN_ATTEMPT:
            self.attempt, self.attempted_at = successor.attempt, self.now
            self.attempts, self.is_unheard = self.attempts + 1, True
        if event in (Event.SUCCEED, Event.LOSE_TRACK):
            self.is_unheard = False
        if event is Event.REOPEN:
            self.policy, self.was_reopened = replace(self.policy, on_doubt="hold"), True
        if event is Event.ERASE:
            self.response = None
        elif event is Event.LAPSE:
            self.since += LEASE
        elif state is not State.EXPIRED:
            self.since, self.status, self.response = self.now, status, response
            self.is_decided = event is Event.SETTLE_PAID
        return True

    def wait(self, seconds):
        self.now += seconds
        if self.state is State.IN_FLIGHT and self.now >= self.since + LEASE:
            self.apply(Event.LAPSE)
        if self.now >= self.since + TTL:
            if self.state is State.COMPLETED:
                self.apply(Event.EXPIRE)
            elif self.state in DOUBTFUL and self.policy.on_doubt == "expire":
                self.apply(Event.EXPIRE_DOUBT)

    @property
    def is_taken(self):
        return self.state not in (State.ABSENT, State.EXPIRED)

    @property
    def may_be_retried(self):
        return self.policy.on_doubt == "retry" and self.now < self.claimed_at + TTL

    @property
    def owner_may_still_send(self):
        return (
            self.state in DOUBTFUL and self.is_unheard and self.now < self.attempted_at + DEADLINE
        )
