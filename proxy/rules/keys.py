"""Key schemes, and finding and checking a request's key.

A route's key scheme is the fields that decide which record a request meets.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from typing import Literal, Self

from msgspec import Struct

from proxy.errors import Problem
from proxy.rules.paths import PathPattern
from proxy.rules.selectors import ANY_KEY_HEADER, VOUCHED, WHOLE_PATH, Selector, Sources

KeyFormat = Literal["any", "uuid", "uuid4"]
KeySpelling = Literal["exact", "lenient"]
UniqueKeys = Literal["never", "uuids", "always"]

_SELECTOR_FIELDS = ("key", "scope", "namespace")
# "auth" counts only at the end of a name, since X-Auth-User and its like name an account.
_CREDENTIAL = re.compile(
    "authorization|auth(entication)?$|key|token|jwt|secret|session|passw|credential|^cookie$", re.I
)
DEFAULT_SCOPE = ("header:Authorization", "header:X-API-Key", "header:API-Key")
USUAL_CREDENTIALS = tuple(map(Selector.parse, DEFAULT_SCOPE))


@dataclass(frozen=True)
class KeyScheme:
    key: tuple[Selector, ...]
    scope: tuple[Selector, ...]
    namespace: tuple[Selector, ...] = ()
    format: KeyFormat = "any"
    key_spelling: KeySpelling = "exact"
    unique_keys: UniqueKeys = "never"

    @cached_property
    def scope_parts(self) -> dict[str, Selector]:
        """The selectors of the scope digest, in an order that the file cannot change."""
        return {str(each): each for each in sorted({*self.scope, *self.namespace})}

    @cached_property
    def namespace_parts(self) -> dict[str, Selector]:
        return {str(each): each for each in sorted(set(self.namespace))}

    @cached_property
    def selectors(self) -> frozenset[Selector]:
        return frozenset({*self.key, *self.scope, *self.namespace})

    @cached_property
    def body_fields(self) -> tuple[str, ...]:
        return tuple(sorted(each.name for each in self.selectors if each.source == "body"))

    @cached_property
    def vouched_selectors(self) -> tuple[Selector, ...]:
        return tuple(sorted(each for each in self.selectors if each.source in VOUCHED))

    @cached_property
    def credentials(self) -> frozenset[str]:
        """The `scope` selectors whose values may be renewed while the caller stays the same."""
        return frozenset(
            str(each)
            for each in set(self.scope) - set(self.namespace)
            if each.source == "cookie"
            or (each.source in ("header", "query", "body") and _CREDENTIAL.search(each.name))
        )

    @cached_property
    def query_credentials(self) -> tuple[str, ...]:
        """The credentials in the query, as `ignore` would name them."""
        return tuple(each for each in self.credentials if each.startswith("query:"))

    @cached_property
    def body_credentials(self) -> tuple[str, ...]:
        return tuple(each for each in self.body_fields if f"body:{each}" in self.credentials)

    @cached_property
    def has_key_in_path(self) -> bool:
        return any(each.source == "path" for each in self.key)

    @cached_property
    def has_vouched_namespace(self) -> bool:
        return any(each.source in VOUCHED for each in self.namespace)

    @cached_property
    def has_default_scope(self) -> bool:
        """Whether it reads only headers that any caller might have, and so may miss who it is."""
        return bool(self.scope) and set(self.scope) <= set(USUAL_CREDENTIALS)

    @cached_property
    def key_headers(self) -> frozenset[str]:
        return frozenset(each.name for each in self.key if each.source == "header")

    @cached_property
    def reads_any_key_header(self) -> bool:
        return ANY_KEY_HEADER in self.key

    def spelled_out(self) -> dict[str, str]:
        """Each field as a file would have it."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        for name in _SELECTOR_FIELDS:
            values[name] = f"[{', '.join(map(str, sorted(set(values[name]))))}]"
        return values

    @classmethod
    def from_stored(cls, stored: str) -> Self:
        members = json.loads(stored)
        for entry in list(members["scope"]):
            name, _, value = entry.partition("=")
            if name in ("key_spelling", "unique_keys"):
                members["scope"].remove(entry)
                members[name] = value
        for name in _SELECTOR_FIELDS:
            members[name] = tuple(map(_unspelled, members[name]))
        return cls(**members)

    @staticmethod
    def path_places(stored: str) -> list[tuple[str, str]]:
        """The name and place of each `path:` selector in a stored scheme."""
        members = json.loads(stored)
        texts = (each for name in _SELECTOR_FIELDS for each in members[name])
        places = (each[len("path:") :].partition("@") for each in texts if each.startswith("path:"))
        return [(name, place) for name, _, place in places if name != WHOLE_PATH.name]

    def stored(self, pattern: PathPattern) -> str:
        """The JSON that the database keeps. Records bear its digest, so it must never change.

        That is why `key_spelling` and `unique_keys`, which came later, stand inside `scope`.
        """
        members = {
            name: sorted(spelled(each, pattern) for each in set(getattr(self, name)))
            for name in _SELECTOR_FIELDS
        }
        if self.key_spelling != "exact":
            members["scope"].append(f"key_spelling={self.key_spelling}")
        if self.unique_keys != "never":
            members["scope"].append(f"unique_keys={self.unique_keys}")
        return json.dumps({**members, "format": self.format})


def mark_of(stored: str) -> str:
    """The short digest by which a record names the key scheme that claimed it."""
    return sha256(stored.encode()).hexdigest()[:8]


def spelled(selector: Selector, pattern: PathPattern) -> str:
    """A text that changes whenever the selector comes to read another value."""
    if selector.source == "path":
        return f"{selector}@{pattern.place_of(selector.name)}"
    return str(selector)


def _unspelled(text: str) -> Selector:
    source, _, name = text.partition(":")
    return Selector(source, name.partition("@")[0] if source == "path" else name)


_STRING = r'"((?:[^"\\]|\\["\\])*+)"'  # RFC 9651, section 3.3.3
_QUOTED = re.compile(_STRING)
_WITH_PARAMETERS = re.compile(
    rf'({_STRING})(?:; *+[a-z*][a-z0-9_.*-]*+(?:=(?:{_STRING}|[^;,"]++))?)++'
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
NOT_UTF8 = re.compile(r"[\ud800-\udfff]")
_HEX = "[0-9a-f]"
UUID = re.compile(rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}")
_UUID4 = re.compile(rf"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}")
_RANDOM_UUID = re.compile(_UUID4.pattern.replace("-4", "-[47]"), re.IGNORECASE | re.ASCII)
# Which keys this finds is part of the stored format. Version bits do not count: some SDKs set none.
_ANY_UUID = re.compile(UUID.pattern, re.IGNORECASE | re.ASCII)
_FORMATS = {"uuid": (UUID, "a UUID"), "uuid4": (_UUID4, "a version 4 UUID")}


class Key(Struct):
    text: str
    spellings: tuple[str, ...] = ()  # how else it was sent, and so how the backend may know it
    is_random_uuid: bool = False  # Nobody can guess such a key, or choose it by chance.
    holds_uuid: bool = False

    def __post_init__(self) -> None:
        self.is_random_uuid = _RANDOM_UUID.fullmatch(self.text) is not None
        self.holds_uuid = self.is_random_uuid or _ANY_UUID.search(self.text) is not None


def unquoted(key: str) -> str:
    if key[:1] == '"' and (quoted := _QUOTED.fullmatch(key)):
        return re.sub(r"\\(.)", r"\1", quoted[1])
    return key


def offered_keys(scheme: KeyScheme, sources: Sources) -> dict[str, str]:
    """Each value as it was sent, with the key that it stands for, not yet checked."""
    offered = _offered_in(scheme.key, scheme, sources)
    if not offered and scheme.reads_any_key_header:
        # Two such headers may be meant for different services, so they need not agree. The first
        # by name counts, since a gateway may change their order.
        ending = ANY_KEY_HEADER.name.removeprefix("*")
        for name in sorted(n for n in map(str.lower, sources.headers) if n.endswith(ending)):
            if offered := _offered_in((Selector("header", name),), scheme, sources):
                break
    return offered


def _offered_in(
    selectors: tuple[Selector, ...], scheme: KeyScheme, sources: Sources
) -> dict[str, str]:
    offered = {}
    is_lenient = scheme.key_spelling == "lenient"
    for selector in selectors:
        for sent in sources.values(selector):
            if '"' not in sent and "," not in sent:
                key = sent
            elif is_lenient and selector.source == "header":
                key = _leniently(sent)
            else:
                key = unquoted(sent)
            if key:
                offered[sent] = key if scheme.format == "any" else key.lower()
    return offered


def may_offer(scheme: KeyScheme, head: Sources) -> bool:
    """Whether the request may have a key, as far as can be told before its body is read."""
    return any(each.source == "body" for each in scheme.key) or bool(offered_keys(scheme, head))


def as_offered(scheme: KeyScheme, key: str) -> dict[str, str]:
    """As `offered_keys`, for a key that is asked about and so stands elsewhere."""
    bare = unquoted(key)
    return {key: bare if scheme.format == "any" else bare.lower()}


def valid_key(scheme: KeyScheme, offered: Mapping[str, str], max_length: float = math.inf) -> Key:
    if not offered:
        places = " or ".join(map(str, scheme.key))
        raise Problem("key_missing", f"This request needs an idempotency key, in {places}.")
    key, *others = offered.values()
    if others and others.count(key) < len(others):
        raise Problem("key_invalid", "The request has two different idempotency keys.")
    if len(key) > max_length:
        fault = f"is longer than {max_length} characters"
    elif not key.isprintable() and NOT_UTF8.search(key):
        fault = "is not UTF-8"
    elif not key.isprintable() and _CONTROL.search(key):
        fault = "holds a control character"
    elif scheme.format != "any" and not _FORMATS[scheme.format][0].fullmatch(key):
        fault = f"is not {_FORMATS[scheme.format][1]}"
    elif not others and key in offered:
        return Key(key)
    else:
        return Key(key, tuple(sorted(offered.keys() - {key})))
    raise Problem("key_invalid", f"The idempotency key {fault}.")


def _leniently(value: str) -> str:
    """Libraries join a header that is set twice with a comma, and RFC 9651 allows parameters."""
    if "," in value:
        pieces = value.split(",")
        trimmed = [piece.strip(" \t") for piece in pieces]
        if len(keys := set(map(_bare, trimmed))) == 1:
            return keys.pop() or value
        for size in range(2, len(pieces) // 2 + 1):  # the key has commas of its own
            times, remainder = divmod(len(pieces), size)
            if not remainder and trimmed[:size] * times == trimmed:
                return _bare(",".join(pieces[:size]).strip(" \t"))
    return _bare(value)


def _bare(value: str) -> str:
    if value[:1] == '"' and (found := _WITH_PARAMETERS.fullmatch(value)):
        value = found[1]
    return unquoted(value)
