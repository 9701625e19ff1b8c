"""What a status endpoint's response says about a payment."""

import gzip
import json

import pytest

from proxy.doubts.probes import readings
from proxy.messages import Response
from proxy.rules.probe import Probe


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
    finding = readings.read(Probe(path="/{key}", pick=pick, outcomes=list(OUTCOMES)), zipped)
    assert (finding.verdict, finding.payment and finding.payment.status) == (verdict, status)
