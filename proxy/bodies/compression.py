"""Inflating gzip and deflate, never past a bound."""

import zlib

from proxy.bodies.forms import Unreadable

MAX_RATIO = 1032  # The best that deflate can reach.

_GZIP_OR_ZLIB, _RAW = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS


def coding_in(content_encoding: str) -> str:
    """Empty if the body is not encoded."""
    coding = content_encoding.strip().lower()
    return "" if coding == "identity" else coding


def inflate(content: bytes, coding: str, max_bytes: int) -> bytes:
    """Raises Unreadable."""
    if coding not in ("gzip", "x-gzip", "deflate"):
        raise Unreadable("its Content-Encoding is neither gzip nor deflate")
    # `deflate` should have zlib's header (RFC 1950), but some clients leave it out.
    has_header = coding != "deflate" or (content and content[0] & 0x0F in (0x08, 0x0F))
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB if has_header else _RAW)
    try:
        plain = inflater.decompress(content, max_bytes + 1)
    except zlib.error:
        raise Unreadable(f"it is not valid {coding}") from None
    if len(plain) > max_bytes:
        raise Unreadable(f"it inflates to more than {max_bytes} bytes")
    # Backends disagree on whether anything after the first stream is part of the body.
    if not inflater.eof or inflater.unused_data:
        raise Unreadable(f"it is not one whole {coding} stream")
    return plain


def inflated_size(content: bytes, coding: str, max_bytes: int) -> int | None:
    """None if `inflate` would fail."""
    try:
        return len(inflate(content, coding, max_bytes))
    except Unreadable:
        return None
