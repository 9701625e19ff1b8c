"""The part of a rule that a record keeps, so that editing the rule cannot alter it."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

Compare = Literal["canonical", "bytes", "none"]
OnDoubt = Literal["hold", "retry", "expire"]

# `ttl: never` is a thousand years, so that expiry needs no special case.
NEVER_S = 1000 * 365 * 86400.0


@dataclass(frozen=True)
class Terms:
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
    def from_stored(text: str) -> "Terms | None":
        """None if they cannot be read. Such a record is neither replayed nor freed."""
        try:
            return _STORED.validate_json(text)
        except ValidationError:
            return None

    @cached_property
    def doubt_ttl_s(self) -> float | None:
        """How long doubt lasts if nobody settles it; None for ever."""
        return self.ttl_s if self.on_doubt == "expire" else None


_STORED = TypeAdapter(Terms)
