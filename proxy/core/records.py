"""A key's record, the claim that creates it, and the result that ends an attempt."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Literal
from uuid import UUID

from msgspec import Struct
from pydantic import ConfigDict, TypeAdapter, ValidationError

from proxy.core.digests import RequestDigest
from proxy.core.transitions import Event, State
from proxy.messages import Response

Compare = Literal["canonical", "bytes", "none"]
OnDoubt = Literal["hold", "retry", "expire"]

# `ttl: never` is a thousand years, so that expiry needs no special case.
NEVER_S = 1000 * 365 * 86400.0


@dataclass(frozen=True)
class RecordPolicy:
    """The part of a rule that a record keeps, so that editing the rule cannot alter it.

    It is stored as JSON in the column `terms`. A running proxy of the previous release fails on a
    member that it does not know, so new facts need new columns.
    """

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
        """None if it cannot be read. Such a record is neither replayed nor freed."""
        try:
            return _STORED.validate_json(text)
        except ValidationError:
            return None

    @cached_property
    def doubt_ttl_s(self) -> float | None:
        """How long doubt lasts if nobody settles it; None for ever."""
        return self.ttl_s if self.on_doubt == "expire" else None


_STORED = TypeAdapter(RecordPolicy)


_ID_BYTES_IN_ATTEMPT = 4


def new_attempt(record_id: bytes = b"") -> str:
    """A version 4 UUID that ends with the first bytes of its record's id.

    So the primary key finds a record by its attempt, and no payment pays for another index. The
    other 90 bits are random, and they come first so that a shortened id still tells two attempts
    apart. This takes a third of the time that uuid.uuid4() takes to print.
    """
    digits = (os.urandom(16) + record_id[:_ID_BYTES_IN_ATTEMPT])[-16:].hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def id_prefix_in(attempt: UUID) -> bytes:
    """How the id of an attempt's record begins, unless an earlier release made the attempt."""
    return attempt.bytes[-_ID_BYTES_IN_ATTEMPT:]


class Claim(Struct):
    """One attempt at a key: the row to insert, and once that is done, proof of owning it."""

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
    caller: str | None = None  # see rules/callers.py
    request_digest: RequestDigest | None = None
    # Until it is confirmed, it expires with its lease and leaves no doubt. See Guard._find_rival.
    is_tentative: bool = False
    is_takeover: bool = False  # It has taken over a record that was in doubt.
    # The rest is filled in once it has won, so that it can be put back if the database loses it.
    claimed_at: float = 0  # the record's, in Unix time by the database's clock
    began_at: float = 0  # this attempt's, which is later if it is a retry
    attempts: int = 1
    fence_ids: tuple[bytes, ...] = ()
    fence_digests: dict[bytes, RequestDigest] | None = None  # the request's, under those schemes


class AttemptResult(Struct, frozen=True):
    """How an attempt ended, as the worker that ran it reports."""

    claim: Claim
    event: Event
    reason: str = ""  # why the outcome is unknown
    status: int | None = None
    response: Response | None = None  # to store; only for a success that is small enough


class Record(Struct):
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
    response_size: int | None = None  # None if there is no response
    response: bytes | None = None  # as stored; a large one is read separately
    caller: str | None = None  # see rules/callers.py
    is_fence: bool = False  # It stands for a record under another key scheme.

    @property
    def may_be_retried(self) -> bool:
        policy = self.policy
        return policy is not None and policy.on_doubt == "retry" and self.age_s < policy.ttl_s
