"""Queries, URL-encoded forms and multipart bodies, read strictly enough to be compared."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from email.message import Message
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from proxy.bodies.sorter import Sorter

# Multipart past these arbitrary bounds is compared by its bytes, so stored records depend on them.
MAX_PARTS = 1000
MAX_PARAMETERS_LENGTH = 1024  # The standard library reads parameters in quadratic time.

_PIECE_BYTES = 128 * 1024  # How much of a form is parsed at once. The size is arbitrary.
_PERCENT = ord("%")


class Unreadable(ValueError):
    """A body that has no canonical form. The message says why, and never quotes the body."""


Pair = tuple[str, str | None]


def parse_form(text: str) -> list[Pair]:
    """Names and values in the order sent. A name with no `=` has None, which differs from ''."""
    return _pairs(text.encode(errors="surrogateescape"))


def form_in_pieces(content: bytes) -> Iterator[list[Pair]]:
    """As `parse_form`, but a piece at a time, so that even the worst form takes little memory."""
    return map(_pairs, _pieces(content, b"&"))


def _pairs(content: bytes) -> list[Pair]:
    fields = content.replace(b"+", b" ").split(b"&")
    read: dict[bytes, Pair] = {}  # Very many fields must be short, and so repeat.
    for field in fields:
        if field not in read:
            name, equals, value = field.partition(b"=")
            read[field] = _decode(name), _decode(value) if equals else None
    return [read[field] for field in fields if field]


def _decode(raw: bytes) -> str:
    if _PERCENT in raw:
        if len(raw) > _PIECE_BYTES:  # Unquoting takes 200 bytes of memory for each %.
            raw = b"".join(map(unquote_to_bytes, _pieces(raw, b"%")))
        else:
            raw = unquote_to_bytes(raw)
    return raw.decode(errors="surrogateescape")


def _pieces(content: bytes, before: bytes) -> Iterator[bytes]:
    start = 0
    while (end := content.find(before, start + _PIECE_BYTES)) > 0:
        yield content[start:end]
        start = end
    yield content[start:]


def canonical_form(pieces: Iterable[list[Pair]]) -> Iterator[bytes]:
    """The order of different names does not count; the order of one name's values does."""
    sorter: Sorter[bytes] = Sorter()
    for pairs in pieces:
        by_name: defaultdict[str, list[str]] = defaultdict(list)
        for name, value in pairs:
            if value is None:
                by_name[name].append(f"{len(name)}:{name}-")
            else:
                by_name[name].append(f"{len(name)}:{name}{len(value)}:{value}")
        texts = by_name.items()
        sorter.add([(name, "".join(each).encode(errors="surrogatepass")) for name, each in texts])
    return map(itemgetter(1), sorter)


class FormPart(NamedTuple):
    name: str | None
    head: bytes
    content: bytes


def parse_multipart(content_type: str, body: bytes) -> list[FormPart]:
    """The parts between the boundaries (RFC 2046, section 5.1.1), their bytes untouched."""
    boundary = header_parameter(content_type, "boundary")
    if not boundary or not boundary.isascii():
        raise Unreadable("its Content-Type names no boundary")
    preamble, *pieces = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(), MAX_PARTS + 1)
    if not pieces or not (epilogue := pieces.pop()).startswith(b"--"):
        raise Unreadable(f"it is not well-formed multipart of at most {MAX_PARTS} parts")
    # Text outside the parts should mean nothing, but a lenient backend might read it.
    outside = ((b"preamble", preamble.strip()), (b"epilogue", epilogue[2:].strip()))
    parts = [FormPart(None, place, text) for place, text in outside if text]
    for piece in pieces:
        head, empty_line, content = piece.partition(b"\r\n\r\n")
        if not empty_line or not piece.startswith(b"\r\n"):
            raise Unreadable("one of its parts is malformed")
        disposition = re.search(rb"\r\ncontent-disposition:([^\r]*)", head, re.IGNORECASE)
        name = disposition and header_parameter(disposition[1].decode(errors="replace"), "name")
        parts.append(FormPart(name, head, content))
    return parts


def header_parameter(header_value: str, name: str) -> str | None:
    if len(header_value) > MAX_PARAMETERS_LENGTH:
        raise Unreadable("its Content-Type or a part's header is too long")
    message = Message()
    message["Content-Type"] = header_value
    try:
        value = message.get_param(name)
    except (TypeError, ValueError) as error:  # malformed RFC 2231 continuations
        raise Unreadable("its Content-Type or a part's header is malformed") from error
    return value if isinstance(value, str) else None
