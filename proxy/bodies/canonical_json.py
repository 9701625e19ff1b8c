"""One text for all spellings of a JSON value. It is part of the stored format.

Members are sorted, strings are ASCII, a comma follows every member and item, and a number is its
digits without zeros at either end, then any exponent. No number passes through a float.
"""

import codecs
import json
from decimal import Decimal
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

import orjson
from orjson import Fragment

from proxy.bodies.forms import Unreadable
from proxy.bodies.json_paths import NOT_JSON, member, not_json, remove

# JSON past these bounds is compared by its bytes.
MAX_DEPTH = 100
MAX_NUMBER_LENGTH = 1000
MAX_EXPONENT = 9999

TOO_DEEP = f"its JSON is nested deeper than {MAX_DEPTH}"
REPEATS = "its JSON repeats a member"

_SQUARE = bytes.maketrans(b"{}", b"[]")
_NEITHER_QUOTE_NOR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
_BACKSLASH, _QUOTE = b'\\"'
_SHORT = 18  # digits that fit in 64 bits


class Paths(NamedTuple):
    """The members to read and those to leave out: each path, with the names that lead to it."""

    wanted: dict[str, list[str]]
    ignored: dict[str, list[str]]

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(wanted: tuple[str, ...], ignored: tuple[str, ...]) -> "Paths":
        return Paths(*({path: path.split(".") for path in each} for each in (wanted, ignored)))

    def take_from(self, document: Any) -> dict[str, Any]:
        """The wanted members that it has. The ignored ones are then removed."""
        found = {path: member(document, names) for path, names in self.wanted.items()}
        for names in self.ignored.values():
            remove(document, names)
        return {path: value for path, value in found.items() if value is not None}


def read(content: bytes, depth: int = 0) -> tuple[Any, bytes]:
    """A value that stands within `depth` containers, and its canonical text."""
    document = parse(content)
    text = write(document, depth)
    # The parser drops a repeated member, and with it the quotes of its name.
    sent, kept = (
        (_unescaped(content), _unescaped(text)) if _BACKSLASH in content else (content, text)
    )
    if sent.count(b'"') != kept.count(b'"'):
        raise Unreadable(REPEATS)
    return document, text


def parse(content: bytes) -> Any:
    try:
        text = content.decode().strip(" \t\r\n")
        document, end = _PARSER.raw_decode(text)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise Unreadable(NOT_JSON) from None
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    if end < len(text):
        raise Unreadable(NOT_JSON)
    return document


def plain(scalar: Any) -> str:
    """A number with no exponent, or `true` or `false`."""
    text = orjson.dumps(scalar).decode()
    return text if isinstance(scalar, bool) else format(Decimal(text), "f")


def write(value: Any, depth: int = 0) -> bytes:
    """orjson writes nearly the canonical text, ten times as fast as `_spell`."""
    try:
        text = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # a lone surrogate, or far too deep
        return _spelled(value, depth)
    brackets = _unescaped(text).translate(_SQUARE, _NEITHER_QUOTE_NOR_BRACKET).replace(b'""', b"")
    if _QUOTE in brackets:  # a string holds a bracket, which must get no comma
        return _spelled(value, depth)
    while brackets:
        brackets, depth = brackets.replace(b"[]", b""), depth + 1
        if depth > MAX_DEPTH:
            raise Unreadable(TOO_DEEP)
    if not text.isascii():
        text = text.decode().encode("ascii", _ESCAPE)
    text = text.replace(b"}", b",}").replace(b"{,}", b"{}")
    return text.replace(b"]", b",]").replace(b"[,]", b"[]").replace(b"\x7f", b"\\u007f")


def _unescaped(text: bytes) -> bytes:
    """Without the quotes that neither open nor close a string."""
    return text.replace(b"\\\\", b"").replace(b'\\"', b"") if _BACKSLASH in text else text


def _spelled(value: Any, depth: int) -> bytes:
    pieces: list[str] = []
    _spell(value, pieces, depth)
    return "".join(pieces).encode()


def _spell(value: Any, pieces: list[str], depth: int) -> None:
    kind = type(value)
    if kind is str:
        pieces.append(quoted(value))
    elif kind is not dict and kind is not list:
        pieces.append(orjson.dumps(value).decode())
    elif depth == MAX_DEPTH:
        raise Unreadable(TOO_DEEP)
    elif kind is dict:
        pieces.append("{")
        for name in sorted(value):
            pieces.append(f"{quoted(name)}:")
            _spell(value[name], pieces, depth + 1)
            pieces.append(",")
        pieces.append("}")
    else:
        pieces.append("[")
        for item in value:
            _spell(item, pieces, depth + 1)
            pieces.append(",")
        pieces.append("]")


def _whole_number(text: str) -> int | Fragment:
    return int(text) if text[-1] != "0" and len(text) <= _SHORT else _number(text)


@lru_cache(maxsize=4096)  # a large body of short numbers repeats them
def _number(text: str) -> Fragment:
    if len(text) > MAX_NUMBER_LENGTH:
        raise Unreadable("it holds too long a number")
    mantissa, _, power = text.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    exponent = int(Decimal(power)) if power else 0  # int(text) obeys a limit that users can set
    if abs(exponent) > MAX_EXPONENT:
        raise Unreadable("it holds too large an exponent")
    digits = (whole + fraction).lstrip("-0")
    significant = digits.rstrip("0")
    if not significant:
        return Fragment("0")
    exponent += len(digits) - len(significant) - len(fraction)
    sign = "-" if whole[0] == "-" else ""
    return Fragment(f"{sign}{significant}e{exponent}" if exponent else sign + significant)


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return quoted(error.object[error.start : error.end])[1:-1], error.end


_PARSER = json.JSONDecoder(parse_int=_whole_number, parse_float=_number, parse_constant=not_json)
_ESCAPE = "idempotency-proxy.json"
codecs.register_error(_ESCAPE, _escape)
