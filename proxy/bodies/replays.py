"""Turning a stored response into a replay.

A replay is marked as one. It is decompressed if the retry does not accept the encoding that the
first request did, and it gets the members in the route's `replay_merge`.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from proxy.bodies import json_paths
from proxy.messages import Response, joined

_MARK = (b"Idempotent-Replayed", b"true")
# These describe the exact bytes of a body, so they are dropped if it changes.
_CHECKSUMS = frozenset({b"etag", b"content-md5", b"content-digest", b"repr-digest", b"digest"})
_REFUSED = re.compile(r"\s*q\s*=\s*0(\.0*)?\s*")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_INFLATION = 1032  # The best ratio that deflate can reach.
_MERGE_SPEEDUP = 10  # Merging a byte was measured at a tenth of the time to fingerprint one.


def coding_of(response: Response) -> str:
    coding = joined(response.headers, b"content-encoding").decode("latin-1").lower()
    return "" if coding == "identity" else coding


def accepts(accept_encoding: str | None, coding: str) -> bool:
    """RFC 9110, section 12.5.3, but with no header nothing is accepted, as with real clients."""
    offers = (offer.partition(";") for offer in (accept_encoding or "").lower().split(","))
    allowed = {name.strip(): not _REFUSED.fullmatch(weight) for name, _, weight in offers}
    return allowed.get(coding, allowed.get("*", False))


def to_store(response: Response, accept_encoding: str | None) -> Response:
    """The response, with a note of whether the first request asked for its encoding."""
    if accept_encoding is not None and (coding := coding_of(response)):
        return replace(response, negotiated=accepts(accept_encoding, coding))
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
    return len(response.body) * (_MAX_INFLATION if coding_of(response) else 1)


def cost_of_adapting(response: Response, max_bytes: int) -> int:
    """The size of a request body that takes about as long to parse, for the `ParsingPool`."""
    if coding_of(response):
        return min(plain_size_bound(response), max_bytes)
    return len(response.body) // _MERGE_SPEEDUP


def adapted(response: Response, decode: bool, merge: Mapping[str, Any], max_bytes: int) -> Response:
    """What cannot be decoded within `max_bytes`, or is no JSON object, stays as it was stored."""
    plain = decoded(response, max_bytes)
    if plain is None:
        return response
    body = json_paths.with_members(plain, merge) if merge else plain
    if body == plain and not decode:
        return response
    stale = _CHECKSUMS | {b"content-encoding"}
    headers = [field for field in response.headers if field[0].lower() not in stale]
    return Response(response.status, headers, body)


def decoded(response: Response, max_bytes: int) -> bytes | None:
    """The body without its encoding. None if that is unknown or broken, or the body too large."""
    coding = coding_of(response)
    if not coding:
        return response.body
    if coding not in ("gzip", "x-gzip", "deflate"):
        return None
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = inflater.decompress(response.body, max_bytes)
    except zlib.error:
        return None
    return body if inflater.eof and not inflater.unused_data else None
