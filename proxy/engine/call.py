"""What the engine is given for a request, and what it gives back."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from proxy.core.answers import Answer
from proxy.core.identity import Identity
from proxy.core.origins import stored_origin
from proxy.core.records import Claim, new_attempt
from proxy.core.requests import Request, ascii_path
from proxy.core.rules import Rule
from proxy.engine.tickets import Ticket
from proxy.telemetry.traces import Trace

Receive = Callable[[], Awaitable[Answer]]  # raises Broken


class Line(Protocol):
    """The way from one caller to the backend."""

    @property
    def has_caller_left(self) -> bool: ...

    async def send(self, attempt: str, traceparent: bytes | None, not_after: float) -> Receive:
        """Writes it, once. If this raises NotSent, or is cancelled, nothing was written."""


@dataclass(slots=True)
class Call:
    """A request that has been admitted and identified."""

    rule: Rule
    request: Request
    identity: Identity
    fingerprint: bytes
    remembered: dict[str, str]
    ticket: Ticket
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
            rule.terms,
            self.fingerprint,
            self.remembered,
            identity.owner,
            identity.mark,
            stored_origin(rule, request.host, identity.key.spellings),
        )


class Reply(NamedTuple):
    outcome: str  # an error's code if there is no answer
    attempt: str | None
    answer: Answer | None = None
