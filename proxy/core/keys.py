"""Finding a request's key, and checking it."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from proxy.core.errors import Problem
from proxy.core.keying import Keying
from proxy.core.selectors import Sources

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
_FORMATS = {"uuid": (UUID, "a UUID"), "uuid4": (_UUID4, "a version 4 UUID")}


class Key(NamedTuple):
    text: str
    spellings: tuple[str, ...] = ()  # how else it was sent, and so how the backend may know it


def unquoted(key: str) -> str:
    if key[:1] == '"' and (quoted := _QUOTED.fullmatch(key)):
        return re.sub(r"\\(.)", r"\1", quoted[1])
    return key


def offered_keys(keying: Keying, sources: Sources) -> dict[str, str]:
    """Each value as it was sent, with the key that it stands for, not yet checked."""
    offered = {}
    is_lenient = keying.key_spelling == "lenient"
    for selector in keying.key:
        for sent in sources.values(selector):
            if '"' not in sent and "," not in sent:
                key = sent
            elif is_lenient and selector.source == "header":
                key = _leniently(sent)
            else:
                key = unquoted(sent)
            if key:
                offered[sent] = key if keying.format == "any" else key.lower()
    return offered


def may_offer(keying: Keying, head: Sources) -> bool:
    """Whether the request may have a key, as far as can be told before its body is read."""
    return any(each.source == "body" for each in keying.key) or bool(offered_keys(keying, head))


def as_offered(keying: Keying, key: str) -> dict[str, str]:
    """As `offered_keys`, for a key that is asked about and so stands elsewhere."""
    bare = unquoted(key)
    return {key: bare if keying.format == "any" else bare.lower()}


def valid_key(keying: Keying, offered: Mapping[str, str], max_length: float = math.inf) -> Key:
    if not offered:
        places = " or ".join(map(str, keying.key))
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
    elif keying.format != "any" and not _FORMATS[keying.format][0].fullmatch(key):
        fault = f"is not {_FORMATS[keying.format][1]}"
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
