"""What the engine is given for a request, and what it gives back."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from proxy.core.records import Claim, new_attempt
from proxy.engine.capacity import Reservation
from proxy.messages import Request, Response, ascii_path
from proxy.rules.identity import Identity
from proxy.rules.remembered import stored_origin
from proxy.rules.rule import Rule
from proxy.telemetry.traces import Trace

Receive = Callable[[], Awaitable[Response]]  # raises Broken


class Forwarder(Protocol):
    """The way from one caller to the backend."""

    @property
    def has_caller_left(self) -> bool: ...

    async def send(self, attempt: str, traceparent: bytes | None, not_after: float) -> Receive:
        """Writes it, once. If this raises NotSent, or is cancelled, nothing was written."""


@dataclass(slots=True)
class GuardedRequest:
    """A request that has been admitted and identified."""

    rule: Rule
    request: Request
    identity: Identity
    fingerprint: bytes
    remembered: dict[str, str]
    reservation: Reservation
    trace: Trace

    def new_claim(self) -> Claim:
        rule, request, identity = self.rule, self.request, self.identity
        return Claim(
            identity.id,
            new_attempt(),
            identity.key.text,
            rule.name,
            request.method,
            ascii_path(request.path),
            rule.policy,
            self.fingerprint,
            self.remembered,
            identity.owner,
            identity.mark,
            stored_origin(rule, request.host, identity.key.spellings),
        )


class Reply(NamedTuple):
    outcome: str  # an error's code if there is no answer
    attempt: str | None
    response: Response | None = None
