"""`/api/rules`: the rules in force, without anything that could hold a secret.

The response and its OpenAPI schema are derived from the `Rule` model, so a new field of a rule
appears here by itself. `_may_hold_secret` says which fields are left out. A duration gets the
suffix `_seconds`. `_COMPUTED` lists the few members that are more than a copy of a field.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from operator import attrgetter, or_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from proxy.admin.operators import Operator
from proxy.admin.views import View
from proxy.core.records import NEVER_S
from proxy.fields.network import BaseUrl, DatabaseUrl, HeaderFields, Target, WebUrl
from proxy.fields.scalars import Duration, Period, Section, Ttl, WatchedFile
from proxy.rules.outcomes import Outcome
from proxy.rules.paths import PathPattern
from proxy.rules.probe import Probe
from proxy.rules.rule import KeySchemeFields, Rule
from proxy.rules.sections import Authorize, Cors, Jwt
from proxy.rules.selectors import Selector
from proxy.rules.values import DoubtStatuses, Statuses, StatusSet


class _Member(NamedTuple):
    type: Any
    value_of: Callable[[Any], Any]
    description: str | None = None


def _second_scheme(rule: Rule) -> dict[str, Any] | None:
    return _members_of(KeySchemeFields, rule.schemes[1]) if len(rule.schemes) > 1 else None


# These are added to a section's own fields, or replace the field of the same name.
_COMPUTED: dict[type[Section], dict[str, _Member]] = {
    Rule: {
        "is_fallback": _Member(
            bool, attrgetter("is_fallback"), "It is `unmatched`: for keyed requests with no route."
        ),
        "also_look_up": _Member(KeySchemeFields | None, _second_scheme),
        "ttl_seconds": _Member(
            float | None, lambda rule: rule.ttl if rule.ttl < NEVER_S else None, "Null for `never`."
        ),
        "has_authorize": _Member(bool, lambda rule: rule.authorize is not None),
        "has_probe": _Member(bool, lambda rule: rule.probe is not None),
        "absent_after_seconds": _Member(
            float | None, lambda rule: rule.probe and rule.probe.absent_after
        ),
    },
    Outcome: {
        "headers": _Member(
            dict[str, list[str]],
            lambda outcome: {name.lower(): values for name, values in outcome.headers.items()},
        ),
        "store_as": _Member(
            int | None, lambda outcome: getattr(outcome, "store_as", None), "A probe's `as`."
        ),
    },
    Cors: {"origins": _Member(list[str], lambda cors: sorted(cors.origins))},
    Jwt: {
        "keys": _Member(
            Literal["jwks_url", "jwks_file", "secret"],
            lambda jwt: "jwks_url" if jwt.jwks_url else "jwks_file" if jwt.jwks_file else "secret",
            "Which of these is set.",
        )
    },
    Probe: {
        "asks": _Member(
            Literal["backend", "url", "sql"],
            lambda probe: "sql" if probe.sql else "url" if probe.url else "backend",
        ),
        "method": _Member(
            str | None, lambda probe: None if probe.sql else probe.method, "Null for `sql`."
        ),
        "host": _Member(
            Literal["upstream", "payment"],
            lambda probe: "payment" if probe.sends_payments_host else "upstream",
        ),
        # These two are free text, but they hold only the names of headers and of JSON members.
        "borrow": _Member(list[str], attrgetter("borrow")),
        "pick": _Member(str | None, attrgetter("pick")),
    },
}


def _may_hold_secret(section: type[Section], field: FieldInfo) -> bool:
    if not field.repr:  # It was declared with `secret=True`.
        return True
    if _is_of_kind(field, HeaderFields, Target, BaseUrl, WebUrl, DatabaseUrl, WatchedFile):
        return True
    # These sections describe a request to another server, and any text in one may be a credential.
    is_free_text = any(part is str or part is Any for part in _parts(field.annotation))
    return is_free_text and issubclass(section, Probe | Authorize)


def _is_of_kind(field: FieldInfo, *kinds: Any) -> bool:
    """A kind, such as `Duration`, is an `Annotated` type, and is recognised by its validators."""
    parts = [*field.metadata, *_parts(field.annotation)]
    return any(all(marker in parts for marker in kind.__metadata__) for kind in kinds)


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


@cache
def _members(section: type[Section]) -> dict[str, _Member]:
    members = {}
    for name, field in section.model_fields.items():
        # `place` is no setting. It says where on the proxy's disk the route was read from.
        if _may_hold_secret(section, field) or (issubclass(section, Rule) and name == "place"):
            continue
        kind: Any = list[str] if _is_of_kind(field, Statuses, DoubtStatuses) else field.annotation
        if field.default_factory and section is not KeySchemeFields:  # The field may be left out.
            kind |= None
        suffix = "_seconds" if _is_of_kind(field, Duration, Period, Ttl) else ""
        members[name + suffix] = _Member(kind, attrgetter(name))
    for base in reversed(section.__mro__):
        members |= _COMPUTED.get(base, {})
    return members


def _members_of(section: type[Section], source: Any) -> dict[str, Any]:
    return {name: _json_value(each.value_of(source)) for name, each in _members(section).items()}


def _json_value(value: Any) -> Any:
    match value:
        case Section():
            return _members_of(type(value), value)
        case StatusSet():
            return value.spelled()
        case PathPattern():
            return value.text
        case Selector():
            return str(value)
        case Mapping():
            return {name: _json_value(each) for name, each in value.items()}
        case frozenset():
            return sorted(map(_json_value, value))
        case tuple() | list():
            return [_json_value(each) for each in value]
    return value if isinstance(value, int | float | None) else str(value)


def _json_type(annotation: Any) -> Any:
    """The type of what `_json_value` makes of such a value."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _json_type(arguments[0])
    if origin in (Union, UnionType):
        return reduce(or_, map(_json_type, arguments))
    if origin in (tuple, list, frozenset):
        return list.__class_getitem__(_json_type(arguments[0]))
    if origin is dict:
        return dict.__class_getitem__((str, _json_type(arguments[1])))
    if origin is Literal or annotation in (bool, int, float, NoneType, Any):
        return annotation
    return _view_of(annotation) if issubclass(annotation, Section) else str


@cache
def _view_of(section: type[Section]) -> type[View]:
    fields: dict[str, Any] = {
        name: (_json_type(member.type), Field(description=member.description))
        for name, member in _members(section).items()
    }
    name = "Keying" if section is KeySchemeFields else section.__name__  # its name in OpenAPI
    return create_model(f"{name}View", __base__=View, **fields)


class Rules(View):
    rules: _json_type(list[Rule]) = Field(  # type: ignore[valid-type]
        description="In the order in which they are tried."
    )


async def show(operator: Operator) -> Rules:
    """The rules in force"""
    return Rules(rules=_json_value(operator.settings.rules))
