"""got and axios-retry pay a Fastify service, with a real HAProxy on each side of the proxy.

    client ──> HAProxy ──> proxy ──> HAProxy ──> Fastify

/payments has the default rules. /control/payments has the features under test turned off.
"""

import asyncio
import contextlib

import pytest

from tests import rig
from tests.stacks.clients import Client, is_replay, new_key, new_order, node_pay

LIBRARIES = ("got", "axios-retry")
CONTROL = {
    "path": "/control/payments",
    "wait": "0s",
    "outcomes": [{"status": 402, "then": "free"}, {"status": 503, "then": "doubt"}],
}
GIVES_UP_AT_409 = {" 409,": ""}  # as both libraries do unless they are told otherwise


class Stack:
    async def start(self, stage):
        self.service = await stage.fastify(rig.free_port())
        self.back, self.back_api = await stage.haproxy(self.service)
        self.proxy = await stage.proxy(self.back, {"routes": [{"path": "/payments"}, CONTROL]})
        self.front, self.front_api = await stage.haproxy(self.proxy)


@pytest.fixture(scope="module")
def stack(stage):
    stack = Stack()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(stack.start(stage))
    return stack


class Payment:
    """A client process that has started to pay for a new order."""

    def __init__(self, ledger, library, url, mishap="plain", swap=None):
        self.key, self.order, self._ledger = new_key(), new_order(mishap), ledger
        self.task = asyncio.create_task(node_pay(library, url, self.key, self.order, swap=swap))

    @property
    def charges(self):
        return self._ledger.charges(self.order)

    async def result(self):
        """The status, the error's code or else whether the first charge is shown, and the count."""
        status, body = await self.task
        return status, body.get("code") or body["id"] == self.charges[0]["id"], len(self.charges)


async def results(payments):
    return {await payment.result() for payment in payments}


def pay_both_routes(stack, ledger, mishap="plain", swap=None):
    swap = GIVES_UP_AT_409 | (swap or {})
    return [
        [Payment(ledger, library, stack.front.url + path, mishap, swap) for library in LIBRARIES]
        for path in ("/payments", CONTROL["path"])
    ]


async def have_met(proxy, status, payments):
    await rig.eventually(lambda: all(proxy.logged(key=p.key, status=status) for p in payments))


async def tell_haproxy(api_port, command):
    reader, writer = await asyncio.open_connection("127.0.0.1", api_port)
    with contextlib.closing(writer):
        writer.write(f"{command}\n".encode())
        return (await reader.read()).decode().strip()


@contextlib.asynccontextmanager
async def no_server(api_port):
    assert await tell_haproxy(api_port, "set server payments/one state maint") == ""
    try:
        yield
    finally:
        await tell_haproxy(api_port, "set server payments/one state ready")


async def test_a_challenge_whose_response_is_lost_creates_one_payment(stack, ledger, relay):
    async def pay(path):
        links = {library: await relay(stack.front, lossy=True) for library in LIBRARIES}
        return await results(
            [Payment(ledger, name, link.url + path, "challenged") for name, link in links.items()]
        )

    guarded, control = await asyncio.gather(pay("/payments"), pay(CONTROL["path"]))
    assert control == {(402, False, 2)}
    assert guarded == {(402, True, 1)}


async def test_a_challenge_in_other_words_needs_its_recipe(stage, stack, ledger):
    async def pay_twice(server, mishap):
        key, order = new_key(), new_order(mishap)
        for _ in range(2):
            response = await Client().post(server, "/payments", key, json={"order": order})
        return response.status_code, is_replay(response), len(ledger.charges(order))

    tuned = await stage.proxy(stack.back, await stage.recipe("3-D Secure"))
    assert await pay_twice(stack.proxy, "coded") == (402, False, 2)
    assert await pay_twice(tuned, "coded") == (402, True, 1)
    assert await pay_twice(tuned, "declined") == (402, False, 0)


async def test_a_client_that_times_out_gets_its_slow_payment(stack, ledger):
    guarded, control = pay_both_routes(stack, ledger, "held", {"45_000": "1_000"})
    assert await results(control) == {(409, "in_progress", 1)}
    await rig.eventually(lambda: all(payment.charges for payment in guarded))
    for payment in guarded + control:
        ledger.release(payment.order)
    assert await results(guarded) == {(201, True, 1)}


async def test_haproxy_behind_has_no_server_for_a_while(stack, ledger):
    async with no_server(stack.back_api):
        guarded, control = pay_both_routes(stack, ledger)
        await have_met(stack.proxy, 503, guarded + control)
    assert await results(control) == {(409, "outcome_unknown", 0)}
    assert await results(guarded) == {(201, True, 1)}


async def test_haproxy_in_front_has_no_server_for_a_while(stack, ledger, relay):
    links = {library: await relay(stack.front) for library in LIBRARIES}
    retries = [link.hold(b"POST /", skip=1) for link in links.values()]
    async with no_server(stack.front_api):
        payments = [Payment(ledger, name, f"{link.url}/payments") for name, link in links.items()]
        for retry in retries:
            await retry.sprung()
    for retry in retries:
        await retry.deliver()
    assert await results(payments) == {(201, True, 1)}


async def test_fastify_restarts_gracefully(stage, stack, ledger):
    async def is_closing():
        return (await rig.request(stack.service.port, "GET", "/health")).status == 503

    running = Payment(ledger, "got", f"{stack.front.url}/payments", "held")
    await rig.eventually(lambda: running.charges)
    stack.service.process.terminate()
    await rig.eventually(is_closing)
    guarded, control = pay_both_routes(stack, ledger)
    await have_met(stack.proxy, 503, guarded + control)

    async with no_server(stack.back_api):  # as a deployment takes a server out before it ends
        ledger.release(running.order)
        assert await running.result() == (201, True, 1)
        await rig.eventually(lambda: stack.service.process.poll() is not None)
        stack.service = await stage.fastify(stack.service.port)
    assert await results(control) == {(409, "outcome_unknown", 0)}
    assert await results(guarded) == {(201, True, 1)}
