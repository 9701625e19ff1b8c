"""The part of a rule that a record keeps, so that editing the rule cannot alter it.

A key's record, and what an attempt's owner says of it.
"""

import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from proxy.core.transitions import Event, State
from proxy.messages import Response

Compare = Literal["canonical", "bytes", "none"]
OnDoubt = Literal["hold", "retry", "expire"]

# `ttl: never` is a thousand years, so that expiry needs no special case.
NEVER_S = 1000 * 365 * 86400.0


@dataclass(frozen=True)
class RecordPolicy:
    """A running proxy fails on a member that it does not know, so new facts need new columns."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    compare: Compare
    ignore: tuple[str, ...]
    ttl_s: float
    deadline_s: float
    on_doubt: OnDoubt

    @cached_property
    def stored(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_stored(text: str) -> "RecordPolicy | None":
        """None if they cannot be read. Such a record is neither replayed nor freed."""
        try:
            return _STORED.validate_json(text)
        except ValidationError:
            return None

    @cached_property
    def doubt_ttl_s(self) -> float | None:
        """How long doubt lasts if nobody settles it; None for ever."""
        return self.ttl_s if self.on_doubt == "expire" else None


_STORED = TypeAdapter(RecordPolicy)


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
    policy: RecordPolicy
    fingerprint: bytes
    remembered: dict[str, str] | None = None
    owner: bytes | None = None
    scheme_mark: str | None = None
    origin: str | None = None
    is_retry: bool = False  # it has taken over a record that was in doubt


class AttemptResult(NamedTuple):
    """An owner's last word on its attempt."""

    claim: Claim
    event: Event
    reason: str = ""  # why the outcome is unknown
    status: int | None = None
    response: Response | None = None  # to store; None if it is too large


@dataclass(slots=True)
class Record:
    """A live record as a request finds it."""

    id: bytes
    state: State
    attempt: str
    attempts: int
    owner: bytes | None
    fingerprint: bytes  # as stored
    policy: RecordPolicy | None  # None if the record cannot be read
    age_s: float  # since its completion, or else since its first claim
    status: int | None = None
    response_size: int | None = None  # None if there is no answer
    response: bytes | None = None  # as stored; a large one is read separately
    is_fence: bool = False  # It stands for a record under another key scheme.

    @property
    def may_be_retried(self) -> bool:
        terms = self.policy
        return terms is not None and terms.on_doubt == "retry" and self.age_s < terms.ttl_s
