"""One text for all spellings of a JSON value. It is part of the stored format.

    {"b": [1.50, 100], "a": "é"}   becomes   {"a":"\\u00e9","b":[15e-1,1e2,],}

Members are sorted, strings are ASCII, a comma follows every member and item, and a number is its
digits without zeros at either end, then any exponent. No number passes through a float.

msgspec parses, and orjson writes compact JSON with sorted members. That is nearly the canonical
text, and `write` makes up the difference with operations on the whole text, which are many times
faster than visiting each value in Python.
"""

import codecs
import json
import re
from decimal import Decimal
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec
import orjson
from orjson import Fragment

from proxy.bodies.forms import Unreadable
from proxy.bodies.json_paths import NOT_JSON, not_json

# JSON past these bounds is compared by its bytes. They are arbitrary, and far beyond any payment,
# but they are part of the stored format.
MAX_DEPTH = 100
MAX_NUMBER_LENGTH = 1000
MAX_EXPONENT = 9999

TOO_DEEP = f"its JSON is nested deeper than {MAX_DEPTH}"
REPEATS = "its JSON repeats a member"

# JSON may hold half of a surrogate pair, such as "\ud800", but neither library accepts one. So in a
# parsed value it is held as U+D7FF, the character just before the surrogates, and its four hex
# digits. U+D7FF itself is held in the same way, which keeps all strings distinct and in order.
_MARK = "\ud7ff"
_PAIR_OR_HALF = re.compile(
    rb"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u([dD](?:7[fF]{2}|[89a-fA-F][0-9a-fA-F]{2}))"
)
_MARKED = re.compile(f"{_MARK}(....)")

# While `write` edits the punctuation, control bytes stand in for what looks like punctuation
# inside a string. orjson escapes every control character, so its output has none of them.
_BACKSLASH_STAND_IN, _QUOTE_STAND_IN = b"\1", b"\2"
_HIDE_BRACKETS = bytes.maketrans(b"[]{}", b"\3\4\5\6")
_SHOW_BRACKETS = bytes.maketrans(b"\3\4\5\6", b"[]{}")

_ALL_SQUARE = bytes.maketrans(b"{}", b"[]")
_NEITHER_QUOTE_NOR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
_FINAL_ZERO = re.compile(rb"0,(?<=[0-9]0,)")  # A pattern that starts with plain text is faster.
_BACKSLASH, _QUOTE = b'\\"'  # As numbers, since `in` finds a number faster than a bytes object.


def read(content: bytes, depth: int = 0) -> tuple[Any, bytes]:
    """Parses a value that stands within `depth` containers, and gives it with its canonical text.

    Raises Unreadable. Use `text_of` to get at a string or a number in the value.
    """
    if _BACKSLASH in content or not content.isascii():
        content = _respelled(content)
    try:
        try:
            document = _PARSER.decode(content)
            text, quotes = _write(document, depth)
        except (msgspec.ValidationError, orjson.JSONEncodeError):
            # An integer does not fit in 64 bits. Only the slower parser has a hook for integers.
            document = _LONG_INTEGER_PARSER.decode(content.decode())
            text, quotes = _write(document, depth)
    except (msgspec.DecodeError, json.JSONDecodeError, UnicodeDecodeError):
        raise Unreadable(NOT_JSON) from None
    except (RecursionError, orjson.JSONEncodeError):
        raise Unreadable(TOO_DEEP) from None
    # The parser drops a repeated member, and with it the quotes around its name.
    if content.count(b'"') != quotes:
        raise Unreadable(REPEATS)
    return document, text


def read_scalar(content: bytes) -> Any:
    """As `read`, but it does not write a string, whose text can be six times as long."""
    if content[0] != _QUOTE:
        return read(content)[0]
    try:
        return _PARSER.decode(_respelled(content))
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unreadable(NOT_JSON) from None


def write(value: Any, depth: int = 0) -> bytes:
    """The canonical text of a value that came from `read`."""
    return _write(value, depth)[0]


def text_of(scalar: Any) -> str:
    """A string's own characters, a number with no exponent, or `true` or `false`."""
    if isinstance(scalar, str):
        return _MARKED.sub(lambda found: chr(int(found[1], 16)), scalar)
    text = orjson.dumps(scalar).decode()
    return text if isinstance(scalar, bool) else format(Decimal(text), "f")


def read_as_sent(content: bytes) -> Any:
    """For JSON that `read` has accepted. Each number keeps its characters."""
    return _AS_SENT_PARSER.decode(_respelled(content).decode())


def write_as_sent(value: Any) -> str:
    """Ordinary JSON for a value that came from `read_as_sent`."""
    return _MARKED.sub(r"\\u\1", orjson.dumps(value).decode())


def names_along(path: str) -> list[str]:
    """The names in a path such as `order.id`, as a value from `read` holds them."""
    return path.replace(_MARK, f"{_MARK}d7ff").split(".")


def _respelled(content: bytes) -> bytes:
    """The same JSON, with lone surrogates marked and with no quote inside any string."""
    content = content.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
    content = content.replace(_MARK.encode(), f"{_MARK}d7ff".encode())
    return _PAIR_OR_HALF.sub(
        lambda found: b"\\ud7ff" + found[1].lower() if found[1] else found[0], content
    )


def _write(value: Any, depth: int) -> tuple[bytes, int]:
    """The canonical text, and how many quotes open or close a string in it."""
    text = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    if has_escapes := _BACKSLASH in text:
        text = text.replace(b"\\\\", _BACKSLASH_STAND_IN).replace(b'\\"', _QUOTE_STAND_IN)

    outline = text.translate(_ALL_SQUARE, _NEITHER_QUOTE_NOR_BRACKET)
    brackets = outline.replace(b'""', b"")
    if has_brackets_in_strings := _QUOTE in brackets:
        pieces = text.split(b'"')  # Every second piece is the inside of a string.
        pieces[1::2] = b'"'.join(pieces[1::2]).translate(_HIDE_BRACKETS).split(b'"')
        text = b'"'.join(pieces)
        outline = text.translate(_ALL_SQUARE, _NEITHER_QUOTE_NOR_BRACKET)
        brackets = outline.replace(b'""', b"")
    quotes = len(outline) - len(brackets)
    while brackets:  # Each round removes the innermost level.
        brackets, depth = brackets.replace(b"[]", b""), depth + 1
        if depth > MAX_DEPTH:
            raise Unreadable(TOO_DEEP)

    text = text.replace(b"}", b",}").replace(b"]", b",]")
    if outline.find(b"[]") >= 0:  # There may be an empty container, which takes no comma.
        text = text.replace(b"{,}", b"{}").replace(b"[,]", b"[]")
    if len(pieces := _FINAL_ZERO.split(text + b",")) > 1:
        text = _with_exponents(pieces)[:-1]

    if has_brackets_in_strings:
        text = text.translate(_SHOW_BRACKETS)
    if not text.isascii():
        text = text.decode().encode("ascii", _ESCAPE_AS_JSON).replace(b"\\ud7ff", b"\\u")
    if has_escapes:
        text = text.replace(_BACKSLASH_STAND_IN, b"\\\\").replace(_QUOTE_STAND_IN, b'\\"')
    return text.replace(b"\x7f", b"\\u007f"), quotes


def _with_exponents(pieces: list[bytes]) -> bytes:
    """Joins text that was split at `0,`, and turns each integer such as 1500 into 15e2."""
    quotes = 0
    for index, piece in enumerate(pieces[:-1]):
        quotes += piece.count(b'"')
        is_in_string = quotes % 2
        if is_in_string or piece.rstrip(b"0123456789").endswith((b"e", b"e-")):
            pieces[index] = piece + b"0,"
        else:
            kept = piece.rstrip(b"0")
            pieces[index] = b"%be%d," % (kept, len(piece) - len(kept) + 1)
    return b"".join(pieces)


def _fraction(text: str) -> Fragment:
    """As `_number`, but three times as fast for an ordinary amount such as 19.99."""
    whole, _, decimals = text.partition(".")
    if text[0] > "0" and text[-1] > "0" and decimals.isdigit() and len(text) <= MAX_NUMBER_LENGTH:
        return Fragment(f"{whole}{decimals}e-{len(decimals)}")
    return _number(text)


@lru_cache(maxsize=4096)  # A body can hold very many numbers only if they are short, and so repeat.
def _number(text: str) -> Fragment:
    if len(text) > MAX_NUMBER_LENGTH:
        raise Unreadable("it holds too long a number")
    mantissa, _, power = text.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    exponent = int(Decimal(power)) if power else 0  # int(text) obeys a limit that users can set.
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
    return encode_basestring_ascii(error.object[error.start : error.end])[1:-1], error.end


_PARSER = msgspec.json.Decoder(float_hook=_fraction)
_LONG_INTEGER_PARSER = json.JSONDecoder(
    parse_int=_number, parse_float=_number, parse_constant=not_json
)
_AS_SENT_PARSER = json.JSONDecoder(parse_int=Fragment, parse_float=Fragment)
_ESCAPE_AS_JSON = "idempotency-proxy.json"
codecs.register_error(_ESCAPE_AS_JSON, _escape)
