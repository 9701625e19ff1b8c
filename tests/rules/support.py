"""Rules and identities for tests that need no file."""

from multidict import CIMultiDict

from proxy.rules import keys
from proxy.rules.identity import identify
from proxy.rules.keys import KeyScheme
from proxy.rules.rule import LookUpFields, Rule
from proxy.rules.selectors import Selector, Sources

UUID = "3f2b8c1e-0000-4000-8000-00000000abcd"


def keying(scope="header:authorization", *, key="header:idempotency-key", namespace="", **fields):
    """Each of the first three is selectors, with spaces between."""
    parts = (tuple(map(Selector.parse, each.split())) for each in (key, scope, namespace))
    return KeyScheme(*parts, **fields)


def rule(keying=None, **fields):
    """The usual rule for POST /payments, but for how it finds records. Fields are as in a file."""
    scheme = vars(keying or _BY_AUTHORIZATION)
    parsed = Rule.model_validate({"name": "payments", "path": "/payments", "ttl": "1h"} | fields)
    return parsed.with_changes(**{name: scheme[name] for name in LookUpFields.model_fields})


_BY_AUTHORIZATION = keying()


def sources(key, **headers):
    """An underscore in a header's name stands for a hyphen."""
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    return Sources(CIMultiDict({"Idempotency-Key": key, **fields}), "", {})


def key_in(its_keying, found):
    return keys.valid_key(its_keying, keys.offered_keys(its_keying, found), 255)


def identity(its_rule, key, **headers):
    found = sources(key, **headers)
    scheme = its_rule.key_scheme
    return identify(scheme, its_rule.scheme_mark, key_in(scheme, found), found)
