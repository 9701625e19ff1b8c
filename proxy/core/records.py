"""A key's record, and what an attempt's owner says of it."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from proxy.core.answers import Answer
from proxy.core.terms import Terms
from proxy.core.transitions import Event, State


def new_attempt() -> str:
    """A version 4 UUID, in a third of the time that uuid.uuid4() takes to print."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


@dataclass(slots=True)
class Claim:
    """One attempt at a key: a bid for it at first, and its ownership once that is won."""

    id: bytes
    attempt: str
    key: str
    route: str
    method: str
    path: str
    terms: Terms
    fingerprint: bytes
    remembered: dict[str, str] | None = None
    owner: bytes | None = None
    keying_mark: str | None = None
    origin: str | None = None
    is_retry: bool = False  # it has taken over a record that was in doubt


class Ending(NamedTuple):
    """An owner's last word on its attempt."""

    claim: Claim
    event: Event
    reason: str = ""  # why the outcome is unknown
    status: int | None = None
    answer: Answer | None = None  # to store; None if it is too large


@dataclass(slots=True)
class Record:
    """A live record as a request finds it."""

    id: bytes
    state: State
    attempt: str
    attempts: int
    owner: bytes | None
    fingerprint: bytes  # as stored
    terms: Terms | None  # None if the record cannot be read
    age_s: float  # since its completion, or else since its first claim
    status: int | None = None
    answer_size: int | None = None  # None if there is no answer
    answer: bytes | None = None  # as stored; a large one is read separately
    is_fence: bool = False  # It stands for a record under another key scheme.

    @property
    def may_be_retried(self) -> bool:
        terms = self.terms
        return terms is not None and terms.on_doubt == "retry" and self.age_s < terms.ttl_s
