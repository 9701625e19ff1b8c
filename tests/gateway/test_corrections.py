"""Names and paths from real gateways and frameworks that are easy to take for something else."""

import uuid

import pytest

from tests.rig import answer, reset
from tests.rules.test_callers import TOKEN, differing


@pytest.mark.parametrize(
    "name",
    """x-hmac-access-key x-hmac-username x-signature-key-id x-scope-orgid x-shopid x-storeid
    x-runtime-tenant x-realtime-token x-caller-id x-member-id x-team-id x-business-id
    """.split(),  # noqa: SIM905
)
def test_a_caller_is_named_by(name):
    assert differing({name: "a"}, {name: "b"}) == name
    assert differing(TOKEN | {name: "a"}, TOKEN | {name: "b"}) == name


@pytest.mark.parametrize(
    "name", ["_gateway_session", "_hjem_session", "mp_session", "amp_token", ".aspnetcore.cookies"]
)
def test_a_session_cookie_is_not_taken_for_one_of_analytics(name):
    def cookies(value, session):
        others = "_ga_X1 _gat_user _hjSessionUser_1 _hjSession_1 _uetsid mp_1_mixpanel".split()  # noqa: SIM905
        return TOKEN | {"cookie": f"{name}={session}" + "".join(f"; {n}={value}" for n in others)}

    assert differing(cookies(1, "a"), cookies(1, "b")) == f"cookie:{name}"
    assert not differing(cookies(1, "a"), cookies(2, "a"))


@pytest.mark.parametrize(
    "beside",
    [
        {"x-forwarded-client-cert": "Hash=1;URI=spiffe://cluster.local/ns/istio/sa/ingress"},
        {"ssl-client-issuer-dn": "CN=Our CA"},
        {"x-ssl-client-i-dn": "CN=Our CA"},
    ],
)
def test_a_certificates_hash_counts_beside_the_name_of_its_issuer_or_of_a_gateway(beside):
    name = "x-ssl-client-sha1"
    assert differing(beside | {name: "ann"}, beside | {name: "bob"}) == name


@pytest.mark.parametrize(
    "name",
    """x-unique-id x-client-port x-real-port x-remote-addr x-clientip rndr-id x-cf-instanceid
    x-cf-instanceindex singularityheader x-goog-api-client x-req-id x-request-uuid x_request_id
    correlation-context x-ssl-session-id digest x-amz-content-sha256 x-ratelimit-remaining
    x-hmac-signature x-merchant-signature x-onetime-token x-requesttime""".split(),  # noqa: SIM905
)
def test_an_honest_retry_may_change(name):
    assert not differing({name: "1"}, {name: "2"})


async def test_the_whole_cookie_header_as_a_scope_is_a_credential(start, backend):
    proxy = await start(defaults={"scope": "header:Cookie"})
    replies = [await proxy.pay("order-1", headers={"Cookie": f"sid={n}"}) for n in (1, 2)]
    assert ([each.status for each in replies], len(backend.ledger)) == ([201, 409], 1)


async def test_a_probe_asks_without_a_servlet_containers_session_id(start, backend):
    probed = {"remember": {"order": "path:order"}, "probe": {"path": "/s/{order}"}}
    paths = ("/pay/{order}", "/orders/{order}:capture")
    proxy = await start(routes=[{"path": path, **probed} for path in paths])

    async def status(exchange):
        exchange.answer(*((200, {"id": "found"}) if exchange.path == "/s/A7" else (404, {})))

    backend.on("/s/", status)
    for path in ("/pay/A7;jsessionid=0F3A.node1", "/orders/A7:capture;JSESSIONID=0F3A"):
        backend.script(reset)
        key = str(uuid.uuid4())
        assert (await proxy.pay(key, path=path)).code == "upstream_failed"
        retry = await proxy.pay(key, path=path)
        assert (retry.replayed, retry.json) == (True, {"id": "found"}), path
    assert len(backend.received()) == 2


async def test_under_therius_a_gateways_error_in_the_same_shape_is_doubt(start, backend):
    proxy = await start(preset="therius")
    for error, status in (("There was a problem proxying the request", 409), ("No acquirer", 201)):
        backend.script(answer(500, {"error": error}))
        key = str(uuid.uuid4())
        replies = [await proxy.pay(key, path="/payment/purchase") for _ in range(2)]
        assert [each.status for each in replies] == [500, status]


async def test_other_spellings_of_a_payment_that_is_under_way_are_stored(proxy, backend):
    words = ("requires_source_action", "REQUIRES_CUSTOMER_ACTION", "in_process", "partially_paid")
    for word in words:
        backend.script(answer(402, {"status": word}))
        assert [(await proxy.pay(word)).replayed for _ in range(2)] == [False, True]
    assert len(backend.ledger) == len(words)
