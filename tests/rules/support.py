"""Rules and identities for tests that need no file."""

from multidict import CIMultiDict

from proxy.rules import keys
from proxy.rules.identity import identify
from proxy.rules.keys import KeyScheme
from proxy.rules.rule import KeySchemeFields, Rule
from proxy.rules.selectors import Selector, Sources

UUID = "3f2b8c1e-0000-4000-8000-00000000abcd"


def key_scheme(
    scope="header:authorization", *, key="header:idempotency-key", namespace="", **fields
):
    """Each of the first three is selectors, with spaces between."""
    parts = (tuple(map(Selector.parse, each.split())) for each in (key, scope, namespace))
    return KeyScheme(*parts, **fields)


def rule(scheme=None, **fields):
    """The usual rule for POST /payments, with the given key scheme. Fields are as in a file."""
    given = vars(scheme or _BY_AUTHORIZATION)
    parsed = Rule.model_validate({"name": "payments", "path": "/payments", "ttl": "1h"} | fields)
    return parsed.with_changes(**{name: given[name] for name in KeySchemeFields.model_fields})


_BY_AUTHORIZATION = key_scheme()


def sources(key, **headers):
    """An underscore in a header's name stands for a hyphen."""
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    return Sources(CIMultiDict({"Idempotency-Key": key, **fields}), "", {})


def key_in(its_scheme, found):
    return keys.valid_key(its_scheme, keys.offered_keys(its_scheme, found), 255)


def identity(its_rule, key, **headers):
    found = sources(key, **headers)
    scheme = its_rule.key_scheme
    return identify(scheme, its_rule.scheme_mark, key_in(scheme, found), found)
