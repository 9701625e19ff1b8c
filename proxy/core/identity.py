"""Whose request this is, and which record it meets."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from proxy.core import digests
from proxy.core.errors import Problem
from proxy.core.keying import Keying
from proxy.core.keys import NOT_UTF8, Key, offered_keys, valid_key
from proxy.core.rules import Rule
from proxy.core.selectors import VOUCHED, Selector, Sources

MAX_REMEMBERED_LENGTH = 1024

# Part of the stored format. Version bits do not count: some SDKs set none.
_HOLDS_UUID = re.compile("-".join(f"[0-9a-fA-F]{{{n}}}" for n in (8, 4, 4, 4, 12))).search
_IS_UNGUESSABLE = re.compile(
    r"[0-9a-f]{8}-[0-9a-f]{4}-[47][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
).fullmatch
_NO_NAMESPACE = digests.scope_digest([])


class Identity(NamedTuple):
    key: Key
    id: bytes
    scope: bytes  # the digest of who is calling
    owner: bytes | None  # only for a key that is unique across callers, whose id has no scope
    other_id: bytes | None = None  # where `also_look_up` leads, if that is elsewhere
    other_owner: bytes | None = None

    def owns(self, owner: bytes | None) -> bool:
        """Whether a record that was found under either id is this caller's."""
        return owner is None or owner == self.owner or owner == self.other_owner


# The keys that a request offers under a keying. A payment has them where `key` says.
Offers = Callable[[Keying, Sources], Mapping[str, str]]


def identify(rule: Rule, sources: Sources, key: Key, offers: Offers = offered_keys) -> Identity:
    record_id, scope, owner = _locate(rule.keying, sources, key.text)
    if (other := rule.also_look_up) is not None:
        with suppress(Problem):  # with no valid key there, there is nothing to look up
            its_key = valid_key(other, offers(other, sources), rule.max_key_length)
            other_id, _, other_owner = _locate(other, sources, its_key.text)
            elsewhere = None if other_id == record_id else other_id
            return Identity(key, record_id, scope, owner, elsewhere, other_owner)
    return Identity(key, record_id, scope, owner)


def may_have_key(rule: Rule, head: Sources) -> bool:
    """As far as can be told before the body is read."""
    if rule.key_in_body or offered_keys(rule.keying, head):
        return True
    return rule.also_look_up is not None and bool(offered_keys(rule.also_look_up, head))


def names_a_caller(rule: Rule, sources: Sources) -> bool:
    """What is vouched for counts before it is read: the request fails if it turns out missing."""
    for each in rule.keying.scope:  # noqa: SIM110 - any() costs three times as much
        if each.source in VOUCHED or sources.values(each):
            return True
    return False


def may_be_anonymous(rule: Rule, sources: Sources, key: Key) -> bool:
    """For a request with no `scope` value, which shares its keys with all others that have none."""
    if rule.scope_required != "with_cookies":
        return not rule.scope_required
    has_session = any(sources.headers.getall("Cookie", ()))
    return not (has_session and rule.keying.scope) or bool(_IS_UNGUESSABLE(key.text.lower()))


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


def _locate(keying: Keying, sources: Sources, key: str) -> tuple[bytes, bytes, bytes | None]:
    """The record's id, the scope's digest, and the owner if the id does not say."""
    scope, unique = _digest(keying.scope_parts, sources), keying.unique_keys
    if unique == "never" or (unique == "uuids" and not _HOLDS_UUID(key)):
        return digests.record_id(scope, key), scope, None
    namespace = _digest(keying.namespace_parts, sources) if keying.namespace else _NO_NAMESPACE
    return digests.unique_record_id(namespace, key), scope, digests.owner(scope, key)


def _digest(parts: Mapping[str, Selector], sources: Sources) -> bytes:
    return digests.scope_digest(
        [(name, value) for name, each in parts.items() for value in sources.values(each)]
    )
