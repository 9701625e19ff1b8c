"""Whose request this is, and which record it meets.

A record's id is a digest of the key and the caller's `scope` values, so two callers can use the
same key. A key that contains a UUID is unique anyway, so its id leaves the caller out, and the
record names its caller in `owner`. A retry with a refreshed token then meets the record and is
refused, where it would otherwise be charged again.
"""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from proxy.core import digests
from proxy.core.records import Record
from proxy.rules import callers
from proxy.rules.keys import Key, KeyScheme
from proxy.rules.rule import Rule
from proxy.rules.selectors import VOUCHED, Selector, Sources, Vouched

_NO_NAMESPACE = digests.scope_digest([])
CREDENTIAL = "the credential"


class Identity(Struct, frozen=True):
    """Where one key scheme puts a request's record. During a change, `others` has the rest."""

    key: Key
    id: bytes
    scope: bytes  # the digest of who is calling
    owner: bytes | None  # only for a key that is unique across callers, whose id has no scope
    mark: str  # of the scheme
    scheme: KeyScheme
    sources: Sources
    others: tuple["Identity", ...] = ()
    is_active: bool = True  # some proxy may claim under this scheme
    # Its record may be a stranger's: this scheme saw no caller though the one in force does, or it
    # lacks a value from `jwt` or `authorize`.
    is_hidden: bool = False
    # Raised if there is no record: the rules in force would not accept this as a new request.
    if_absent: Exception | None = None

    def mismatch(self, record: Record, *, is_lookup: bool = False) -> str | None:
        """None if the record is this caller's. Otherwise CREDENTIAL, or the header that differs."""
        differs: str | None = CREDENTIAL
        # Schemes can give the same id and count other headers, since a key's own never counts.
        for each in (self, *self.others):
            if record.id == each.id and record.owner in (None, each.owner) and not each.is_hidden:
                if not (record.caller and callers.has_digests(record.caller)):
                    return None
                differs = callers.differing_header(
                    record.caller, each.scheme, each.sources.headers, each.salt, is_lookup=is_lookup
                )
                if differs is None:
                    break
        return differs

    def describe_caller(self) -> str | None:
        """What a record keeps in order to know its caller again. See callers.py."""
        scheme, sources = self.scheme, self.sources
        is_random_key, has_caller = self.key.is_random_uuid, names_a_caller(scheme, sources)
        level = callers.level_for(scheme, is_random_key=is_random_key, has_caller=has_caller)
        return callers.describe_caller(scheme, level, sources.headers, self.salt)

    @property
    def salt(self) -> bytes:
        """Guesses at a header can be tested only by a reader who also knows the scope values."""
        return self.scope + self.id

    @property
    def ids(self) -> list[bytes]:
        return list(dict.fromkeys([self.id, *[each.id for each in self.others]]))

    @property
    def ids_to_fence(self) -> set[bytes]:
        return {each.id for each in self.others if each.is_active and each.id != self.id}


class NotGuarded(Exception):
    """The request has no key and needs none, so it streams through."""


class FoundKey(Struct, frozen=True):
    """A valid key that one scheme finds in a request."""

    scheme: KeyScheme
    mark: str
    key: Key
    sources: Sources
    is_active: bool = True

    def is_readable(self) -> bool:
        """False if the token or `authorize` lacks a value that the scheme reads."""
        return all(map(self.sources.values, self.scheme.vouched_selectors))

    def with_vouched(self, vouched: Vouched) -> Self:
        return replace(self, sources=replace(self.sources, vouched=vouched))


def combine(found: list[FoundKey], refusal: Exception | None, *, has_caller: bool) -> Identity:
    """The identity of a request under several schemes.

    `refusal` is what the scheme in force makes of it, and `has_caller` whether that sees a caller.
    """
    # After a rollback, the only key may be that of a scheme which cannot be worked out. Nothing is
    # claimed or replayed under it, but a UUID or the request's digest still leads to its record.
    identities, readable = [], list(filter(FoundKey.is_readable, found))
    for each in readable or found:
        is_guessable = not (names_a_caller(each.scheme, each.sources) or each.key.is_random_uuid)
        identities.append(
            replace(
                identify(each.scheme, each.mark, each.key, each.sources),
                is_active=each.is_active and bool(readable),
                is_hidden=(has_caller and is_guessable) or not readable,
            )
        )
    first, *others = sorted(identities, key=lambda each: not each.is_active)
    # Where the key is optional, another proxy may be guarding this request, so this one must too.
    is_guarded = isinstance(refusal, NotGuarded) and first.is_active
    return replace(first, others=tuple(others), if_absent=None if is_guarded else refusal)


def identify(scheme: KeyScheme, mark: str, key: Key, sources: Sources) -> Identity:
    scope, text = _digest(scheme.scope_parts, sources), key.text
    if is_unique(scheme, key):
        namespace = _digest(scheme.namespace_parts, sources) if scheme.namespace else _NO_NAMESPACE
        record_id, owner = digests.unique_record_id(namespace, text), digests.owner(scope, text)
    else:
        record_id, owner = digests.record_id(scope, text), None
    return Identity(key, record_id, scope, owner, mark, scheme, sources)


def is_unique(scheme: KeyScheme, key: Key) -> bool:
    """Whether the key is one record for all callers."""
    unique = scheme.unique_keys
    return unique == "always" or (unique == "uuids" and key.holds_uuid)


def names_a_caller(scheme: KeyScheme, sources: Sources) -> bool:
    """A `jwt:` or `auth:` value counts before it is read, since the request fails without it."""
    for each in scheme.scope:  # noqa: SIM110 (any() takes three times as long)
        if each.source in VOUCHED or sources.values(each):
            return True
    return False


def may_be_anonymous(rule: Rule, sources: Sources, key: Key) -> bool:
    """For a request with no `scope` value, which shares its keys with all others that have none."""
    if rule.scope_required != "with_cookies":
        return not rule.scope_required
    has_session = any(sources.headers.getall("Cookie", ()))
    return not (has_session and rule.key_scheme.scope) or key.is_random_uuid


def _digest(parts: Mapping[str, Selector], sources: Sources) -> bytes:
    return digests.scope_digest(
        [(name, value) for name, each in parts.items() for value in sources.values(each)]
    )
