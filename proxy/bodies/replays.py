"""Turning a stored response into a replay.

A replay is marked as one. It is decompressed if the retry does not accept the encoding that the
first request did, and it gets the members in the route's `replay_merge`, and what `replay_echo`
copies from the retry.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from proxy.bodies import compression, json_paths
from proxy.bodies.forms import Unreadable
from proxy.messages import Headers, Request, Response, joined

_MARK = (b"Idempotent-Replayed", b"true")
# These describe the exact bytes of a body, so they are dropped if it changes.
_CHECKSUMS = frozenset({b"etag", b"content-md5", b"content-digest", b"repr-digest", b"digest"})
_REFUSED = re.compile(r"\s*q\s*=\s*0(\.0*)?\s*")
_MERGE_SPEEDUP = 10  # Merging a byte was measured at a tenth of the time to fingerprint one.


def coding_of(response: Response) -> str:
    return compression.coding_in(joined(response.headers, b"content-encoding").decode("latin-1"))


def accepts(accept_encoding: str | None, coding: str) -> bool:
    """RFC 9110, section 12.5.3, but with no header nothing is accepted, as with real clients."""
    offers = (offer.partition(";") for offer in (accept_encoding or "").lower().split(","))
    allowed = {name.strip(): not _REFUSED.fullmatch(weight) for name, _, weight in offers}
    return allowed.get(coding, allowed.get("*", False))


def to_store(response: Response, request: Request) -> Response:
    """The response, with a note of whether the first request asked for its encoding."""
    if "Accept-Encoding" in request.headers and (coding := coding_of(response)):
        return replace(response, negotiated=accepts(request.accept_encoding, coding))
    return response


def marked(response: Response, age_s: float) -> Response:
    headers = [field for field in response.headers if field[0].lower() != b"age"]
    headers += (_MARK, (b"Age", b"%d" % max(age_s, 0)))
    return Response(response.status, headers, response.body)


def needs_decoding(response: Response, accept_encoding: str | None) -> bool:
    """If neither request mentions the encoding, it is simply part of the response, and stays."""
    if not response.negotiated and accept_encoding is None:
        return False
    coding = coding_of(response)
    return bool(coding) and not accepts(accept_encoding, coding)


def plain_size_bound(response: Response) -> int:
    return len(response.body) * (compression.MAX_RATIO if coding_of(response) else 1)


def with_headers(response: Response, fields: Headers) -> Response:
    """The response with these fields, in place of any of the same names."""
    names = {name.lower() for name, _ in fields}
    kept = [field for field in response.headers if field[0].lower() not in names]
    return replace(response, headers=kept + fields)


def cost_of_adapting(response: Response, max_bytes: int, *, echoes: bool) -> int:
    """The size of a request body that takes about as long to parse, for the `ParsingPool`."""
    if coding_of(response):
        return min(plain_size_bound(response), max_bytes)
    return len(response.body) // (1 if echoes else _MERGE_SPEEDUP)


def adapted(
    response: Response,
    decode: bool,
    merge: Mapping[str, Any],
    max_bytes: int,
    echo: Iterable[tuple[str, str]] = (),
) -> Response:
    """What cannot be decoded within `max_bytes`, or is not JSON, stays as it was stored.

    `echo` has paths, each with the JSON text to put there.
    """
    plain = decoded(response, max_bytes)
    if plain is None:
        return response
    body = json_paths.with_members(plain, merge) if merge else plain
    for path, text in echo:
        body = json_paths.with_text_at(body, path.split("."), text.encode())
    if body == plain and not decode:
        return response
    stale = _CHECKSUMS | {b"content-encoding"}
    headers = [field for field in response.headers if field[0].lower() not in stale]
    return Response(response.status, headers, body)


def decoded(response: Response, max_bytes: int) -> bytes | None:
    """The body without its encoding. None if that is unknown or broken, or the body too large."""
    if not (coding := coding_of(response)):
        return response.body
    try:
        return compression.inflate(response.body, coding, max_bytes)
    except Unreadable:
        return None
