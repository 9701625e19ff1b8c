"""A stored answer as a retry gets it: marked, readable, and with the route's `replay_merge`."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from proxy.bodies import json_paths
from proxy.messages import Response, joined

_MARK = (b"Idempotent-Replayed", b"true")
_OF_THE_BYTES = frozenset({b"etag", b"content-md5", b"content-digest", b"repr-digest", b"digest"})
_REFUSED = re.compile(r"\s*q\s*=\s*0(\.0*)?\s*")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_INFLATION = 1032  # the best ratio that deflate can reach


def coding_of(response: Response) -> str:
    coding = joined(response.headers, b"content-encoding").decode("latin-1").lower()
    return "" if coding == "identity" else coding


def accepts(accept_encoding: str | None, coding: str) -> bool:
    """RFC 9110, section 12.5.3, except that silence accepts nothing, as is true of real clients."""
    offers = (offer.partition(";") for offer in (accept_encoding or "").lower().split(","))
    allowed = {name.strip(): not _REFUSED.fullmatch(weight) for name, _, weight in offers}
    return allowed.get(coding, allowed.get("*", False))


def to_store(response: Response, accept_encoding: str | None) -> Response:
    """The answer, with a note if its encoding is one that its first caller asked for."""
    if accept_encoding is not None and (coding := coding_of(response)):
        return replace(response, negotiated=accepts(accept_encoding, coding))
    return response


def marked(response: Response, age_s: float) -> Response:
    headers = [field for field in response.headers if field[0].lower() != b"age"]
    headers += (_MARK, (b"Age", b"%d" % max(age_s, 0)))
    return Response(response.status, headers, response.body)


def needs_decoding(response: Response, accept_encoding: str | None) -> bool:
    """An encoding that neither caller has a view on is simply part of the answer, and stays."""
    if not response.negotiated and accept_encoding is None:
        return False
    coding = coding_of(response)
    return bool(coding) and not accepts(accept_encoding, coding)


def plain_size_bound(response: Response) -> int:
    return len(response.body) * (_MAX_INFLATION if coding_of(response) else 1)


def adapted(response: Response, decode: bool, merge: Mapping[str, Any], max_bytes: int) -> Response:
    """What cannot be decoded within `max_bytes`, or is no JSON object, stays as it was stored."""
    plain = decoded(response, max_bytes)
    if plain is None:
        return response
    body = _merged(plain, merge) if merge else plain
    if body == plain and not decode:
        return response
    stale = _OF_THE_BYTES | {b"content-encoding"}
    headers = [field for field in response.headers if field[0].lower() not in stale]
    return Response(response.status, headers, body)


def decoded(response: Response, max_bytes: int) -> bytes | None:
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


def _merged(body: bytes, merge: Mapping[str, Any]) -> bytes:
    """Splices the text, so that every other member keeps its exact characters."""
    text = json_paths.valid_text(body)
    if text is None or not text.lstrip().startswith("{"):
        return body
    pieces, copied, seen = [], 0, set()
    end = text.index("{") + 1
    for name, start, end in json_paths.children(text):
        seen.add(name)
        if name in merge:
            pieces += [text[copied:start], json.dumps(merge[name])]
            copied = end
    added = [f"{json.dumps(k)}:{json.dumps(v)}" for k, v in merge.items() if k not in seen]
    pieces += [text[copied:end], "," if seen and added else "", ",".join(added), text[end:]]
    return "".join(pieces).encode()
