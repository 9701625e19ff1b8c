"""HTTP requests, responses and header fields as plain values, which every layer may use.

Header fields are kept as bytes, so that what is forwarded is exactly what was sent.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from string import punctuation
from typing import NamedTuple, Protocol, Self
from urllib.parse import quote

from msgspec import Struct
from multidict import MultiMapping

Headers = list[tuple[bytes, bytes]]

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

# RFC 9110, section 7.6.1. Trailers are not forwarded, so neither is their announcement.
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
# The proxy writes these itself, so a file may not configure them.
FRAMING = frozenset(name.decode() for name in HOP_BY_HOP) | {"content-length", "expect"}


def end_to_end(
    fields: Sequence[tuple[bytes, bytes]], connection: Iterable[str], drop: frozenset[bytes]
) -> Headers:
    """The fields that are neither in `drop` nor named by the `Connection` header's values."""
    for value in connection:
        if value != "keep-alive":
            drop = drop.union(tokens(value.encode(errors="surrogateescape"))) - {b"host"}
    return [field for field in fields if field[0].lower() not in drop]


def tokens(value: bytes) -> list[bytes]:
    return [token.strip() for token in value.lower().split(b",")]


def joined(fields: Headers, lower_name: bytes) -> bytes:
    return b", ".join([value for name, value in fields if name.lower() == lower_name])


def serialize(fields: Headers) -> bytes:
    return b"\r\n".join(map(b": ".join, fields)) + b"\r\n" if fields else b""


_FIELD = re.compile(rb"([^:]+): ([^\r]*)\r\n")
_NOT_STORED = frozenset({b"set-cookie", b"set-cookie2", b"content-length", b"idempotent-replayed"})


class Rest(Protocol):
    """The unread part of a response that is too large to hold."""

    def close(self) -> None: ...


class Response(Struct):
    status: int
    headers: Headers  # end-to-end only
    body: bytes
    reason: bytes | None = None  # the backend's own reason phrase; not stored
    negotiated: bool = False  # its Content-Encoding is one that the first caller asked for
    rest: Rest | None = None  # if `body` is only the start; whoever gets it reads or closes it

    def pack(self) -> bytes:
        """The stored form: a flag byte, then header lines, an empty line and the body."""
        kept = [field for field in self.headers if field[0].lower() not in _NOT_STORED]
        return b"".join((b"\1" if self.negotiated else b"\0", serialize(kept), b"\r\n", self.body))

    @classmethod
    def unpack(cls, status: int, packed: bytes) -> Self:
        end = 1 if packed.startswith(b"\r\n", 1) else packed.index(b"\r\n\r\n") + 2
        return cls(status, _FIELD.findall(packed, 1, end), packed[end + 2 :], None, packed[0] == 1)


class Body(Struct, frozen=True):
    content: bytes
    content_type: str = ""
    content_encoding: str = ""


class Request(Struct, frozen=True):
    """A guarded request, read whole."""

    method: str
    path: str  # as it was sent
    query: str
    headers: MultiMapping[str]
    body: Body
    host: str  # the `Host` that the backend gets
    upstream: str = ""  # which backend that is; see `upstream_mark` in rules/remembered.py

    @property
    def accept_encoding(self) -> str | None:
        values = self.headers.getall("Accept-Encoding", None)
        return None if values is None else ",".join(values)


def ascii_path(path: str) -> str:
    """A path as it is stored and logged."""
    return path if path.isascii() else quote(path, punctuation, errors="surrogateescape")


class OutboundRequest(NamedTuple):
    """A request of the proxy's own, such as a probe. It is safe to send twice."""

    method: str
    target: str  # put after the path of `url`, or of the backend's URL
    headers: Headers
    body: bytes | None = None
    url: str | None = None  # None for the backend
    timeout_s: float = 5.0
    max_response_bytes: int = 1024 * 1024
    needs_body: bool = True  # if not, a longer response is cut short and still counts


Fetch = Callable[[OutboundRequest], Awaitable[Response]]  # raises NoResponse
