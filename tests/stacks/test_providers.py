"""Events that come from a provider, and payments that go to one."""

import hmac
import json
import time

import pytest
import requests

from tests.stacks.clients import Client, is_replay, new_key, new_order, refusal
from tests.stacks.stage import WEBHOOK_SECRET


def signature(payload, age_s=0, secret=WEBHOOK_SECRET):
    signed_at = int(time.time()) - age_s
    digest = hmac.new(secret.encode(), f"{signed_at}.{payload}".encode(), "sha256").hexdigest()
    return f"t={signed_at},v1={digest}"


async def deliver(server, order, pending=1, path="/webhooks/stripe", **signing):
    payload = json.dumps(
        {"id": f"evt_{order}", "pending_webhooks": pending, "data": {"order": order}}
    )
    headers = {
        "Content-Type": "application/json",
        "Stripe-Signature": signature(payload, **signing),
    }
    return await Client(retries=0).post(server, path, headers=headers, data=payload)


async def test_an_event_is_delivered_again_with_a_new_signature(stage, ledger, relay):
    api = await stage.fastapi()
    tuned = await stage.proxy(api, await stage.recipe("Inbound webhooks"))
    # An event has no key in a header, so it needs the recipe, as the page says.
    for server, expected in ((api, 2), (await stage.proxy(api), 2), (tuned, 1)):
        order = new_order()
        assert (await deliver(server, order, secret="another")).status_code == 400
        with pytest.raises(requests.ConnectionError):
            await deliver(await relay(server, lossy=True), order, pending=2, age_s=60)
        assert (await deliver(server, order)).json() == ledger.charges(order)[-1]
        assert len(ledger.charges(order)) == expected


async def test_an_event_that_failed_inside_a_200_can_be_resent(stage, api, ledger):
    async def results(recipe):
        server, order = await stage.proxy(api, recipe), new_order("declined")
        responses = [await deliver(server, order, path="/webhooks/orders") for _ in range(3)]
        return [response.json()["ok"] for response in responses], len(ledger.charges(order))

    recipe = await stage.recipe("A failure inside a 200")
    assert await results(recipe | {"routes": None}) == ([False, False, False], 0)
    assert await results(recipe) == ([False, True, True], 1)


async def test_squares_cancel_reaches_the_backend_and_leaves_the_key_used(stage, api, ledger):
    async def pay(server, key):
        payment = {"idempotency_key": key, "reference_id": order}
        return await Client(retries=0).post(server, "/v2/payments", json=payment)

    async def cancel(server, key):
        return await Client().post(server, "/v2/payments/cancel", json={"idempotency_key": key})

    key, order = new_key(), new_order()
    control = await stage.proxy(
        api, {"routes": [{"path": "/v2/**", "key": "body:idempotency_key"}]}
    )
    await pay(control, key)
    assert refusal(await cancel(control, key)) == (422, "key_reused")
    assert ledger.charges(f"void-{key}") == []

    key, order = new_key(), new_order()
    tuned = await stage.proxy(api, await stage.recipe("Square's cancel by key"))
    await pay(tuned, key)
    assert (await cancel(tuned, key)).status_code == 200
    assert len(ledger.charges(f"void-{key}")) == 1
    assert is_replay(await pay(tuned, key))
    assert (await pay(tuned, new_key())).json()["payment"] == ledger.charges(order)[1]


async def test_a_provider_that_ignores_keys_is_called_once(stage, ledger, relay):
    async def pay(server, path, **headers):
        order, link = new_order(), await relay(server, lossy=True)
        answer = await Client().post(link, path, new_key(), json={"order": order}, headers=headers)
        return answer.status_code, len(ledger.charges(order))

    provider = await stage.fastapi()
    path, host = "/checkout/v71/payments", f"127.0.0.1:{provider.port}"
    untuned = await stage.proxy(provider)
    tuned = await stage.proxy(provider, await stage.recipe("Calling a provider"))
    assert await pay(provider, path, Host=host) == (200, 2)
    assert await pay(untuned, path, Host=host) == (200, 1)
    assert await pay(untuned, path) == (421, 0)
    assert await pay(tuned, "/payments") == (200, 1)
