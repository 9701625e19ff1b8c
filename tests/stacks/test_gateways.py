"""Gateways that retry by themselves: a real nginx, and a stand-in for Envoy."""

import asyncio
import contextlib

import pytest
import requests

from proxy.config import load
from tests import rig
from tests.stacks import recipes
from tests.stacks.clients import Bearer, new_key, new_order, refusal
from tests.stacks.stage import has_a_waiter


@pytest.fixture
async def ann(api):
    return await Bearer(retries=0).sign_in(api, "ann")


async def nginx(stage, first, second):
    swap = {"10.0.0.1:8080": f"127.0.0.1:{first.port}", "10.0.0.2:8080": f"127.0.0.1:{second.port}"}
    return await stage.nginx(recipes.block("nginx in front", "nginx", swap=swap))


async def through_nginx(stage, caller, first, second, key, order):
    return await caller.pay(await nginx(stage, first, second), key, order)


async def through_envoy(stage, caller, first, second, key, order):
    """`reset` and `connect-failure` send the same request again if no answer has begun."""
    policy = recipes.fields("Envoy in front")["route"]["retry_policy"]
    assert set(policy["retry_on"].split(",")) == {"reset", "connect-failure"}
    headers = {"X-Request-Id": new_key(), "X-Forwarded-Proto": "https"}
    for host in [first] + [second] * policy["num_retries"]:
        with contextlib.suppress(requests.ConnectionError):
            return await caller.pay(host, key, order, headers=headers)
    raise AssertionError("no try was answered")


each_gateway = pytest.mark.parametrize("through", [through_nginx, through_envoy])


@each_gateway
async def test_a_gateway_retries_a_lost_answer(stage, api, untuned, ann, relay, through):
    for server, expected in ((api, 2), (untuned, 1)):
        order, lossy = new_order(), await relay(server, lossy=True)
        answer = await through(stage, ann, lossy, server, new_key(), order)
        assert answer.json() == stage.ledger.charges(order)[-1]
        assert len(stage.ledger.charges(order)) == expected


@each_gateway
async def test_it_retries_a_running_payment(stage, api, untuned, ann, relay, through):
    async def cut_off(server):
        async def retry_has_arrived():
            return paying.done() or (server is untuned and await has_a_waiter(untuned))

        order, link = new_order("held"), await relay(server)
        paying = asyncio.create_task(through(stage, ann, link, server, new_key(), order))
        await rig.eventually(lambda: stage.ledger.charges(order))
        await link.drop_connections()
        await rig.eventually(retry_has_arrived)
        stage.ledger.release(order)
        return await paying, stage.ledger.charges(order)

    assert len((await cut_off(api))[1]) == 2
    answer, charges = await cut_off(await stage.proxy(api, {"defaults": {"wait": "0s"}}))
    assert (refusal(answer), len(charges)) == ((409, "in_progress"), 1)
    answer, charges = await cut_off(untuned)
    assert [answer.json()] == charges


async def test_nginx_gives_each_try_a_request_id_unless_it_has_one(stage, api, untuned, ann):
    async def request_ids(server, **headers):
        front, key, order = await nginx(stage, server, server), new_key(), new_order()
        for _ in range(2):
            assert (await ann.pay(front, key, order, headers=headers)).status_code == 201
        return [charge["request_id"] for charge in stage.ledger.charges(order)]

    assert len(set(await request_ids(api))) == 2
    assert [len(each) for each in await request_ids(untuned)] == [32]
    assert await request_ids(untuned, **{"X-Request-Id": "mine"}) == ["mine"]


async def test_nginx_also_resends_a_post_with_no_key(stage, untuned, ann, relay):
    order = new_order()
    await through_nginx(stage, ann, await relay(untuned, lossy=True), untuned, None, order)
    assert len(stage.ledger.charges(order)) == 2  # the limit that the recipe states


async def test_nginx_behind_says_whether_it_connected(stage, api, ann, ledger, relay):
    link = await relay(api)
    swap = {"http://10.0.0.1:9000": link.url}
    behind = await stage.nginx(recipes.block("nginx behind", "nginx", swap=swap))
    tuned = await stage.proxy(behind, await stage.recipe("nginx behind"))
    for server, expected in ((await stage.proxy(behind), (409, 0)), (tuned, (201, 1))):
        key, order = new_key(), new_order()
        await link.cut()
        assert (await ann.pay(server, key, order)).status_code == 502
        await link.mend()
        retry = await ann.pay(server, key, order)
        assert (retry.status_code, len(ledger.charges(order))) == expected

    key, order = new_key(), new_order()
    link.lose_answer(b"POST /")
    assert (await ann.pay(tuned, key, order)).status_code == 502
    assert refusal(await ann.pay(tuned, key, order)) == (409, "outcome_unknown")
    assert len(ledger.charges(order)) == 1


async def test_envoy_outwaits_the_proxy(untuned):
    rule = load(untuned.config_path).rules[0]
    timeout_s = float(recipes.fields("Envoy in front")["route"]["timeout"].removesuffix("s"))
    assert timeout_s > rule.wait + rule.timeout


async def test_the_503s_of_envoy_behind(start, backend):
    async def retry_after(text):
        key = new_key()
        backend.script(rig.answer(503, text))
        assert (await proxy.pay(key)).status == 503
        return await proxy.pay(key)

    reset = b"upstream connect error or disconnect/reset before headers. reset reason: connection termination"  # noqa: E501
    proxy = await start(defaults={"doubt_statuses": [503]})
    assert (await retry_after(reset)).code == "outcome_unknown"
    assert (await retry_after(b"no healthy upstream")).code == "outcome_unknown"

    await proxy.reconfigure(defaults={"doubt_statuses": None})
    assert (await retry_after(reset)).code == "outcome_unknown"
    assert (await retry_after(b"no healthy upstream")).status == 201
