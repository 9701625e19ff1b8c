"""The kinds of value in a rule: paths, selectors, statuses and JSON, each with its parser."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import chain, groupby
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, ValidateAs

from proxy.fields.scalars import (
    Many,
    Map,
    OneOrMore,
    Text,
    chosen,
    did_you_mean,
    from_variable,
    one_of,
    parsed,
)
from proxy.messages import FRAMING
from proxy.rules.keys import USUAL_CREDENTIALS
from proxy.rules.paths import PathPattern
from proxy.rules.problems import ERROR_PLACEHOLDERS, PROBLEMS
from proxy.rules.selectors import SOURCES, VOUCHED, WHOLE_PATH, WHOLE_QUERY, Selector
from proxy.templates import PLACEHOLDER, names_in

T = TypeVar("T")

BUILT_IN_PLACEHOLDERS = ("key", "attempt")
SERVER_ERRORS = "server_errors"

# Only known methods are accepted, because a misspelt one would leave its route unguarded.
_METHODS = ("POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS")
_RARE_METHODS = {"COPY", "LINK", "LOCK", "MERGE", "MKCOL", "MOVE", "PROPFIND", "PROPPATCH", "PURGE"}
_RARE_METHODS |= {"QUERY", "REPORT", "SEARCH", "TRACE", "UNLINK", "UNLOCK"}
_CREDENTIALS = {each.name for each in USUAL_CREDENTIALS}
_CREDENTIALS |= {"proxy-authorization", "cookie", "set-cookie"}


class StatusSet(frozenset[int]):
    """A list such as `[2xx, 402, server_errors]`. It holds those named by number or by class."""

    entries: tuple[range | str, ...] = ()

    @classmethod
    def of(cls, entries: tuple[range | str, ...]) -> Self:
        statuses = cls(chain(*(each for each in entries if isinstance(each, range))))
        statuses.entries = entries
        return statuses

    @property
    def has_server_errors(self) -> bool:
        return SERVER_ERRORS in self.entries

    def names(self, status: int) -> bool:
        """Whether the list has this status by its number, and not just by its class."""
        return range(status, status + 1) in self.entries

    def spelled(self) -> list[str]:
        """As a file would have it, in order, with each whole class as one entry."""
        texts = []
        for hundreds, group in groupby(sorted(self), lambda status: status // 100):
            members = [str(status) for status in group]
            texts += [f"{hundreds}xx"] if len(members) == 100 else members
        return texts + [SERVER_ERRORS] * self.has_server_errors


def _parse_without_quoting(parse: Callable[[str], T], text: str, expected: str) -> T:
    """Calls a parser whose errors quote the input, and hides them if it came from a variable."""
    try:
        return parse(str(text))
    except ValueError:
        if from_variable(text):
            raise ValueError(f"expected {expected}") from None
        raise


def _pattern(text: str) -> PathPattern:
    expected = "a path pattern such as /payment/{id}/refund"
    pattern = _parse_without_quoting(PathPattern.parse, text, expected)
    if not text.isprintable():
        raise ValueError("expected a path with no invisible characters")
    # As plain text these would match nothing, and leave the route unguarded.
    if re.search(r"[\\^|(\[]|,/|[,$]$", text):
        raise ValueError(
            "expected one path, not a list or a regular expression; "
            "use {name}, * or a final **, and percent-encode a literal bracket"
        )
    return pattern


def _lookup(text: str) -> PathPattern:
    pattern = _pattern(text)
    if "key" not in dict(pattern.names) or pattern.open_ended:
        raise ValueError("expected a path with {key} and no **, such as /payments/by-key/{key}")
    return pattern


def _selector(text: str) -> Selector:
    if re.search(rf",\s*({'|'.join(SOURCES)}):", text):
        raise ValueError("expected one selector; put several in [ ]")
    source, colon, _ = text.partition(":")
    if colon and source.strip().lower() not in SOURCES:
        chosen(f"{source}:", [f"{each}:" for each in SOURCES])
    selector = _parse_without_quoting(
        Selector.parse, text, "a selector such as header:Idempotency-Key"
    )
    if selector.source == "body" and selector.name.startswith("$."):
        raise ValueError("expected member names with no $. before them, as in body:order.id")
    return selector


def _stored_selector(text: str) -> Selector:
    selector = _selector(text)
    if selector.source in ("header", "auth") and selector.name in _CREDENTIALS:
        raise ValueError("expected no credential here, since the value is stored and shown")
    return selector


def _key_selector(text: str) -> Selector:
    if (selector := _stored_selector(text)) == WHOLE_PATH:
        raise ValueError("expected one {name} of the path; path:** is for scope and namespace")
    if selector == WHOLE_QUERY or selector.source == "host":
        raise ValueError(
            f"expected one value of the request; {selector} is for scope and namespace"
        )
    if selector.source in VOUCHED:
        hint = f"{selector.source}: names a caller, not an operation"
        raise ValueError(f"expected a part of the request; {hint}")
    return selector


def _echo_selector(text: str) -> Selector:
    selector = _selector(text)
    if selector.source not in ("body", "header"):
        raise ValueError("expected body:NAME or header:NAME, since a replay has no other parts")
    if selector.source == "header" and selector.name in {*FRAMING, "content-encoding"}:
        raise ValueError("expected no header that says how a message is framed or encoded")
    return selector


def _method(text: str) -> str:
    if "," in text:
        raise ValueError("expected one method; put several in [ ]")
    return text.upper() if text.upper() in _RARE_METHODS else chosen(text, _METHODS)


def _statuses(text: str) -> range:
    if not (found := re.fullmatch(r"([2-5])(xx|[0-9]{2})", text.strip().lower())):
        raise ValueError("expected a status from 200 to 599, or a class such as 2xx")
    if found[2] == "xx":
        return range(int(found[1]) * 100, int(found[1]) * 100 + 100)
    return range(int(text), int(text) + 1)


def _doubt_statuses(text: str) -> range | str:
    if text.strip().lower() == SERVER_ERRORS:
        return SERVER_ERRORS
    try:
        return _statuses(text)
    except ValueError:
        hint = did_you_mean(text, [SERVER_ERRORS])
        expected = f"a status from 200 to 599, a class such as 5xx, or {SERVER_ERRORS}"
        raise ValueError(f"expected {expected}{hint}") from None


def _member_path(text: str) -> str:
    if "" in text.strip().split(".") or text.startswith(("body:", "$.")):
        raise ValueError("expected member names alone, joined by dots, such as meta.sent_at")
    return text.strip()


def _ignored(text: str) -> str:
    return str(_selector(text)) if text.strip().startswith("query:") else _member_path(text)


def _remembered_name(text: str) -> str:
    if not PLACEHOLDER.fullmatch(f"{{{text}}}") or text in BUILT_IN_PLACEHOLDERS:
        raise ValueError("expected a name of letters, digits, _ and -, other than key and attempt")
    return str(text)


def _error_code(text: str) -> str:
    if text not in PROBLEMS:
        hint = did_you_mean(text, PROBLEMS) or f": {', '.join(PROBLEMS)}"
        raise ValueError(f"expected one of the proxy's error codes{hint}")
    return str(text)


def _json_value(value: Any) -> Any:
    """Gives each scalar the type that it has in YAML, since the loader keeps them all as text."""
    if isinstance(value, dict):
        return {name: _json_value(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if not isinstance(value, Text):
        return value
    if value.kind == "bool":
        return value.lower() == "true"
    if value.kind not in ("int", "float"):
        return str(value)
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?", value):
        number = json.loads(value)
        if Decimal(repr(number)) == Decimal(value):
            return number
    raise ValueError("expected JSON values, but a number here has no exact JSON form; quote it")


def _json_template(value: Any) -> Any:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            # To YAML, a bare {name} is a mapping with one empty member.
            if isinstance(each, dict) and list(each.values()) == [None]:
                raise ValueError('expected quotes around a placeholder, as in "{name}"')
            _json_template(each)
    return value


def _with_error_placeholders(members: dict[str, Any]) -> dict[str, Any]:
    known = [f"{{{name}}}" for name in ERROR_PLACEHOLDERS]
    for name in names_in(members):
        if name not in ERROR_PLACEHOLDERS:
            hint = did_you_mean(f"{{{name}}}", known)
            raise ValueError(f"expected no placeholder but {one_of(known)}{hint}")
    return members


_AS_TEMPLATE = BeforeValidator(lambda value: _json_value(_json_template(value)))

JsonTemplate = Annotated[Any, _AS_TEMPLATE]
JsonMembers = Annotated[Map[str, Any], BeforeValidator(_json_value)]
ErrorMembers = Annotated[Map[str, Any], _AS_TEMPLATE, AfterValidator(_with_error_placeholders)]
RoutePath = Annotated[PathPattern, parsed(_pattern, "path pattern")]
LookupPath = Annotated[PathPattern, parsed(_lookup, "path pattern")]
AnySelector = Annotated[Selector, parsed(_selector, "selector")]
EchoSelector = Annotated[Selector, parsed(_echo_selector, "selector")]
StoredSelector = Annotated[Selector, parsed(_stored_selector, "selector")]
KeySelectors = OneOrMore[Annotated[Selector, parsed(_key_selector, "selector")]]
_Method = Annotated[str, parsed(_method, "method", examples=list(_METHODS))]
_STATUS_TYPES = ["integer", "string"]
_Status = Annotated[range, parsed(_statuses, "status or class", type=_STATUS_TYPES)]
_DoubtStatus = Annotated[Any, parsed(_doubt_statuses, "status or class", type=_STATUS_TYPES)]
# These three are written as lists, and kept as sets.
Methods = Annotated[frozenset[str], ValidateAs(OneOrMore[_Method], frozenset)]
Statuses = Annotated[StatusSet, ValidateAs(Many[_Status], StatusSet.of)]
DoubtStatuses = Annotated[StatusSet, ValidateAs(Many[_DoubtStatus], StatusSet.of)]
MemberPath = Annotated[str, parsed(_member_path, "member path", type=["string", "integer"])]
Ignored = Annotated[str, parsed(_ignored, "member path", type=["string", "integer"])]
RememberedName = Annotated[str, parsed(_remembered_name, "name")]
ErrorCode = Annotated[str, parsed(_error_code, "error code")]
