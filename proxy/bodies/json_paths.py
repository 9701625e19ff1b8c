"""A path such as `order.items.0.id` names a member of parsed JSON.

Finding values in JSON text, so that they keep their exact characters.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from proxy.bodies.forms import Unreadable


def member(value: Any, names: list[str]) -> Any:
    """None if there is no such member."""
    for name in names:
        if isinstance(value, dict):
            value = value.get(name)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return None
    return value


def remove(document: Any, names: list[str]) -> None:
    """Only an object's member: a list keeps its items."""
    parent = member(document, names[:-1])
    if isinstance(parent, dict):
        parent.pop(names[-1], None)


def texts_at(document: Any, path: str) -> list[str]:
    """A member as a selector's value. An object or a list is none."""
    value = member(document, path.split("."))
    if value is None or value == "" or isinstance(value, dict | list):
        return []
    return [str(value).lower() if isinstance(value, bool) else str(value)]


NOT_JSON = "it is not valid JSON"


def not_json(_: str) -> NoReturn:
    raise Unreadable(NOT_JSON)


_SPACE = re.compile(r"[ \t\r\n]*")
_SKIPPING = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=not_json)


class Child(NamedTuple):
    name: str  # a member's name, or an item's index
    start: int
    end: int


def valid_text(body: bytes) -> str | None:
    """The body as text, if it is JSON."""
    try:
        text = body.decode("utf-8-sig")
        _SKIPPING.decode(text)
    except (ValueError, RecursionError):
        return None
    return text


def children(text: str) -> Iterator[Child]:
    """Where each value of a valid JSON object or array stands, to use its exact characters."""
    at = _skip_space(text, 0)
    opening = text[at]
    if opening not in "{[":
        return
    at, index = _skip_space(text, at + 1), 0
    while text[at] not in "}]":
        name = str(index)
        if opening == "{":
            name, at = _SKIPPING.raw_decode(text, at)
            at = _skip_space(text, _skip_space(text, at) + 1)
        _, end = _SKIPPING.raw_decode(text, at)
        yield Child(name, at, end)
        at, index = _skip_space(text, end), index + 1
        if text[at] == ",":
            at = _skip_space(text, at + 1)


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space
    return space.end()
