"""How a stored response is decoded and merged for a replay."""

import gzip
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.bodies import replays
from proxy.messages import Response
from tests.bodies.support import seeded


def merged(body, merge):
    return replays.adapted(Response(200, [], body), False, merge, 1000).body


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"n": 1.10, "again": false }', b'{"n": 1.10, "again": true }'),
        (b'{ "n": 1e400, "o": {"again": 0} }', b'{ "n": 1e400, "o": {"again": 0},"again":true }'),
        (b" { } ", b' {"again":true } '),
        (b"[1]", b"[1]"),
        (b'{"n": ', b'{"n": '),
        (b"\xff", b"\xff"),
    ],
)
def test_a_merge_leaves_every_other_character_alone(body, expected):
    assert merged(body, {"again": True}) == expected


@seeded
@given(*[st.dictionaries(st.text('a"é', max_size=2), st.integers() | st.text(max_size=4))] * 2)
def test_a_merge_sets_its_members(stored, merge):
    assert json.loads(merged(json.dumps(stored, indent=1).encode(), merge)) == stored | merge


@pytest.mark.parametrize(
    ("coding", "pack"), [(b"gzip", gzip.compress), (b"deflate", zlib.compress)]
)
def test_decoding_is_bounded_and_drops_headers_about_the_old_bytes(coding, pack):
    headers = [(b"Content-Encoding", coding), (b"ETag", b'"1"'), (b"Location", b"/1")]
    stored = Response(201, headers, pack(b"x" * 100))
    assert replays.adapted(stored, True, {}, 100) == Response(201, headers[2:], b"x" * 100)
    assert replays.adapted(stored, True, {}, 99) is stored


@pytest.mark.parametrize(
    ("header", "expected"),
    [("br, GZIP", True), ("*", True), ("gzip;q=0.5", True), ("*, gzip; q=0", False), (None, False)],
)
def test_accept_encoding(header, expected):
    assert replays.accepts(header, "gzip") == expected
