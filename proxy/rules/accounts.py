"""Recognising the same request under a new credential.

A credential in `scope` is part of a record's id. So after a token is refreshed or an API key is
rotated, a retry has another id, finds nothing there, and would be charged again. To prevent that, a
record also carries a digest of its key, its request and its *account*, which is what remains of the
caller once the credentials are left out. A request whose digest another live record has is refused.

These digests are part of the stored format.
"""

import base64
import json
import re

from proxy.core.digests import RequestDigest, labelled_digest
from proxy.rules.identity import FoundKey, is_unique
from proxy.rules.selectors import VOUCHED, VOUCHER

# Stripe and others put these in their API keys. One key may be used in both modes.
_MODES = ("_test_", "_live_")
# A JWT should have no padding, but those of AWS's load balancer do.
_JWT = re.compile(r"(?:\S+ +)?\"?[\w-]+=*\.([\w-]+)=*\.[\w-]*=*\"?", re.ASCII)


def needs_request_digest(found: FoundKey) -> bool:
    """False if one account has only one id for this key, so that the id is enough."""
    if is_unique(scheme := found.scheme, found.key):
        return scheme.has_vouched_namespace
    return bool(scheme.credentials or scheme.vouched_selectors)


def request_digest(found: FoundKey, fingerprint: bytes) -> RequestDigest:
    """The scheme's mark is in the digest, so a record is compared only under its own scheme."""
    scheme, mark, key, sources = found.scheme, found.mark, found.key, found.sources
    account = [("scheme", mark), ("key", key.text), ("request", fingerprint.hex())]
    vouched: list[tuple[str, str]] = []
    of_credentials: set[tuple[str, str]] = set()
    for name, selector in scheme.scope_parts.items():
        for value in sources.values(selector):
            if selector.source in VOUCHED:
                vouched.append((name, value))
            elif name in scheme.credentials:
                of_credentials.update(_account_in(value))
            else:
                account.append((name, value))
    request = labelled_digest("account", account + sorted(of_credentials))
    if not scheme.vouched_selectors:
        return RequestDigest(request)
    kinds = sorted({VOUCHER[each.source] for each in scheme.vouched_selectors})
    voucher = [(str(kind), value) for kind in kinds for value in sources.values(kind)]
    if not found.is_readable():  # Nobody vouches, so no account can be told from this one.
        voucher = [("nobody", "")]
    return RequestDigest(
        request, labelled_digest("voucher", voucher), labelled_digest("vouched", vouched)
    )


def _account_in(credential: str) -> list[tuple[str, str]]:
    """What a credential says of its account, and keeps when it is renewed.

    Nothing is verified. A forger can only have its own request treated as another account's, which
    the backend then refuses.
    """
    try:
        if "." in credential and (found := _JWT.fullmatch(credential)):
            claims = json.loads(base64.urlsafe_b64decode(found[1] + "=="))
            if isinstance(claims, dict):
                return [(name, str(claims[name])) for name in ("iss", "sub") if name in claims]
        if credential[:6].lower() == "basic ":
            credential = base64.b64decode(credential[6:]).decode("latin-1")
    except (ValueError, RecursionError):  # Deep nesting in a token's claims raises the second.
        pass
    return [("mode", mode) for mode in _MODES if mode in credential]
