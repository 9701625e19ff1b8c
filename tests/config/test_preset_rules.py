"""Each preset's rules, by the gateway's own functions."""

import json
import uuid

import pytest
from multidict import CIMultiDict

from proxy.bodies.fingerprint import examine
from proxy.config import load
from proxy.core.transitions import Event
from proxy.errors import Problem
from proxy.gateway.errors import error_response
from proxy.messages import Body, Response
from proxy.rules.classify import classify
from proxy.rules.identity import identify
from proxy.rules.keys import offered_keys, valid_key
from proxy.rules.problems import PROBLEMS
from proxy.rules.routing import match
from proxy.rules.selectors import Sources
from tests.rig import answer, reset

STORE, FREE, DOUBT = Event.SUCCEED, Event.NO_EFFECT, Event.LOSE_TRACK
WORK = b'{"status": "requires_action"}'
KEY, DAY = str(uuid.uuid4()), 86400


class Preset:
    def __init__(self, name):
        self.rules = load(None, {"upstream": "http://b", "preset": name}).rules

    def rule(self, path, method="POST"):
        return match(self.rules, method, path).rule

    def record(self, path, headers=(), body=None, query=""):
        """The id of the record that a request meets; None if it passes; or why it is refused."""
        found = match(self.rules, "POST", path)
        if found is None or (rule := found.rule).mode == "off":
            return None
        content = Body(json.dumps(body or {}).encode(), "application/json")
        fields = examine(content, rule.policy, rule.body_fields).fields
        sources = Sources(CIMultiDict(headers), query, found.path_values, fields)
        if not (offered := offered_keys(rule.key_scheme, sources)) and not rule.required:
            return None
        try:
            key = valid_key(rule.key_scheme, offered, rule.max_key_length)
            return identify(rule.key_scheme, "", key, sources).id
        except Problem as problem:
            return problem.code

    def endings(self, path, *statuses, body=b""):
        return [classify(self.rule(path), Response(each, [], body), 1024) for each in statuses]

    def error(self, path, code):
        worded = error_response(Problem(code), self.rule(path))
        return worded.status, json.loads(worded.body), dict(worded.headers)


def test_therius():
    therius = Preset("therius")
    bare = [rule for rule in therius.rules if rule.name.startswith(("/payment", "/subscription"))]
    assert len(bare) == 9
    for prefix in ("", "/v1"):
        for old in bare:
            new = therius.rule(prefix + old.path.shape.replace("*", "x"))
            assert not new.is_fallback
            assert (new.policy, new.required, new.key_scheme.format, new.key_scheme.namespace) == (
                old.policy,
                old.required,
                old.key_scheme.format,
                old.key_scheme.namespace,
            )
    path = "/v1/payment/refund"
    assert therius.record(path, {"Idempotency-Key": "wc_purchase_1_ab"}) == "key_invalid"
    assert therius.endings(path, 201, 302, 402, 500, 504) == [STORE, FREE, FREE, DOUBT, DOUBT]
    own = b'{"error": "try again", "code": "busy"}'
    assert therius.endings(path, 500, 503, 501, 502, body=own) == [FREE, FREE, DOUBT, DOUBT]
    for other in ({"error": {"code": 1}}, {"error": 1}, {"error": "Oops", "statusCode": 500}):
        assert therius.endings(path, 500, body=json.dumps(other).encode()) == [DOUBT]
    assert therius.endings(path, 402, body=WORK) == [FREE]
    _, body, _ = therius.error(path, "in_progress")
    assert body["error"] == body["detail"]


def test_one_line_relaxes_therius_for_its_plugins(loaded):
    rules = loaded("preset: therius\ndefaults: {format: any}").rules
    assert {rule.key_scheme.format for rule in rules} == {"any"}


def test_tonder():
    tonder, path = Preset("tonder"), "/api/v1/process/"
    assert tonder.record(path) is None
    assert isinstance(tonder.record(path, {"X-Request-Id": "a"}), bytes)
    assert tonder.record("/api/v1/customer/", {"X-Request-Id": "a"}) is None
    assert tonder.endings(path, 200, 400, 500, 502) == [STORE, FREE, DOUBT, DOUBT]
    assert tonder.rule("/checkout/v1/sessions").policy.doubt_ttl_s == 5


def test_spolly():
    spolly, path = Preset("spolly"), "/v1/refunds"
    callers = [{"Authorization": "test"}, {"Authorization": "live"}, {}, {"Spolly-Account": "a"}]
    assert len({spolly.record(path, {"Idempotency-Key": KEY} | each) for each in callers}) == 4
    status, body, _ = spolly.error(path, "key_reused")
    assert (status, body["erro"], body["mensagem"]) == (
        422,
        "idempotencia_reutilizada",
        body["detail"],
    )


def test_stripe():
    stripe = Preset("stripe")
    assert stripe.endings("/v1/charges", 200, 400, 402, 500, 502) == [
        STORE,
        FREE,
        STORE,
        STORE,
        DOUBT,
    ]
    assert stripe.endings("/v2/core/accounts", 200, 500) == [STORE, DOUBT]
    assert stripe.rule("/v2/core/accounts/1", "DELETE").policy.ttl_s == 30 * DAY
    assert stripe.rule("/v1/customers/1", "DELETE").is_fallback
    accounts = [{}, {"Stripe-Account": "a"}, {"Stripe-Context": "a"}, {"Stripe-Context": "b"}]
    assert len({stripe.record("/v2/x", {"Idempotency-Key": KEY} | each) for each in accounts}) == 4


def test_adyen():
    adyen, path = Preset("adyen"), "/checkout/v71/payments"
    assert adyen.record(path) is None
    assert adyen.record(path, {"Idempotency-Key": "k" * 65}) == "key_invalid"
    assert len({adyen.record(path, {"Idempotency-Key": KEY, "X-API-Key": n}) for n in "ab"}) == 1
    assert adyen.endings(path, 200, 422, 500, 503) == [STORE, FREE, DOUBT, DOUBT]
    assert adyen.endings(path, 503, body=b'{"errorCode": "703"}') == [FREE]
    status, body, headers = adyen.error(path, "in_progress")
    assert (status, body["errorCode"], headers[b"transient-error"]) == (409, "704", b"true")


def test_square():
    square, keyed = Preset("square"), {"idempotency_key": KEY}
    assert isinstance(square.record("/v2/payments", body=keyed), bytes)
    assert square.record("/v2/payments/cancel", body=keyed) is None
    assert (square.record("/v2/payments"), square.record("/v2/orders")) == ("key_missing", None)
    assert square.record("/v2/payments", body={"idempotency_key": "k" * 46}) == "key_invalid"
    assert square.rule("/v2/orders/1", "PUT").mode == "enforce"
    status, body, _ = square.error("/v2/payments", "key_reused")
    assert (status, body["errors"][0]["code"]) == (400, "IDEMPOTENCY_KEY_REUSED")
    for code in PROBLEMS:
        status, body, _ = square.error("/v2/payments", code)
        category = "AUTHENTICATION_ERROR" if status == 401 else "INVALID_REQUEST_ERROR"
        assert body["errors"][0]["category"] == ("API_ERROR" if status >= 500 else category)
        assert body["errors"][0]["code"].isupper()


def test_paypal():
    paypal, path = Preset("paypal"), "/v2/payments/captures/1/refund"
    assert paypal.record(path) is None
    for key, header, records in [(KEY, "Authorization", 1), ("a", "PayPal-Auth-Assertion", 2)]:
        assert (
            len({paypal.record(path, {"PayPal-Request-Id": key, header: n}) for n in "ab"})
            == records
        )
    assert paypal.rule(path).policy.ttl_s == 45 * DAY
    assert paypal.endings(path, 201, 422, 500) == [STORE, FREE, DOUBT]
    _, body, _ = paypal.error(path, "in_progress")
    assert body["details"][0]["issue"] == "PREVIOUS_REQUEST_IN_PROGRESS"
    names = {
        (status, body["name"]) for status, body, _ in (paypal.error(path, c) for c in PROBLEMS)
    }
    assert all(name.isupper() for _, name in names)
    assert {name for status, name in names if status == 409} == {"RESOURCE_CONFLICT"}


def notification(**changes):
    item = {"pspReference": "P1", "eventCode": "AUTHORISATION", "success": "true"} | changes
    return {"body": {"notificationItems": [{"NotificationRequestItem": item}]}}


@pytest.mark.parametrize(
    ("name", "event", "again", "others"),
    [
        (
            "stripe-webhooks",
            {"body": {"id": "evt_1", "pending_webhooks": 2}},
            {"body": {"id": "evt_1", "pending_webhooks": 1}},
            [{"body": {"id": "evt_2"}}],
        ),
        (
            "adyen-webhooks",
            notification(),
            notification(eventDate="later") | {"headers": {"Authorization": "rotated"}},
            [
                *(notification(**{name: "x"}) for name in ("pspReference", "eventCode", "success")),
                notification(originalReference="P0"),
                notification(additionalData={"disputeStatus": "Lost"}),
            ],
        ),
        (
            "github-webhooks",
            {"headers": {"X-GitHub-Delivery": KEY}},
            {"headers": {"X-GitHub-Delivery": KEY, "X-Hub-Signature-256": "new"}},
            [{"headers": {"X-GitHub-Delivery": KEY, "X-GitHub-Hook-ID": "2"}}],
        ),
    ],
)
def test_each_event_arrives_once_at_each_endpoint(name, event, again, others):
    hooks = Preset(name)
    first = hooks.record("/hook", **event)
    assert isinstance(first, bytes)
    assert first == hooks.record("/Hook/", **again) != hooks.record("/second", **event)
    assert first not in [hooks.record("/hook", **each) for each in others]
    assert hooks.record("/hook") is None

    def at(host, query=""):
        headers = event.get("headers", {}) | {"Host": host}
        return hooks.record("/hook", headers, event.get("body"), query)

    assert len({at("a.example"), at("b.example"), at("a.example", "v=2")}) == 3
    assert (at("A.example:443"), at("10.0.0.7:8080")) == (at("a.example"), first)
    assert hooks.endings("/hook", 400, 408, body=WORK) == [FREE, FREE]
    assert (hooks.rule("/hook").on_outage == "forward") == (name == "github-webhooks")
    assert hooks.endings("/hook", 200, 302, 400, 500) == [STORE, FREE, FREE, FREE]
    terms = hooks.rule("/hook").policy
    assert (terms.compare, terms.on_doubt) == ("none", "retry")


async def test_an_event_is_forwarded_until_it_is_acknowledged(start, backend):
    proxy = await start(preset="stripe-webhooks")
    backend.script(answer(500), reset)

    async def deliver(number, path="/hook"):
        reply = await proxy.pay(None, {"id": "evt_1", "try": number}, path=path, caller=None)
        return reply.status, reply.replayed

    replies = [await deliver(number) for number in range(4)]
    assert replies == [(500, False), (502, False), (201, False), (201, True)]
    assert await deliver(0, "/second") == (201, False)
