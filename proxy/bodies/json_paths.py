"""Finding and setting members of JSON.

A path such as `order.items.0.id` names a member of a parsed document. Where a value must keep its
exact characters, as in a stored response, `children` and `with_members` work on the text itself.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import msgspec

from proxy.bodies.forms import Unreadable

NOT_JSON = "it is not valid JSON"


def member(value: Any, names: list[str], missing: Any = None) -> Any:
    """`missing` if there is no such member."""
    for name in names:
        if isinstance(value, dict):
            value = value.get(name, missing)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return missing
    return value


def remove(document: Any, names: list[str]) -> None:
    """Removes a member of an object. A list keeps all its items."""
    parent = member(document, names[:-1])
    if isinstance(parent, dict):
        parent.pop(names[-1], None)


def texts_at(document: Any, path: str) -> list[str]:
    """A member as a selector's value. An object or a list gives no value."""
    value = member(document, path.split("."))
    if value is None or value == "" or isinstance(value, dict | list):
        return []
    return [str(value).lower() if isinstance(value, bool) else str(value)]


def not_json(_: str) -> NoReturn:
    raise Unreadable(NOT_JSON)


_SPACE = re.compile(r"[ \t\r\n]*")
_SKIPPING = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=not_json)
_UNPARSED_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BEFORE_VALUE = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*+"\s*:\s*')
_AFTER_LAST_VALUE = re.compile(rb"\s*\}")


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
    """Where each value of a valid JSON object or array stands."""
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


def with_members(body: bytes, members: Mapping[str, Any]) -> bytes:
    """Sets members of a JSON object, and changes no other character. Any other body is kept."""
    return _with_texts(body, {name: json.dumps(value).encode() for name, value in members.items()})


def with_text_at(body: bytes, names: list[str], text: bytes) -> bytes:
    """Puts JSON text at a path. It adds objects that are missing, but no item to a list."""
    if not names:
        return text
    content, (name, *rest) = body.removeprefix(BOM_UTF8), names
    present = _children_of(content) if content.lstrip().startswith(b"[") else _members_of(content)
    places = [each for each in present or () if each.name == name]
    for _, start, end in reversed(places):
        content = content[:start] + with_text_at(content[start:end], rest, text) + content[end:]
    return content if places else _with_texts(body, {name: with_text_at(b"{}", rest, text)})


def _with_texts(body: bytes, members: Mapping[str, bytes]) -> bytes:
    content = body.removeprefix(BOM_UTF8)
    if (present := _members_of(content)) is None:
        return body
    view, pieces, copied = memoryview(content), list[bytes | memoryview](), 0
    for name, start, end in present:
        if name in members:
            pieces += [view[copied:start], members[name]]
            copied = end
    names = {each.name for each in present}
    added = [json.dumps(k).encode() + b":" + v for k, v in members.items() if k not in names]
    addition = (b"," if present and added else b"") + b",".join(added)
    end = present[-1].end if present else content.index(b"{") + 1
    return b"".join([*pieces, view[copied:end], addition, view[end:]])


def _members_of(content: bytes) -> list[Child] | None:
    """Where an object's values stand, counted in bytes. None if this is not a JSON object."""
    # msgspec finds the values thirty times as fast as `children`, though not their positions.
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        if not content.isascii():
            content.decode()  # msgspec does not check the UTF-8 of a value that it skips.
        found, end = [], 0
        for name, value in _UNPARSED_MEMBERS.decode(content).items():
            before = _BEFORE_VALUE.match(content, end)
            if not (before and content.startswith(value, before.end())):
                break
            end = before.end() + len(value)
            found.append(Child(name, before.end(), end))
        if _AFTER_LAST_VALUE.match(content, end):
            return found
    # This leaves the rare object that is empty, repeats a name or has half of a surrogate pair.
    return _children_of(content) if content.lstrip().startswith(b"{") else None


def _children_of(content: bytes) -> list[Child] | None:
    """As `children`, but counted in bytes. None if this is not JSON."""
    if (text := valid_text(content)) is None:
        return None
    found, end, end_in_text = [], 0, 0
    for child in children(text):
        start = end + len(text[end_in_text : child.start].encode())
        end, end_in_text = start + len(text[child.start : child.end].encode()), child.end
        found.append(Child(child.name, start, end))
    return found


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space
    return space.end()
