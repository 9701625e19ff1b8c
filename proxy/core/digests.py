"""The digests that name a record and compare requests. They are part of the stored format.

Each text follows its length, so that no two sequences of texts give the same bytes.
"""

from hashlib import sha256

from msgspec import Struct

KEY_PREFIX_BYTES = 8
_OWNER_BYTES = 16


class RequestDigest(Struct, frozen=True, gc=False):
    """Stands for a key, a request and an account. See rules/accounts.py."""

    request: bytes
    # If `jwt` or `authorize` names the account, those values are kept apart, with who gave them.
    # They tell two accounts apart only if the same issuer or endpoint gave both.
    voucher: bytes = b""
    vouched: bytes = b""


def labelled_digest(label: str, parts: list[tuple[str, str]]) -> bytes:
    """Of (name, value) pairs. The label keeps digests that serve different purposes apart."""
    text = label
    for name, value in parts:
        text += f"{len(name)}:{name}{len(value)}:{value}"
    return sha256(text.encode(errors="surrogatepass")).digest()


def scope_digest(parts: list[tuple[str, str]]) -> bytes:
    """Of (selector, value) pairs, sorted by selector."""
    return labelled_digest("scope", parts)


def key_prefix(key: str) -> bytes:
    return sha256(key.encode()).digest()[:KEY_PREFIX_BYTES]


def record_id(scope: bytes, key: str) -> bytes:
    """32 bytes. The start depends on the key alone, so the primary key also serves a search."""
    return key_prefix(key) + sha256(scope + key.encode()).digest()[KEY_PREFIX_BYTES:]


def unique_record_id(namespace: bytes, key: str) -> bytes:
    """For a key that is unique across callers. It never equals the id of any scope's record."""
    return record_id(b"unique" + namespace, key)


def owner(scope: bytes, key: str) -> bytes:
    """Whose record a unique key has. With the key in it, it links no two records."""
    return sha256(b"owner" + scope + key.encode()).digest()[:_OWNER_BYTES]
