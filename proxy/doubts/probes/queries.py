"""Building a probe's request or SQL query from a record.

A request with a missing or altered value would get "not found" for a payment that exists. So this
refuses to build one, and notes a caveat when the request is sound but "not found" proves nothing.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

from proxy.core import digests
from proxy.doubts.probes.readings import MAX_RESPONSE_BYTES, Asked, scalars
from proxy.engine.request import GuardedRequest
from proxy.messages import Headers, OutboundRequest, joined
from proxy.rules.probe import Probe
from proxy.rules.remembered import read_origin
from proxy.rules.rule import Rule
from proxy.rules.selectors import Selector
from proxy.store.doubts import Paid, ProbedRecord
from proxy.templates import fill, fill_json, names_in

TIMEOUT_S = 5.0  # Arbitrary, and promised in docs/doubt.md.

_OWN_NAMES = frozenset({"key", "attempt"})
_NO_HEADER_VALUE = re.compile(r"[\x00-\x1f\x7f]|\A | \Z")  # white space at an end would be trimmed
_FIELD_PART = re.compile(r"[^.\[\]]+")  # of order.reference, or of filter[reference]
# However it is escaped, many routers split a path at a slash, and Rails at a dot. They answer 404.
_PATH_MARKS = "/\\."


class CannotProbe(Exception):
    """The probe cannot be sent. The message says why, and quotes no value."""


class Context(NamedTuple):
    """What a control must have in common with the doubt's request."""

    path: str | None  # the payment's, on a route with `**`
    path_marks: str = ""  # those of _PATH_MARKS that its values bring into the probe's path
    host: str | None = None  # None for the server's own
    header_values: tuple[tuple[str, str], ...] = ()
    upstream: str | None = None  # the mark of the backend that got it, if that is not this proxy's

    @property
    def of_path(self) -> "Context":
        """What the control's payment must have itself. The rest is taken from the doubt."""
        return Context(self.path, self.path_marks, upstream=self.upstream)


class Borrowed(NamedTuple):
    """What a waiting retry lends to a probe with `borrow`. It is never stored or logged."""

    headers: tuple[tuple[bytes, bytes], ...]
    caveat: str | None  # why "not found" would prove nothing
    scope: bytes

    def is_callers(self, paid: Paid) -> bool:
        if paid.owner is not None:
            return paid.owner == digests.owner(self.scope, paid.key)
        return paid.id == digests.record_id(self.scope, paid.key)


def borrow_from(retry: GuardedRequest, probe: Probe) -> Borrowed:
    sent, of_scope = retry.request.headers, retry.rule.key_scheme.scope_parts.values()
    headers, caveat = [], None
    for name in probe.borrow:
        for value in sent.getall(name, ()):
            headers.append((name.encode(), value.encode(errors="surrogateescape")))
        # If the retry lacks a header of the scope, so did the payment, since they share the scope.
        if not sent.get(name) and Selector("header", name.lower()) not in of_scope:
            caveat = caveat or f"the retry had no {name}"
    return Borrowed(tuple(headers), caveat, retry.identity.scope)


class Lookup(NamedTuple):
    """Everything that is needed to ask about one payment."""

    values: tuple[dict[str, str], ...]  # for one request each: the key may have several spellings
    context: Context
    caveat: str | None  # why "not found" would prove nothing
    borrowed: Borrowed | None = None
    fields: tuple[tuple[str, str], ...] = ()  # each remembered name, and the field that it was in


def lookup_for(rule: Rule, probe: Probe, subject: ProbedRecord, upstream: str = "") -> Lookup:
    """`upstream` is the mark of this proxy's backend. Raises CannotProbe."""
    origin = None if subject.origin is None else read_origin(subject.origin)
    if origin is None and subject.origin is not None:
        raise CannotProbe("the record cannot be read")
    if subject.remembered is None:
        raise CannotProbe("the remembered values cannot be decrypted")
    # Braces around any other name are plain text.
    placeholders = _OWN_NAMES.union(rule.remember)
    names = placeholders.intersection(names_in([probe.path, probe.headers, probe.body, probe.sql]))
    in_headers = names.intersection(names_in(probe.headers))
    values = {name: value for name, value in subject.placeholders().items() if name in names}
    for name in sorted(names - _OWN_NAMES):
        if not values.get(name):
            raise CannotProbe(f"the record has no usable value for {name}")
        if origin and origin.remembered_from.get(name) != rule.remembered_from[name]:
            raise CannotProbe(f"the record's {name} was remembered under another selector")

    host = origin.host if origin and probe.sends_payments_host else None
    if host is not None and (not host or _NO_HEADER_VALUE.search(host)):
        raise CannotProbe("the payment's Host was not kept")
    # A control is sent with the doubt's headers, unless a header alone names the payment.
    shared_names = sorted(in_headers - _OWN_NAMES) if len(names) > 1 else []
    shared = tuple((name, values[name]) for name in shared_names)
    in_path = "".join(values.get(name, "") for name in names_in(probe.path.partition("?")[0]))
    marks = "".join(each for each in _PATH_MARKS if each in in_path)
    path = subject.path if rule.path.open_ended else None
    elsewhere = origin.upstream if origin and origin.upstream != upstream else None
    context = Context(path, marks, host, shared, elsewhere)

    # The backend may know the key as it was sent: quoted, say, or in capitals.
    # A record of release 1 has no origin, and keeps that spelling among its remembered values.
    sent = origin.spellings if origin else (subject.remembered.get("key", subject.key),)
    keys = dict.fromkeys([*sent, subject.key] if "key" in names else [])
    each_way = tuple(values | {"key": key} for key in keys if key) or (values,)

    caveat = None
    may_be_misread = [name for name in in_headers - {"attempt"} if not _came_in_header(rule, name)]
    if "" in keys:
        caveat = "the key as it was sent was not kept"
    elif subject.attempts > 1 and "attempt" in names:
        caveat = "an earlier attempt with another id may have been paid"
    elif not all(each[name].isascii() for each in each_way for name in may_be_misread):
        caveat = "a value in a header is not ASCII, and may have been misread"
    fields = tuple((name, each.name) for name, each in rule.remember.items())
    return Lookup(each_way, context, caveat, fields=fields)


def build_request(probe: Probe, lookup: Lookup, values: Mapping[str, str]) -> OutboundRequest:
    """Raises CannotProbe."""
    for name in names_in(probe.path):
        if values.get(name, "") in ("", ".", ".."):  # the path would mean something else
            raise CannotProbe(f"the record has no usable value for {name}")
    for_headers = {**values, **dict(lookup.context.header_values)}
    for name in names_in(probe.headers):
        if _NO_HEADER_VALUE.search(for_headers.get(name, "")):
            raise CannotProbe(f"the record's {name} cannot stand in a header")

    host, body = lookup.context.host, None
    fields = {"Host": host} if host else {}
    fields |= {name: fill(value, for_headers) for name, value in probe.headers.items()}
    headers: Headers = [(name.encode(), value.encode()) for name, value in fields.items()]
    headers += lookup.borrowed.headers if lookup.borrowed else ()
    if probe.body is not None:
        body = json.dumps(fill_json(probe.body, values)).encode()
        if not joined(headers, b"content-type"):
            headers.append((b"Content-Type", b"application/json"))
    target = fill(probe.path, values, partial(quote, safe=""))
    return OutboundRequest(
        probe.method, target, headers, body, probe.url, TIMEOUT_S, MAX_RESPONSE_BYTES
    )


def asked_by(probe: Probe, lookup: Lookup, values: Mapping[str, str]) -> list[Asked]:
    """Where an item would repeat each value: under its name in the payment, or in the probe."""
    sent = parse_qsl(probe.path.partition("?")[2])
    sent += [(path[-1], text) for path, text in scalars(probe.body) if path]
    asked = []
    for name, value in values.items():
        places = [(field, text) for field, text in sent if name in names_in(text)]
        fields = [field for field, _ in places] + [f for each, f in lookup.fields if each == name]
        paths = (tuple(_FIELD_PART.findall(each)) for each in fields)
        spellings = (each[name] for each in lookup.values)
        filled = (fill(text, values) for _, text in places)
        asked.append(Asked(tuple(filter(None, paths)), (value, *spellings, *filled)))
    return asked


def query(sql: str, values: Mapping[str, str]) -> tuple[str, list[str]]:
    """The statement with a parameter for each placeholder, and their values."""
    names = [name for name in dict.fromkeys(names_in(sql)) if name in values]
    parameters = {name: f"(${number}::text)" for number, name in enumerate(names, 1)}
    return fill(sql, parameters), [values[name] for name in names]


def _came_in_header(rule: Rule, name: str) -> bool:
    """A value that came in a header is decoded by the backend as it was in the payment."""
    selectors = rule.key_scheme.key if name == "key" else [rule.remember[name]]
    return all(each.source == "header" for each in selectors)
