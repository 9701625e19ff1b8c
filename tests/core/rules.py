"""Rules and identities for tests that need no file."""

from multidict import CIMultiDict

from proxy.core import keys
from proxy.core.identity import identify
from proxy.core.keying import Keying
from proxy.core.paths import PathPattern
from proxy.core.rules import Rule
from proxy.core.selectors import Selector, Sources
from proxy.core.terms import Terms

UUID = "3f2b8c1e-0000-4000-8000-00000000abcd"


def keying(scope="header:authorization", *, key="header:idempotency-key", namespace="", **fields):
    """Each of the first three is selectors, with spaces between."""
    parts = (tuple(map(Selector.parse, each.split())) for each in (key, scope, namespace))
    return Keying(*parts, **fields)


def rule(**fields):
    """The defaults, but for how it finds records."""
    usual = {
        "name": "payments",
        "pattern": PathPattern.parse("/payments"),
        "methods": frozenset({"POST"}),
        "mode": "enforce",
        "keying": keying(),
        "required": True,
        "max_key_length": 255,
        "scope_required": "with_cookies",
        "terms": Terms("canonical", (), 3600.0, 300.0, "hold"),
        "wait_s": 0,
        "timeout_s": 30,
        "store_statuses": frozenset([*range(200, 300), 302, 303]),
        "doubt_statuses": frozenset(),
        "doubts_server_errors": True,
        "replay_merge": {},
        "errors": {},
        "remember": {},
        "probe": None,
        "authorize_path": None,
    }
    return Rule(**usual | fields)


def sources(key, **headers):
    """An underscore in a header's name stands for a hyphen."""
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    return Sources(CIMultiDict({"Idempotency-Key": key, **fields}), "", {})


def key_in(its_keying, found):
    return keys.valid_key(its_keying, keys.offered_keys(its_keying, found), 255)


def identity(its_rule, key, **headers):
    found = sources(key, **headers)
    return identify(its_rule.keying, its_rule.keying_mark, found, key_in(its_rule.keying, found))
