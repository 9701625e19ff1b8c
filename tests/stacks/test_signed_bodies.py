"""Bodies that a client builds again for each try: SOAP envelopes and signed JWTs."""

import time

import jwt

from tests.stacks.clients import Client, new_key, new_order, refusal
from tests.stacks.stage import WEBHOOK_SECRET

ENVELOPE = """<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/">
  <s:Header>
    <a:MessageID xmlns:a="http://www.w3.org/2005/08/addressing">urn:uuid:{key}</a:MessageID>
    <Security xmlns="urn:wsse"><Timestamp><Created>{created}</Created></Timestamp></Security>
  </s:Header>
  <s:Body><Pay xmlns="urn:payments"><Order>{order}</Order></Pay></s:Body>
</s:Envelope>"""


async def call(server, key, order, indent="  "):
    envelope = ENVELOPE.format(key=key, order=order, created=time.time_ns()).replace("  ", indent)
    headers = {"Content-Type": "text/xml; charset=utf-8", "SOAPAction": '"urn:payments#Pay"'}
    return await Client(retries=0).post(server, "/soap", headers=headers, data=envelope)


async def test_a_soap_call_is_repeated_with_a_new_timestamp(stage, api, untuned, ledger):
    tuned = await stage.proxy(api, await stage.recipe("SOAP"))
    for server, expected in ((api, 2), (untuned, 2), (tuned, 1)):
        key, order = new_key(), new_order()
        await call(server, key, order)
        assert ledger.charges(order)[0]["payer"] == "soap"
        assert (await call(server, key, order, "\t")).text.count(ledger.charges(order)[-1]["id"])
        assert len(ledger.charges(order)) == expected
    assert refusal(await call(tuned, key, new_order())) == (422, "key_reused")


async def test_only_a_soap_fault_that_blames_the_request_frees_the_key(stage, api, ledger):
    tuned = await stage.proxy(api, await stage.recipe("SOAP"))
    for mishap, retried in (("declined", 200), ("timeout", 409)):
        key, order = new_key(), new_order(mishap)
        assert [(await call(tuned, key, order)).status_code for _ in range(2)] == [500, retried]
        assert len(ledger.charges(order)) == 1


async def test_an_open_banking_body_is_signed_again(stage, api, untuned, ledger):
    async def pay(server, key, order):
        claims = {"iat": int(time.time()) - len(tries), "jti": new_key(), "data": {"order": order}}
        tries.append(new_key())
        headers = {
            "Content-Type": "application/jwt",
            "X-Idempotency-Key": key,
            "X-Fapi-Interaction-Id": tries[-1],
        }
        body = jwt.encode(claims, WEBHOOK_SECRET)
        return await Client(retries=0).post(server, "/pix/payments", headers=headers, data=body)

    tries, tuned = [], await stage.proxy(api, await stage.recipe("Open Banking"))
    for server, expected in ((api, (201, 2)), (untuned, (422, 1)), (tuned, (201, 1))):
        key, order = new_key(), new_order()
        first, retry = [await pay(server, key, order) for _ in range(2)]
        assert (retry.status_code, len(ledger.charges(order))) == expected
    assert (retry.text, retry.headers["X-Fapi-Interaction-Id"]) == (first.text, tries[-1])
    assert refusal(await pay(tuned, key, new_order())) == (422, "key_reused")
