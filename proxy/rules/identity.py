"""Whose request this is, and which record it meets."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from proxy.core import digests
from proxy.core.records import Record
from proxy.rules.keys import Key, KeyScheme
from proxy.rules.rule import Rule
from proxy.rules.selectors import VOUCHED, Selector, Sources

# Part of the stored format. Version bits do not count: some SDKs set none.
_HOLDS_UUID = re.compile("-".join(f"[0-9a-fA-F]{{{n}}}" for n in (8, 4, 4, 4, 12))).search
_IS_UNGUESSABLE = re.compile(
    r"[0-9a-f]{8}-[0-9a-f]{4}-[47][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
).fullmatch
_NO_NAMESPACE = digests.scope_digest([])


class Identity(NamedTuple):
    """Where one key scheme puts a request's record. During a change, `others` has the rest."""

    key: Key
    id: bytes
    scope: bytes  # the digest of who is calling
    owner: bytes | None  # only for a key that is unique across callers, whose id has no scope
    mark: str  # of the scheme
    others: tuple["Identity", ...] = ()
    is_active: bool = True  # some proxy may claim under this scheme
    # This scheme saw no caller though the one in force does, so its record may be a stranger's.
    is_hidden: bool = False
    # Raised if there is no record: the rules in force would not accept this as a new request.
    if_absent: Exception | None = None

    def owns(self, record: Record) -> bool:
        """Whether a record that was found at one of the ids is this caller's."""
        if record.id == self.id and record.owner in (None, self.owner) and not self.is_hidden:
            return True
        return any(each.owns(record) for each in self.others)

    @property
    def ids(self) -> list[bytes]:
        return list(dict.fromkeys([self.id, *[each.id for each in self.others]]))

    @property
    def ids_to_fence(self) -> set[bytes]:
        return {each.id for each in self.others if each.is_active and each.id != self.id}


class NotGuarded(Exception):
    """The request has a key only by a scheme that no proxy uses now, and no record under it."""


def identify(scheme: KeyScheme, mark: str, sources: Sources, key: Key) -> Identity:
    scope, text, unique = _digest(scheme.scope_parts, sources), key.text, scheme.unique_keys
    if unique == "never" or (unique == "uuids" and not _HOLDS_UUID(text)):
        return Identity(key, digests.record_id(scope, text), scope, None, mark)
    namespace = _digest(scheme.namespace_parts, sources) if scheme.namespace else _NO_NAMESPACE
    record_id = digests.unique_record_id(namespace, text)
    return Identity(key, record_id, scope, digests.owner(scope, text), mark)


def is_random_uuid(key: Key) -> bool:
    """Nobody can guess such a key, or choose it by chance."""
    return bool(_IS_UNGUESSABLE(key.text.lower()))


def names_a_caller(scheme: KeyScheme, sources: Sources) -> bool:
    """What is vouched for counts before it is read: the request fails if it turns out missing."""
    for each in scheme.scope:  # noqa: SIM110 - any() costs three times as much
        if each.source in VOUCHED or sources.values(each):
            return True
    return False


def may_be_anonymous(rule: Rule, sources: Sources, key: Key) -> bool:
    """For a request with no `scope` value, which shares its keys with all others that have none."""
    if rule.scope_required != "with_cookies":
        return not rule.scope_required
    has_session = any(sources.headers.getall("Cookie", ()))
    return not (has_session and rule.key_scheme.scope) or is_random_uuid(key)


def _digest(parts: Mapping[str, Selector], sources: Sources) -> bytes:
    return digests.scope_digest(
        [(name, value) for name, each in parts.items() for value in sources.values(each)]
    )
