"""What the engine is given for a request, and what it gives back."""

from typing import Protocol

from msgspec import Struct

from proxy.core.digests import RequestDigest
from proxy.core.records import Claim, new_attempt
from proxy.engine.capacity import Reservation
from proxy.messages import Request, Response, ascii_path
from proxy.rules.identity import Identity
from proxy.rules.remembered import stored_origin
from proxy.rules.rule import Rule
from proxy.telemetry.traces import Trace


class Reply(Struct, frozen=True):
    outcome: str  # for the log and the metrics; with no response, it is the code of an error
    attempt: str | None
    response: Response | None = None


class Forwarder(Protocol):
    """Carries one caller's request to the backend, and a reply back to the caller."""

    was_sent: bool  # False for as long as no byte of the request has been written
    has_replied: bool

    @property
    def has_caller_left(self) -> bool: ...

    async def forward(self, attempt: str, not_after: float) -> Response:
        """Writes the request once, unless `not_after` has passed. Raises NoResponse."""

    def reply(self, reply: Reply) -> None:
        """Only the first reply is sent."""


class GuardedRequest(Struct):
    """A request that has been admitted, read and identified."""

    rule: Rule
    request: Request
    identity: Identity
    fingerprint: bytes
    remembered: dict[str, str]
    reservation: Reservation
    trace: Trace
    # By a scheme's mark: what a record of this request under another credential would carry.
    request_digests: dict[str, RequestDigest]
    has_met_record: bool = False  # Its key is known to be taken, even if the database then fails.

    def new_claim(self) -> Claim:
        rule, request, identity = self.rule, self.request, self.identity
        return Claim(
            identity.id,
            new_attempt(identity.id),
            identity.key.text,
            rule.name,
            request.method,
            ascii_path(request.path),
            rule.policy,
            self.fingerprint,
            self.remembered,
            identity.owner,
            identity.mark,
            stored_origin(rule, request.host, identity.key.spellings, request.upstream),
            identity.describe_caller(),
            self.request_digests.get(identity.mark),
            bool(identity.others and identity.ids_to_fence),
        )
