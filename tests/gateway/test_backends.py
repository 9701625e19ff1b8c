"""What real backends respond and real clients send, with no tuning."""

import asyncio
import gzip
import json

import pytest
from multidict import CIMultiDict

from proxy.core.transitions import Event
from proxy.messages import Response
from proxy.rules.classify import classify
from proxy.rules.selectors import Selector, Sources
from tests.rig import Gate, answer, eventually
from tests.rules.support import rule

STORE, FREE, DOUBT = Event.SUCCEED, Event.NO_EFFECT, Event.LOSE_TRACK
JSON = [(b"Content-Type", b"application/json")]
HAPROXY = (
    b"<html><body><h1>503 Service Unavailable</h1>\n"
    b"No server is available to handle this request.\n</body></html>\n"
)
RESET = b"upstream connect error or disconnect/reset before headers. "
REFUSED = b"remote connection failure, transport failure reason: delayed connect error: 111"
CHALLENGE = {"id": "pi_1", "status": "requires_action"}


def meaning(status, body=b"", headers=(), is_whole=True, **fields):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return classify(rule(**fields), Response(status, list(headers), body), 9999, is_whole=is_whole)


@pytest.mark.parametrize("status", [408, 499])
def test_a_timeout_from_middleware_is_a_server_error(status):
    assert meaning(status) is meaning(status, store_statuses=["2xx", "4xx"]) is DOUBT
    assert meaning(status, store_statuses=[status]) is STORE
    assert meaning(status, doubt_statuses=[504]) is FREE


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (CHALLENGE, STORE),
        ({"payment": {"state": "Processing"}}, STORE),
        ({"Data": {"Status": "AcceptedSettlementInProcess"}}, STORE),
        ({"status": "failed", "items": [{"status": "error"}, 1, {"status": "success"}]}, STORE),
        ({"items": [{"status": "failed"}, {"status": "pending"}]}, STORE),
        ([{"status": "failed"}, {"status": "paid"}], STORE),
        ({"status": "declined"}, FREE),
        ({"status": "declined", "order": {"status": "pending"}}, FREE),
        ({"status": "requires_payment_method"}, FREE),
        ({"status": 400, "title": "pending"}, FREE),
        ({"request": {"customer": {"status": "approved"}}}, FREE),
        (b'<script>order = {"status": "pending"}</script>', FREE),
    ],
)
def test_a_4xx_is_stored_if_it_reports_work(body, expected):
    assert meaning(400, body) is meaning(402, body) is expected


def test_what_comes_before_reported_work():
    assert {meaning(status, CHALLENGE) for status in (401, 403, 409, 429)} == {FREE}
    assert meaning(402, CHALLENGE, store_reported_work=False) is FREE
    assert meaning(402, CHALLENGE, outcomes=[{"status": 402, "then": "free"}]) is FREE
    assert meaning(402, CHALLENGE, doubt_statuses=[402]) is DOUBT
    assert meaning(402, CHALLENGE, doubt_statuses=["4xx"]) is STORE


def test_json_that_may_report_work_and_cannot_be_read_is_doubt():
    text, gzipped = json.dumps(CHALLENGE).encode(), [(b"Content-Encoding", b"gzip")]
    assert meaning(402, gzip.compress(text), gzipped) is STORE
    assert meaning(402, b"Warning: " + text, JSON) is DOUBT
    assert meaning(400, b'{"items": [', JSON, is_whole=False) is DOUBT
    assert meaning(400, b"<html>", is_whole=False) is meaning(400, b"Bad", JSON) is FREE


@pytest.mark.parametrize(
    "body",
    [
        HAPROXY,
        b"no healthy upstream",
        RESET + b"reset reason: " + REFUSED,
        b"no available server\n",
        b'{"error":"Service Unavailable","message":"Service Unavailable","statusCode":503}',
    ],
)
def test_a_503_that_proves_that_no_handler_ran_frees_the_key(body):
    assert meaning(503, body) is meaning(503, body, doubt_statuses=["5xx"]) is FREE
    assert meaning(503, body, doubt_statuses=[503]) is DOUBT
    assert meaning(502, body) is meaning(503, b"ledger: " + body) is DOUBT
    assert meaning(503, body, is_whole=False) is DOUBT


@pytest.mark.parametrize(
    "body",
    [
        RESET + b"reset reason: connection termination",
        RESET + b"retried and the latest reset reason: " + REFUSED,
        b"Service Unavailable",
        # What Fastify sends when a handler throws.
        b'{"statusCode":503,"error":"Service Unavailable","message":"Service Unavailable"}',
    ],
)
def test_a_503_that_may_follow_a_charge_is_doubt(body):
    assert meaning(503, body) is DOUBT


def test_a_success_that_could_not_be_parsed_is_not_freed():
    paid = {"body": {"result": "success"}, "then": "store"}
    outcomes, noisy = [paid, {"then": "free"}], b'Deprecated: call\n{"result": "success"}'
    assert meaning(200, noisy, outcomes=outcomes) is DOUBT
    assert meaning(200, noisy, outcomes=[paid], store_statuses=[]) is DOUBT
    assert meaning(200, noisy, outcomes=[paid]) is STORE
    assert meaning(200, {"result": "failure"}, outcomes=outcomes) is FREE
    assert meaning(400, noisy, outcomes=outcomes) is FREE


def test_a_star_in_a_path_matches_any_item():
    outcomes = [{"body": {"orders.*.errors.*.code": "DECLINED"}, "then": "free"}]
    for orders, expected in [
        ([{}, {"errors": [{"code": "OTHER"}, {"code": "DECLINED"}]}], FREE),
        ([{"errors": [{"code": "OTHER"}]}], STORE),
        ({"one": {"errors": [{"code": "DECLINED"}]}}, STORE),
        ([], STORE),
    ]:
        assert meaning(200, {"orders": orders}, outcomes=outcomes) is expected


def test_the_whole_query_is_one_value_in_any_order():
    def value(query):
        return Sources(CIMultiDict(), query, {}).values(Selector.parse("query:**"))

    assert value("b=2&a=x+y") == value("a=x%20y&b=2") == ("a=x+y&b=2",)
    assert len({value(each)[0] for each in ("a=1&b=2", "a=1%26b=2", "a=%ff", "a=%fe")}) == 4
    assert not value("")


async def test_a_large_batch_that_was_partly_paid_is_replayed(start, backend):
    proxy, items = await start(), [{"status": "error", "detail": "x" * 50}] * 5000
    backend.script(answer(400, {"items": items}), answer(400, {"items": [*items, CHALLENGE]}))
    replies = [await proxy.pay("key") for _ in range(3)]
    assert [(r.status, r.replayed) for r in replies] == [(400, False), (400, False), (400, True)]


async def test_a_duplicate_waits_for_the_first_response(start, backend):
    proxy = await start(defaults={"wait": None})
    backend.script(gate := Gate())
    calls = asyncio.gather(proxy.pay("key"), proxy.pay("key"))
    await gate.reached()

    async def both_have_arrived():
        return await proxy.metric("idempotency_in_flight") == 2

    await eventually(both_have_arrived)
    gate.open()
    assert sorted((r.status, r.replayed) for r in await calls) == [(201, False), (201, True)]


@pytest.mark.parametrize("routes", [None, [{"path": "/other"}]])
async def test_a_key_on_any_write_and_under_a_providers_own_name(start, routes):
    proxy = await start(routes=routes)

    async def replays(method, *tries):
        replies = [await proxy.request(method, "/pay", each, {"amount": 1}) for each in tries]
        assert {reply.status for reply in replies} <= {200, 201}
        return [reply.replayed for reply in replies]

    for method in ("POST", "PUT", "DELETE"):
        keyed = {"Cko-Idempotency-Key": method}
        assert await replays(method, keyed, keyed, {}, {}) == [False, True, False, False]

    # The usual header comes first. Otherwise the first by name does, in whatever order they come.
    usual = [{"Idempotency-Key": "a", "Cko-Idempotency-Key": each} for each in "bc"]
    assert await replays("POST", *usual) == [False, True]
    two = [("Cko-Idempotency-Key", "d"), ("Psp-Idempotency-Key", "e")]
    assert await replays("POST", two, two[::-1]) == [False, True]
    assert await replays("POST", *[{"Idempotency-Key-Hint": "f"}] * 2) == [False, False]
