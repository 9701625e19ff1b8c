"""What a record keeps of its request, so that a probe or an operator can look the payment up.

That is the route's `remember` values, and the request's `Origin`: enough to ask the backend in the
same way as the payment reached it.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256

from msgspec.structs import replace
from pydantic import BaseModel, ValidationError

from proxy.rules.keys import NOT_UTF8
from proxy.rules.paths import PathPattern
from proxy.rules.rule import Rule
from proxy.rules.selectors import WHOLE_PATH, Sources

MAX_REMEMBERED_LENGTH = 1024  # Arbitrary, and far above any order number.


class Origin(BaseModel, frozen=True):
    """A record of release 1 has none. A value that could not be kept is an empty text."""

    host: str  # the `Host` that the backend got
    upstream: str | None = None  # the mark of its `upstream.url`; None before release 3
    spellings: tuple[str, ...] = ()  # of the key as it was sent, where that was another way
    remembered_from: Mapping[str, str] = {}  # each name's selector


@lru_cache(maxsize=256)  # most records of a route have the same
def stored_origin(rule: Rule, host: str, spellings: tuple[str, ...], upstream: str = "") -> str:
    host, *sent = (each if is_keepable(each) else "" for each in (host, *spellings))
    members = {"upstream": upstream, "spellings": sent, "remembered_from": rule.remembered_from}
    present = {name: value for name, value in members.items() if value}
    return json.dumps({"host": host, **present}, separators=(",", ":"))


def upstream_mark(url: str) -> str:
    """A digest, which keeps a record short however long the URL is."""
    return sha256(url.encode()).hexdigest()[:8]


def read_origin(stored: str) -> Origin | None:
    """None if it cannot be read."""
    try:
        return Origin.model_validate_json(stored)
    except ValidationError:
        return None


def as_sent(
    sources: Sources, pattern: PathPattern, path: str, fields: Mapping[str, Sequence[str]] | None
) -> Sources:
    """The sources with each value as the caller spelled it, which is how the backend knows it.

    For the ids of records, `A7;2` in a path is `A7`, and the number `2024.10` is `2024.1`. A probe
    that asked by those would find nothing, and the payment would be made again.
    """
    values = {}
    if (segments := pattern.segments_as_sent(path)) is not None:
        values = pattern.values(segments) | {WHOLE_PATH.name: "/" + "/".join(segments)}
    return replace(sources, path=values, body={**sources.body, **(fields or {})})


def remembered(rule: Rule, sources: Sources) -> dict[str, str]:
    """A value that is ambiguous, too long or not text is left out, so no probe acts on it."""
    kept = {}
    for name, selector in rule.remember.items():
        values = set(sources.values(selector))
        if len(values) == 1 and is_keepable(value := values.pop()):
            kept[name] = value
    return kept


def is_keepable(value: str) -> bool:
    return len(value) <= MAX_REMEMBERED_LENGTH and not NOT_UTF8.search(value)
