"""The head of the backend's response, parsed as leniently as clients parse it.

The backend has already acted when it responds. aiohttp's parser rejects a stray line or a repeated
length, which would lose every response of such a backend. What comes out of here is well-formed,
and the proxy frames the body anew, so no oddity reaches a caller.
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from proxy.errors import ResponseLost
from proxy.messages import HOP_BY_HOP, Headers, tokens

_STATUS_LINE = re.compile(rb"HTTP/1\.([0-9]) +([1-9][0-9][0-9])(?:[ \t](.*))?\n")
_NAME = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"  # other lines are dropped
_LENGTH = re.compile(rb"0*([0-9]{1,18})")
_AS_SPACES = bytes.maketrans(b"\r\0", b"  ")  # RFC 9110, section 5.5
_OF_THIS_HOP = HOP_BY_HOP | {b"content-length"}
_NO_CODING = (b"identity", b"")
_REQUIRED = {b"426": b"upgrade", b"407": b"proxy-authenticate"}  # RFC 9110, section 15.5


class ParsedHead(NamedTuple):
    status: int
    reason: bytes
    headers: Headers  # end-to-end only, and no Content-Length
    length: int | None
    is_chunked: bool
    is_last: bool  # on its connection


def parse_head(head: bytes) -> ParsedHead:
    """Raises ResponseLost only if it is not HTTP, or if the end of the body is ambiguous."""
    head = head.replace(b"\r\n", b"\n").translate(_AS_SPACES)
    head = head.replace(b"\n ", b" ").replace(b"\n\t", b" ")  # RFC 9112, section 5.2
    line = _STATUS_LINE.match(head)
    if line is None:
        raise ResponseLost("the answer is not valid HTTP")
    end_to_end, of_this_hop = _field_finders(_REQUIRED.get(line[2]))
    headers: Headers = end_to_end.findall(head)
    named, length, is_chunked, is_last = _read_hop(line[1] == b"0", *of_this_hop.findall(head))
    if named:
        headers = [field for field in headers if field[0].lower() not in named]
    return ParsedHead(int(line[2]), line[3] or b"", headers, length, is_chunked, is_last)


@cache
def _field_finders(kept: bytes | None) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """For the end-to-end fields, with their values trimmed; and for those of this hop."""
    of_this_hop = rb"(?i:%b)" % b"|".join(sorted(_OF_THIS_HOP - {kept}))
    return (
        re.compile(rb"\n(?!%b[ \t]*+:)(%b)[ \t]*+:[ \t]*+(.*[^ \t\n]|)" % (of_this_hop, _NAME)),
        re.compile(rb"\n(%b)[ \t]*+:(.*)" % of_this_hop),
    )


@lru_cache(maxsize=256)  # The size is arbitrary. A backend frames its responses in few ways.
def _read_hop(
    is_http_10: bool, *fields: tuple[bytes, bytes]
) -> tuple[set[bytes], int | None, bool, bool]:
    """The further headers that `Connection` names, then `length`, `is_chunked` and `is_last`."""
    hop: dict[bytes, list[bytes]] = {}
    for name, value in fields:
        hop.setdefault(name.lower(), []).extend(tokens(value))
    options = set(hop.get(b"connection", ()))
    is_last = b"close" in options or (is_http_10 and b"keep-alive" not in options)

    # RFC 9112, section 6.3.
    length, lengths = None, hop.get(b"content-length")
    codings = set(hop.get(b"transfer-encoding", ())).difference(_NO_CODING)
    if codings:
        if codings != {b"chunked"}:
            raise ResponseLost("the answer has a transfer coding other than chunked")
        is_last |= lengths is not None
    elif lengths:
        number = _LENGTH.fullmatch(lengths[0])
        if number is None or len(set(lengths)) > 1:
            raise ResponseLost("the answer's Content-Length is not one number")
        length = int(number[1])
    return options - _OF_THIS_HOP, length, bool(codings), is_last
