"""The opaque text that stands for an attempt (an id) or for a place in a listing (a cursor)."""

import base64
import re
import struct
import zlib
from datetime import UTC, datetime, timedelta
from uuid import UUID

from proxy.admin.refusals import Refusal
from proxy.store.search import Position

# The prefixes also keep a leading hyphen away from the command line.
_ID = re.compile(r"rec_([A-Za-z0-9_-]{64})")
_CURSOR = re.compile(r"cur_([A-Za-z0-9_-]{60}|[A-Za-z0-9_-]{39})")
_HEAD = struct.Struct(">BQ")  # the walk and microseconds; the row's id and a checksum follow
_CHECKSUM_BYTES = 4
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_LAST_MICROSECOND = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND
_ID_BYTES = {"records": 32, "audit": 16}


def public_id(record_id: bytes, attempt: str) -> str:
    return f"rec_{_encode(record_id + UUID(attempt).bytes)}"


def parse_id(text: str) -> tuple[bytes, str]:
    """The primary key and the attempt."""
    if not (found := _ID.fullmatch(text)):
        raise Refusal("not_found", "id: expected a record's id, as a listing gives it (rec_...)")
    raw = _decode(found[1])
    return raw[:32], str(UUID(bytes=raw[32:]))


def cursor(position: Position | None, listing: str, keys: list[str]) -> str | None:
    if position is None:
        return None
    microseconds = (position.at - _EPOCH) // _MICROSECOND
    place = _HEAD.pack(position.walk, microseconds) + position.id
    return f"cur_{_encode(place + _checksum(place, listing, keys))}"


def parse_cursor(text: str | None, listing: str, keys: list[str]) -> Position | None:
    if text is None:
        return None
    raw = _decode(found[1]) if (found := _CURSOR.fullmatch(text)) else b""
    place, checksum = raw[:-_CHECKSUM_BYTES], raw[-_CHECKSUM_BYTES:]
    if len(place) == _HEAD.size + _ID_BYTES[listing]:
        walk, microseconds = _HEAD.unpack_from(place)
        if checksum == _checksum(place, listing, keys) and microseconds <= _LAST_MICROSECOND:
            return Position(walk, _EPOCH + microseconds * _MICROSECOND, place[_HEAD.size :])
    raise Refusal("invalid", "cursor: expected the `next` of an earlier page of this listing")


def _checksum(place: bytes, listing: str, keys: list[str]) -> bytes:
    """A mistyped cursor, or one of another listing, would silently skip rows."""
    return zlib.crc32(place + "\0".join((listing, *keys)).encode()).to_bytes(_CHECKSUM_BYTES)


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")
