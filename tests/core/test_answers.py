"""What is made of a stored answer, and of a status endpoint's."""

import gzip
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.bodies import replays
from proxy.doubts.probes import readings
from proxy.messages import Response
from proxy.rules.probe import Probe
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


@pytest.mark.parametrize(
    ("pick", "status", "body", "verdict", "payment"),
    [
        (None, 200, b'{"n": 1.10}', "found", b'{"n": 1.10}'),
        ("data.0", 200, b'{"data": [ {"n": 1.10}, 2]}', "found", b'{"n": 1.10}'),
        ("0", 200, b" [ ] ", "absent", None),
        ("data.0.charge", 200, b'{"data": []}', "absent", None),
        ("data.0", 404, b"", "absent", None),
        ("data.1", 200, b'{"data": [1]}', "unclear", None),
        ("data.0", 200, b'{"data": {}}', "unclear", None),
        ("data.0", 200, b'{"data": ""}', "unclear", None),
        ("data.0", 200, b"[]", "unclear", None),
        ("data", 200, b'{"data": null}', "unclear", None),
        (None, 200, b"<html>", "unclear", None),
        (None, 202, b"{}", "unclear", None),
        (None, 410, b"", "unclear", None),
    ],
)
def test_what_a_probe_finds(pick, status, body, verdict, payment):
    finding = readings.read(Probe(path="/{key}", pick=pick), Response(status, [], body))
    assert (finding.verdict, finding.payment and finding.payment.body) == (verdict, payment)


OUTCOMES = (
    {"then": "store", "body": {"s": "paid"}},
    dict(then="store", body={"s": "declined"}, **{"as": 402}),
    {"then": "free", "body": {"s": "void"}},
)


@pytest.mark.parametrize(
    ("pick", "body", "verdict", "status"),
    [
        ("*", [{"s": "pending"}, None, {"s": "declined"}, {"s": "paid"}], "found", 200),
        ("*", [{"s": "void"}, {"s": "declined"}], "failed", 402),
        ("*", [{"s": "declined"}, {"s": "pending"}], "unclear", None),
        ("*", [{"s": "void"}, {"s": "void"}], "absent", None),
        ("*", [{"s": "void"}, None], "unclear", None),
        ("*", [[]], "unclear", None),
        ("r.*", {"r": []}, "absent", None),
        ("r", {"r": []}, "absent", None),
        ("r.*", {"r": {}}, "unclear", None),
        ("r.*", {"r": {"*": {"s": "void"}}}, "unclear", None),
        ("r.*", {"r": None}, "unclear", None),
        ("r.*", {"error": "busy"}, "unclear", None),
        ("*.c", [{"c": {"s": "void"}}, {}], "unclear", None),
        ("*.c.*", [{"c": []}, {"c": [{"s": "paid"}]}], "found", 200),
        (None, {"s": "void"}, "absent", None),
        (None, [], "unclear", None),
    ],
)
def test_what_the_items_mean_together(pick, body, verdict, status):
    zipped = Response(
        200, [(b"Content-Encoding", b"gzip")], gzip.compress(json.dumps(body).encode())
    )
    reading = readings.read(Probe(path="/{key}", pick=pick, outcomes=list(OUTCOMES)), zipped)
    assert (reading.verdict, reading.payment and reading.payment.status) == (verdict, status)
