"""What a status endpoint's response says about a payment."""

import gzip
import json

import pytest

from proxy.doubts.probes import readings
from proxy.doubts.probes.readings import Asked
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


def test_an_empty_200_answers_a_decoy_but_frees_no_key():
    empty, page = (readings.read(Probe(path="/{key}"), Response(200, [], b)) for b in (b"", b"<p>"))
    assert (empty.verdict, empty.operation, empty.is_readable) == ("unclear", None, True)
    assert not page.is_readable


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


def verdict_of(body, asked=(), headers=(), **fields):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    probe = Probe(path="/{key}", **fields)
    return readings.read(probe, Response(200, list(headers), content), asked).verdict


def test_with_no_outcomes_only_what_looks_paid_is_paid():
    paid = [{"id": 1}, {"status": "Succeeded", "error": None}, {"state": "paid"}, [{"id": 1}], True]
    assert {verdict_of(each) for each in paid} == {"found"}
    empty = [{}, [], "", False, {"results": [], "count": 0}]
    unpaid = [
        {"id": 1, "error": "busy"},
        {"errors": [{"code": 1}]},
        [{"status": "failed"}],
        "failed",
    ]
    unknown = [{"id": 1, "status": word} for word in ("pending", "odd", 2, None)]
    assert {verdict_of(each) for each in empty + unpaid + unknown} == {"unclear"}
    assert verdict_of({"results": []}, pick="results") == "absent"
    assert verdict_of([{"status": "failed"}, {"status": "paid"}], pick="*") == "found"
    assert verdict_of(b"[" * 900 + b"1" + b"]" * 900) in ("found", "unclear")
    assert verdict_of(b"[" * 60 + b'{"status": "failed"}' + b"]" * 60) == "unclear"


@pytest.mark.parametrize(
    ("item", "verdict"),
    [
        ({"payment": {"id": 1, "status": "FAILED"}}, "unclear"),
        ({"object": "list", "data": [{"id": 1, "status": "processing"}]}, "unclear"),
        ({"status": "success", "data": {"id": 1, "status": "failed"}}, "unclear"),
        ({"id": 1, "attributes": {"state": "declined"}}, "unclear"),
        ({"_embedded": {"payments": [{"id": "p", "status": "failed"}]}}, "unclear"),
        ({"result": {"payment": {"id": "p", "status": "declined"}}}, "unclear"),
        ({"payment": {"status": "declined", "three_ds": {"status": "succeeded"}}}, "unclear"),
        ({"data": {"id": 1, "payment": {"status": "failed"}}}, "unclear"),
        ({"pspReference": "X", "resultCode": "Refused"}, "unclear"),
        ({"id": 1, "status": "complete", "payment_status": "unpaid"}, "unclear"),
        ({"payment": {"id": 1, "status": "COMPLETED"}}, "found"),
        ({"data": [{"status": "failed"}, {"status": "paid"}]}, "found"),
        ({"order": {"id": 1, "shipment": {"status": "pending"}}}, "found"),
        ({"amount": 1, "address": {"state": "CA"}}, "found"),
        ({"id": 1, "shipment": {"status": "pending"}, "refund_status": "failed"}, "found"),
    ],
)
def test_a_failure_is_not_paid_in_a_wrapper_or_under_another_name(item, verdict):
    assert verdict_of(item) == verdict


@pytest.mark.parametrize(
    ("item", "verdict"),
    [
        (b'{"reference": "2024.10"}', "found"),
        (b'{"reference": 2024.10}', "found"),
        (b'{"id": "theirs", "customer": {"reference": "C-1"}}', "found"),
        (b'{"reference": "theirs", "meta": {"orderNo": "2024.10"}}', "found"),
        (b'{"reference": "2024.101"}', "unclear"),
        (b'{"reference": 2024.1}', "unclear"),
        (b'{"reference": null, "note": "2024.10"}', "unclear"),
        (b'{"OrderNo": "2024.101"}', "unclear"),
        (b'{"meta": {"order_no": "2024.101"}}', "unclear"),
    ],
)
def test_a_near_match_is_no_match(item, verdict):
    asked = [Asked((("reference",), ("meta", "order_no"), ("id",)), ("2024.10",))]
    assert verdict_of(item, asked) == verdict


def test_a_near_match_is_seen_within_a_list_of_the_item():
    asked = [Asked((("purchase_units", "0", "invoice_id"),), ("A-1",))]
    items = ({"id": 1, "purchase_units": [{"invoice_id": each}]} for each in ("A-1", "A-17"))
    assert [verdict_of(each, asked) for each in items] == ["found", "unclear"]


def test_another_orders_payment_is_not_stored_from_a_list_or_a_wrapper():
    def verdict(data, pick, **fields):
        return verdict_of({"data": data}, [Asked((("reference",),), ("A-1",))], pick=pick, **fields)

    ours, theirs = ({"reference": each, "charge": {"id": 1}} for each in ("A-1", "A-17"))
    any_paid = [{"then": "store", "body": {"*.status": "paid"}}]
    mixed = [theirs | {"status": "paid"}, ours | {"status": "failed"}]
    assert verdict(mixed, "data", outcomes=any_paid) == "unclear"
    for pick in (None, "data", "data.0.charge"):
        assert (verdict([ours], pick), verdict([theirs, ours], pick)) == ("found", "unclear")
    assert (verdict(ours, None), verdict(theirs, None)) == ("found", "unclear")
    assert verdict([theirs, ours], "data.*") == verdict([theirs, ours], "data.*.charge") == "found"
    assert verdict(ours | {"customer": {"reference": "C-1"}}, None) == "found"


def test_not_found_needs_the_whole_answer():
    def verdict(items, pick="data.0", link=b"", **members):
        body = {"data": [{"s": each} for each in items], **members}
        return verdict_of(body, (), [(b"Link", link)], pick=pick, outcomes=list(OUTCOMES))

    assert verdict(["void"]) == verdict(["void", "void"], "data.*") == "absent"
    assert verdict([], has_more=False, next=None, links={"next": ""}) == "absent"
    assert verdict([], link=b'</next>; rel="prev"') == "absent"
    assert verdict(["paid", "void"], has_more=True) == "found"
    assert verdict(["void", "paid"]) == verdict(["declined", "paid"]) == "unclear"
    assert verdict([], links=[{"rel": "self", "href": "/next"}], cursor="") == "absent"
    assert verdict([], has_more=False, cursor="c") == verdict([], cursor={"size": 5}) == "absent"
    for more in (
        {"has_more": True},
        {"next": "/2"},
        {"paging": {"nextCursor": "c"}},
        {"links": [{"rel": "self", "href": "/1"}, {"rel": "next", "href": "/2"}]},
        {"cursor": "c"},
        {"cursor": {"after": "c"}},
        {"@odata.nextLink": "/2"},
        {"meta": {"has_more_pages": True}},
    ):
        assert verdict([], **more) == verdict(["declined"], **more) == "unclear"
    for link in (b'</1>; rel="prev", </2>; rel="next"', b"</2>;rel=next", b'</2>; rel="last next"'):
        assert verdict([], link=link) == "unclear"
