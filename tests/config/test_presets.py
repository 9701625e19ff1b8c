"""Each preset's rules, through a real proxy."""

import asyncio
import uuid
from datetime import timedelta

from tests.rig import Gate, answer, eventually, reset, sql

DAY = timedelta(hours=24)
THERIUS_PAYMENTS = [
    "/payment/purchase",
    "/payment/authorization",
    "/payment/p1/capture",
    "/payment/p1/refund",
    "/payment/p1/cancel",
    "/payment/p1/cancel_or_refund",
    "/payment/resume",
    "/subscription",
]


def new_key():
    return str(uuid.uuid4())


async def lifetime(database_url, key):
    query = "SELECT expires_at - completed_at FROM idempotency_records WHERE key = $1"
    return (await sql(database_url, query, key))[0][0]


async def let_pass(database_url, time):
    await sql(
        database_url, "UPDATE idempotency_records SET expires_at = expires_at - $1::interval", time
    )


async def concurrent_replies(proxy, backend, path, count):
    """The replies to `count` copies of a request that are all open at once."""
    gate, key = Gate(), new_key()
    backend.script(gate)
    copies = asyncio.gather(*(proxy.pay(key, path=path) for _ in range(count)))

    async def all_are_open():
        return await proxy.metric("idempotency_in_flight") == count

    await gate.reached()
    await eventually(all_are_open)
    gate.open()
    return await copies


async def test_therius_payments(start, backend, database_url):
    proxy = await start(preset="therius")
    for path in THERIUS_PAYMENTS:
        key = new_key()
        if path != "/payment/resume":
            assert (await proxy.pay(None, path=path)).code == "key_missing"
        for not_uuid4 in ("order-1", uuid.uuid5(uuid.NAMESPACE_DNS, "a")):
            assert (await proxy.pay(not_uuid4, path=path)).code == "key_invalid"
        first, retry = await proxy.pay(key, path=path), await proxy.pay(key.upper(), path=path)
        assert (first.status, retry.replayed, retry.body) == (201, True, first.body)
        assert await lifetime(database_url, key) == DAY
    assert [exchange.path for exchange in backend.ledger] == THERIUS_PAYMENTS
    assert (await proxy.pay(None, path="/payment/resume")).status == 201


async def test_therius_refuses_a_concurrent_copy_and_frees_the_key_on_its_errors(start, backend):
    proxy = await start(preset="therius")
    path, key, gate = "/payment/purchase", new_key(), Gate()
    errors = [400, 402, 429, 500, 503]
    backend.script(*(answer(each, {"error": "try again"}) for each in errors), gate)
    assert [(await proxy.pay(key, path=path)).status for _ in errors] == errors

    first = asyncio.create_task(proxy.pay(key, path=path))
    await gate.reached()
    copy = await proxy.pay(key, path=path)
    gate.open()
    assert (copy.status, copy.code, (await first).status) == (409, "in_progress", 201)


async def test_a_files_own_doubt_statuses_beat_the_exception_in_therius(start, backend):
    proxy = await start(preset="therius", defaults={"doubt_statuses": ["server_errors"]})
    backend.script(answer(500, {"error": "boom"}))
    key = new_key()
    replies = [await proxy.pay(key, path="/payment/purchase") for _ in range(2)]
    assert (replies[1].code, len(backend.ledger)) == ("outcome_unknown", 1)


async def test_therius_usage_events(start, backend, database_url):
    proxy = await start(preset="therius")

    def report(key, meter="calls", quantity=1, caller="shop"):
        body = {"meterCode": meter, "quantity": quantity}
        return proxy.pay(key, body, path="/subscription/usage", caller=caller)

    backend.script(answer(201, {"id": "evt_1", "quantity": 1, "duplicate": False}))
    assert (await report("event-1")).json["duplicate"] is False
    repeat = await report("event-1", quantity=99)
    assert repeat.json == {"id": "evt_1", "quantity": 1, "duplicate": True}
    assert (await lifetime(database_url, "event-1")).days > 100 * 365
    assert len(backend.ledger) == 1

    await report("event-1", meter="storage")
    await report("event-1", caller="other")
    await report(None)
    await report(None)
    assert len(backend.ledger) == 5


async def test_tonder_process(start, backend):
    proxy = await start(preset="tonder")
    path = "/api/v1/process/"
    for state in ("Pending", "Failed"):
        backend.script(answer(200, {"status": state}))
        for replayed in (False, True):
            reply = await proxy.pay(None, path=path, headers={"X-Request-Id": state})
            assert (reply.json, reply.replayed) == ({"status": state}, replayed)
    assert len(backend.ledger) == 2
    unguarded = [await proxy.pay("in-the-wrong-header", path=path) for _ in range(2)]
    assert [(reply.status, reply.replayed) for reply in unguarded] == [(201, False)] * 2


async def test_tonder_checkout_sessions(start, backend, database_url):
    proxy = await start(preset="tonder")
    window = timedelta(seconds=5)

    def open_session(key):
        return proxy.pay(None, path="/checkout/v1/sessions", headers={"x-idempotency-key": key})

    assert (await open_session(None)).body != (await open_session(None)).body

    first = await open_session("click")
    assert (await open_session("click")).body == first.body
    assert await lifetime(database_url, "click") == window

    backend.script(reset)
    assert (await open_session("lost")).code == "upstream_failed"
    assert (await open_session("lost")).code == "outcome_unknown"

    await let_pass(database_url, window)
    for key in ("click", "lost"):
        again = await open_session(key)
        assert (again.status, again.replayed) == (201, False)


async def test_spolly(start, backend, database_url):
    proxy = await start(preset="spolly")
    path, key = "/v1/pagamentos/p1/reembolsos", "é" * 255
    assert (await proxy.pay(None, path=path)).code == "idempotencia_em_falta"
    assert (await proxy.pay(key + "e", path=path)).code == "idempotencia_invalida"

    test = await proxy.pay(key, path=path, caller="sk_test_1")
    assert await lifetime(database_url, key) == DAY
    live = await proxy.pay(key, path=path, caller="sk_live_1")
    assert (test.status, live.status, live.replayed) == (201, 201, False)

    assert (await proxy.pay(key, path=path, caller="sk_live_2")).code == "caller_changed"
    reused = await proxy.pay(key, {"amount": 1}, path=path, caller="sk_live_1")
    assert (reused.status, reused.code) == (422, "idempotencia_reutilizada")

    replies = await concurrent_replies(proxy, backend, path, 5)
    assert {(reply.status, reply.json["id"]) for reply in replies} == {(201, "pay_3")}
    assert len(backend.ledger) == 3
    assert "30s" in (await proxy.cli("check", "POST", path)).stdout


async def test_stripe(start, backend):
    proxy = await start(preset="stripe")

    def charge(key, amount=100, account=None):
        headers = {"Stripe-Account": account}
        return proxy.pay(key, f"amount={amount}", path="/v1/charges", headers=headers)

    assert (await charge(None)).body != (await charge(None)).body
    by_account = [await charge("key", account=name) for name in ("acct_1", "acct_2", "acct_1")]
    assert [reply.json["id"] for reply in by_account] == ["pay_3", "pay_4", "pay_3"]

    reused = await charge("key", amount=999, account="acct_1")
    assert (reused.status, reused.json["error"]["type"]) == (400, "idempotency_error")

    backend.script(answer(402, {"error": {"code": "card_declined"}}), reset)
    declined, retry = await charge("declined"), await charge("declined")
    assert (retry.status, retry.replayed, retry.body) == (402, True, declined.body)

    await charge("lost")
    unknown = await charge("lost")
    assert (unknown.code, unknown.header("Stripe-Should-Retry")) == ("outcome_unknown", "false")

    replies = await concurrent_replies(proxy, backend, "/v1/charges", 3)
    assert {(reply.status, reply.json["id"]) for reply in replies} == {(201, "pay_7")}
    assert "10s" in (await proxy.cli("check", "POST", "/v1/charges")).stdout
