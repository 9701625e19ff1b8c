"""A decoy: a doubt's request, changed to ask about an operation that never existed.

A backend that ignores the probe's filter finds a payment whatever it is asked. Some ignore only a
value that they cannot parse, and others refuse it, so a decoy keeps the form of the real value.
"""

import random
import re
from collections.abc import Hashable
from string import ascii_lowercase, ascii_uppercase, digits

from proxy.doubts.probes.queries import Lookup
from proxy.rules.keys import UUID
from proxy.rules.rule import Rule
from proxy.rules.selectors import VOUCHED

# No real payment has this many random digits, and they still fit a JavaScript number exactly.
_RANDOM_CHARACTERS = 15
_LAST_WORD = re.compile(r"(?<![0-9A-Za-z])([0-9A-Za-z]++)([^0-9A-Za-z]*+)\Z")
_ANY_UUID = re.compile(UUID.pattern, re.IGNORECASE)
_DATE_OR_CODE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.+Z-]+)?|[A-Za-z]{2,3}")  # EUR, or DE
_ALPHABETS = (digits, digits + "abcdef", digits + "ABCDEF", digits + ascii_uppercase)

_random = random.SystemRandom()


def replaced_names(rule: Rule, lookup: Lookup) -> set[str]:
    """The placeholders that name the operation, and not its caller. There may be none."""
    names, from_headers = set[str](), set[str]()
    for name in lookup.values[0]:
        if (selector := rule.remember.get(name)) is None:
            names.add(name)  # {key} or {attempt}
        elif selector.source not in VOUCHED and selector not in rule.scope_selectors:
            (from_headers if selector.source in ("header", "cookie") else names).add(name)
    # An endpoint may refuse a made-up date, currency or amount. Keeping them makes the test no
    # easier to pass, since the decoy then matches more payments.
    names = names or from_headers
    kept = {name for name in names if _DATE_OR_CODE.fullmatch(lookup.values[0][name])}
    kept.update(name for name, each in rule.remember.items() if "amount" in each.name.lower())
    return names - kept or names


def decoy_for(lookup: Lookup, names: set[str]) -> Lookup:
    values = tuple(each | {name: made_up(each[name]) for name in names} for each in lookup.values)
    in_headers = tuple((name, values[0][name]) for name, _ in lookup.context.header_values)
    return lookup._replace(values=values, context=lookup.context._replace(header_values=in_headers))


def kind_of(lookup: Lookup, names: set[str]) -> Hashable:
    """Doubts share a decoy if it keeps the same values, and replaces values of the same form."""
    return lookup.context._replace(header_values=()), tuple(
        _form_of(value) if name in names else value
        for each in lookup.values
        for name, value in sorted(each.items())
    )


def made_up(value: str) -> str:
    """A value of the same form: `ORD-17` gives `ORD-` and 15 digits, and a UUID gives a UUID."""
    if _ANY_UUID.search(value):
        return _ANY_UUID.sub(lambda found: _uuid_like(found[0]), value)
    last = _LAST_WORD.search(value)
    start, word, end = (value[: last.start()], last[1], last[2]) if last else (value, "", "")
    start, count = re.subn(r"[0-9]", lambda _: _drawn(digits[1:], 1), start)
    alphabet = next((a for a in _ALPHABETS if set(word) <= set(a)), digits + ascii_lowercase)
    length = max(len(word), _RANDOM_CHARACTERS - count)
    # A number cannot start with 0, and one of 19 digits that starts with 9 may overflow 64 bits.
    return start + _drawn(digits[1:9], 1) + _drawn(alphabet, length - 1) + end


def _uuid_like(uuid: str) -> str:
    """Keeps the two digits that give the version and the variant."""
    alphabet = digits + ("ABCDEF" if uuid.isupper() else "abcdef")
    return "".join(
        each if each == "-" or at in (14, 19) else _drawn(alphabet, 1)
        for at, each in enumerate(uuid)
    )


def _form_of(value: str) -> str:
    return "uuid" if UUID.fullmatch(value.lower()) else "digits" if value.isdecimal() else "text"


def _drawn(alphabet: str, length: int) -> str:
    return "".join(_random.choices(alphabet, k=length))
