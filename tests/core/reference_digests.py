"""The plain way to a body's digest. Stored records bear these digests, so never change it."""

import json
import re
from decimal import Decimal
from email.message import Message
from functools import lru_cache
from hashlib import sha256
from json.encoder import encode_basestring_ascii as _quoted
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote_to_bytes

from proxy.core.records import RecordPolicy

MAX_PARTS = 1000
MAX_PARAMETERS_LENGTH = 1024  # the standard library reads parameters in quadratic time


class Unreadable(ValueError):
    """A body that has no canonical form. The message says why, and never quotes the body."""


def parse_form(text: str) -> list[tuple[str, str | None]]:
    """Names and values in the order sent. A name with no `=` has None, which differs from ''."""
    pairs = (piece.partition("=") for piece in text.split("&") if piece)
    return [(_decode(name), _decode(value) if equals else None) for name, equals, value in pairs]


def _decode(text: str) -> str:
    if "%" not in text:
        return text.replace("+", " ")
    raw = text.replace("+", " ").encode(errors="surrogateescape")
    return unquote_to_bytes(raw).decode(errors="surrogateescape")


class Part(NamedTuple):
    name: str | None
    head: bytes
    content: bytes


def parse_multipart(content_type: str, body: bytes) -> list[Part]:
    """The parts between the boundaries (RFC 2046, section 5.1.1), their bytes untouched."""
    boundary = _parameter(content_type, "boundary")
    if not boundary or not boundary.isascii():
        raise Unreadable("its Content-Type names no boundary")
    preamble, *pieces = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(), MAX_PARTS + 1)
    if not pieces or not (epilogue := pieces.pop()).startswith(b"--"):
        raise Unreadable(f"it is not well-formed multipart of at most {MAX_PARTS} parts")
    # Text outside the parts should mean nothing, but a lenient backend might read it.
    outside = ((b"preamble", preamble.strip()), (b"epilogue", epilogue[2:].strip()))
    parts = [Part(None, place, text) for place, text in outside if text]
    for piece in pieces:
        head, empty_line, content = piece.partition(b"\r\n\r\n")
        if not empty_line or not piece.startswith(b"\r\n"):
            raise Unreadable("one of its parts is malformed")
        disposition = re.search(rb"\r\ncontent-disposition:([^\r]*)", head, re.IGNORECASE)
        name = disposition and _parameter(disposition[1].decode(errors="replace"), "name")
        parts.append(Part(name, head, content))
    return parts


def _parameter(header_value: str, name: str) -> str | None:
    if len(header_value) > MAX_PARAMETERS_LENGTH:
        raise Unreadable("one of its multipart headers is too long")
    message = Message()
    message["Content-Type"] = header_value
    try:
        value = message.get_param(name)
    except (TypeError, ValueError) as error:  # malformed RFC 2231 continuations
        raise Unreadable("one of its multipart headers is malformed") from error
    return value if isinstance(value, str) else None


def canonical_form(pairs: list[tuple[str, str | None]]) -> bytes:
    """The order of different names does not count; the order of one name's values does."""
    pieces = [
        f"{len(name)}:{name}-" if value is None else f"{len(name)}:{name}{len(value)}:{value}"
        for name, value in sorted(pairs, key=itemgetter(0))
    ]
    return "".join(pieces).encode(errors="surrogatepass")


def fingerprint(method: str, path: str, query: str, body_digest: bytes) -> bytes:
    head = f"request{len(method)}:{method}{len(path)}:{path}".encode(errors="surrogatepass")
    form = canonical_form(parse_form(query)) if query else b""
    return sha256(b"%b%d:%b%b" % (head, len(form), form, body_digest)).digest()


# Part of the stored format: JSON past these bounds is compared by its bytes.
MAX_DEPTH = 100
MAX_NUMBER_LENGTH = 1000
MAX_EXPONENT = 9999

_LITERALS = {True: "true", False: "false", None: "null"}


class Number(str):
    """A number's one spelling: its digits without zeros at either end, then any exponent."""

    __slots__ = ()

    @property
    def plain(self) -> str:
        return format(Decimal(self), "f")


@lru_cache(maxsize=4096)  # a large body of short numbers repeats them
def _number(text: str) -> Number:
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
        return Number("0")
    exponent += len(digits) - len(significant) - len(fraction)
    sign = "-" if whole[0] == "-" else ""
    return Number(f"{sign}{significant}e{exponent}" if exponent else sign + significant)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise Unreadable("its JSON repeats a member")
    return members


def _not_json(_: str) -> NoReturn:
    raise Unreadable("it is not valid JSON")


_EXACT = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_number, parse_float=_number, parse_constant=_not_json
)
_TOO_DEEP = f"its JSON is nested deeper than {MAX_DEPTH}"


def parse(body: bytes) -> Any:
    """As `decode` of "utf-8-sig" text, whose Python wrappers would cost a replay 2%."""
    try:
        text = body.decode().removeprefix("\ufeff").strip(" \t\r\n")
        document, end = _EXACT.raw_decode(text)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise Unreadable("it is not valid JSON") from None
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    if end < len(text):
        raise Unreadable("it is not valid JSON")
    return document


def canonical(value: Any) -> str:
    """One text for all spellings of a parsed value."""
    pieces: list[str] = []
    _write(value, pieces, 0)
    return "".join(pieces)


def _write(value: Any, pieces: list[str], depth: int) -> None:
    kind = type(value)
    if kind is str:
        pieces.append(_quoted(value))
    elif kind is Number:
        pieces.append(value)
    elif kind is not dict and kind is not list:
        pieces.append(_LITERALS[value])
    elif depth == MAX_DEPTH:
        raise Unreadable(_TOO_DEEP)
    elif kind is dict:
        pieces.append("{")
        for name in sorted(value):
            if type(member := value[name]) is str:  # the usual cases, without a call
                pieces.append(f"{_quoted(name)}:{_quoted(member)},")
            elif type(member) is Number:
                pieces.append(f"{_quoted(name)}:" + member + ",")
            else:
                pieces.append(f"{_quoted(name)}:")
                _write(member, pieces, depth + 1)
                pieces.append(",")
        pieces.append("}")
    else:
        pieces.append("[")
        for item in value:
            _write(item, pieces, depth + 1)
            pieces.append(",")
        pieces.append("]")


Fields = dict[str, list[str]]

MAX_REPEATS = 100
_LONG_VALUE = 16384  # characters; part of the stored format


class Body(NamedTuple):
    content: bytes
    content_type: str = ""
    content_encoding: str = ""


class ParsedBody(NamedTuple):
    digest: bytes
    fields: Fields
    unreadable: str | None = None  # why the wanted fields could not be read


def examine(body: Body, terms: RecordPolicy, wanted: tuple[str, ...] = ()) -> ParsedBody:
    canonical: bytes | None = None
    fields: Fields = {}
    unreadable = None
    if body.content and (wanted or terms.compare == "canonical"):
        try:
            canonical, found = _read(body, terms.ignore, wanted)
            fields = found and {path: _bounded(values) for path, values in found.items()}
        except Unreadable as error:
            unreadable = str(error) if wanted else None
    if terms.compare == "none":
        digest = b""
    elif terms.compare == "canonical" and canonical is not None:
        digest = sha256(canonical).digest()
    else:
        digest = sha256(b"bytes:" + body.content).digest()
    return ParsedBody(digest, fields, unreadable)


def _bounded(values: list[str]) -> list[str]:
    """A huge value ends in its digest: it stays as distinct, but costs the event loop little."""
    if len(values) > MAX_REPEATS:
        raise Unreadable(f"a field is repeated more than {MAX_REPEATS} times")
    return [
        value
        if len(value) <= _LONG_VALUE
        else value[:_LONG_VALUE] + sha256(value.encode(errors="surrogatepass")).hexdigest()
        for value in values
    ]


def _read(body: Body, ignore: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[bytes, Fields]:
    if body.content_encoding.strip().lower() not in ("", "identity"):
        raise Unreadable("it is compressed")
    media_type = body.content_type.partition(";")[0].strip().lower()
    if media_type == "application/json" or media_type.endswith("+json"):
        return _read_json(body.content, ignore, wanted)
    if media_type == "application/x-www-form-urlencoded":
        return _read_form(body.content, ignore, wanted)
    if media_type.startswith("multipart/"):
        return _read_multipart(body, ignore, wanted)
    raise Unreadable("its Content-Type is neither JSON nor a form")


def _read_json(
    content: bytes, ignore: tuple[str, ...], wanted: tuple[str, ...]
) -> tuple[bytes, Fields]:
    document = parse(content)
    text = canonical(document)  # before `ignore`, so that the depth limit covers it all
    fields = {}
    for path in wanted:
        fields[path] = _as_values(_member(document, path.split(".")))
    if ignore:
        for path in ignore:
            _remove(document, path.split("."))
        text = canonical(document)
    return b"json:" + text.encode(), fields


def _member(value: Any, names: list[str]) -> Any:
    for name in names:
        if isinstance(value, dict):
            value = value.get(name)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return None
    return value


def _remove(document: Any, names: list[str]) -> None:
    parent = _member(document, names[:-1])
    if isinstance(parent, dict):
        parent.pop(names[-1], None)


def _as_values(value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, Number):
        return [value.plain]
    if isinstance(value, dict | list):
        raise Unreadable("an object or a list stands where this route reads one value")
    return [value if isinstance(value, str) else canonical(value)]


def _form_names(*paths: str) -> set[str]:
    """In a form, `a.b` is a field of that name or `a[b]`."""
    split = (path.split(".") for path in paths)
    return {*paths, *(first + "".join(f"[{name}]" for name in rest) for first, *rest in split)}


def _read_form(
    content: bytes, ignore: tuple[str, ...], wanted: tuple[str, ...]
) -> tuple[bytes, Fields]:
    # `curl -d` labels JSON as a form. Read as one, its key would silently be missed.
    if content.lstrip()[:1] in (b"{", b"["):
        raise Unreadable("it looks like JSON, but its Content-Type says that it is a form")
    pairs = parse_form(content.decode(errors="surrogateescape"))
    fields = {}
    for path in wanted:
        names = _form_names(path)
        fields[path] = [value or "" for name, value in pairs if name in names]
    ignored = _form_names(*ignore)
    return b"form:" + canonical_form([pair for pair in pairs if pair[0] not in ignored]), fields


def _read_multipart(
    body: Body, ignore: tuple[str, ...], wanted: tuple[str, ...]
) -> tuple[bytes, Fields]:
    parts = parse_multipart(body.content_type, body.content)
    fields = {}
    for path in wanted:
        names = _form_names(path)
        fields[path] = [
            p.content.decode(errors="surrogateescape") for p in parts if p.name in names
        ]
    ignored = _form_names(*ignore)
    digests = [
        sha256(part.head).digest() + sha256(part.content).digest()
        for part in parts
        if part.name not in ignored
    ]
    return b"multipart:" + b"".join(digests), fields
