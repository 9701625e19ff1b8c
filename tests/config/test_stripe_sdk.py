"""Stripe's own SDK loses an answer from localstripe, which does not deduplicate, and retries."""

import asyncio
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import stripe
from ruamel.yaml import YAML

from tests.rig import Link, sql

# localstripe's own command listens on every interface and saves its state in a shared file.
LOCALSTRIPE = """
import socket, sys
from aiohttp import web
from localstripe import resources, server
resources.Store.dump_to_disk = lambda self: None
web.run_app(server.app, sock=socket.socket(fileno=int(sys.argv[1])), print=None)
"""
CARD = {"number": "4242424242424242", "exp_month": 12, "exp_year": 2045, "cvc": "123"}
CHARGE = b"POST /v1/charges"


@pytest.fixture(scope="module")
def localstripe():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", LOCALSTRIPE, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        address = listener.getsockname()
    with server:
        yield address
        server.kill()


def sdk(url):
    return stripe.StripeClient("sk_test_1", base_addresses={"api": url}, max_network_retries=2).v1


class Customer:
    def __init__(self, localstripe):
        self.url = "http://{}:{}".format(*localstripe)
        self._direct = sdk(self.url)
        token = self._direct.tokens.create({"card": CARD})
        self._id = self._direct.customers.create({"source": token.id}).id

    async def charge_through(self, url, amount=1999, **options):
        order = {"amount": amount, "currency": "eur", "customer": self._id}
        return await asyncio.to_thread(sdk(url).charges.create, order, options)

    def intend_to_pay(self):
        method = self._direct.payment_methods.create({"type": "card", "card": CARD})
        self._direct.payment_methods.attach(method.id, {"customer": self._id})
        order = {"amount": 1999, "currency": "eur", "customer": self._id}
        return self._direct.payment_intents.create(order | {"payment_method": method.id}).id

    @property
    def charges(self):
        return [charge.id for charge in self._direct.charges.list({"customer": self._id}).data]


@pytest.fixture
def customer(localstripe):
    return Customer(localstripe)


async def test_without_the_proxy_the_customer_pays_twice(localstripe, customer):
    async with Link(localstripe) as network:
        network.lose_answer(CHARGE)
        await customer.charge_through(network.url)
    assert len(customer.charges) == 2


async def test_with_the_proxy_the_customer_pays_once(start, customer):
    proxy = await start(preset="stripe", upstream={"url": customer.url})
    async with Link(("127.0.0.1", proxy.port)) as network:
        network.lose_answer(CHARGE)
        charge = await customer.charge_through(network.url, idempotency_key="order-1")
    assert charge.last_response.headers["Idempotent-Replayed"] == "true"
    with pytest.raises(stripe.IdempotencyError):
        await customer.charge_through(proxy.url, amount=5, idempotency_key="order-1")
    assert customer.charges == [charge.id]


async def test_an_answer_lost_behind_the_proxy_is_an_error_and_one_charge(
    start, localstripe, customer
):
    async with Link(localstripe) as network:
        proxy = await start(preset="stripe", upstream={"url": network.url})
        network.lose_answer(CHARGE)
        with pytest.raises(stripe.APIError) as raised:
            await customer.charge_through(proxy.url)
    assert raised.value.json_body["code"] == "outcome_unknown"
    assert await proxy.metric("idempotency_requests_total", outcome="outcome_unknown") == 1
    assert len(customer.charges) == 1


async def test_the_documented_probe_settles_a_confirmation(
    start, localstripe, customer, database_url
):
    page = (Path(__file__).parents[2] / "docs/presets.md").read_text("utf-8")
    recipe = YAML(typ="safe").load(re.search(r"## stripe.*?```yaml(.*?)```", page, re.DOTALL)[1])
    paid, unpaid = customer.intend_to_pay(), customer.intend_to_pay()
    async with Link(localstripe) as network:
        proxy = await start(upstream={"url": network.url}, **recipe)

        def confirm(intent):
            confirm = sdk(proxy.url).payment_intents.confirm
            return asyncio.to_thread(confirm, intent, {}, {"idempotency_key": intent})

        network.lose_answer(b"/confirm")
        found = await confirm(paid)
        assert (found.id, found.status) == (paid, "succeeded")
        assert found.last_response.headers["Idempotent-Replayed"] == "true"
        assert len(customer.charges) == 1

        trap = network.hold(b"/confirm")
        lost = asyncio.ensure_future(confirm(unpaid))
        await trap.sprung()
        await network.cut()
        await network.mend()
        with pytest.raises(stripe.APIError) as raised:
            await lost
        assert raised.value.json_body["code"] == "outcome_unknown"
        long_ago = "deadline_at = now() - interval '1h', probed_at = NULL"
        await sql(database_url, f"UPDATE idempotency_records SET {long_ago}")
        assert (await confirm(unpaid)).status == "succeeded"
    assert [line["action"] for line in proxy.logged("probe settled")] == ["complete", "release"]
    assert len(customer.charges) == 2
