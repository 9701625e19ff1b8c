"""Django's cookie sessions."""

import pytest

from tests.stacks.clients import Shopper, is_replay, new_key, new_order, refusal


@pytest.fixture
async def shop(stage):
    return await stage.django()


@pytest.fixture
async def untuned(stage, shop):
    return await stage.proxy(shop)


@pytest.fixture
async def tuned(stage, shop):
    return await stage.proxy(shop, await stage.recipe("Cookie sessions"))


@pytest.fixture
async def ann(shop):
    return await Shopper().sign_in(shop, "ann")


@pytest.fixture
async def bob(shop):
    return await Shopper().sign_in(shop, "bob")


async def test_two_shoppers_each_lose_an_answer(shop, untuned, tuned, ann, bob, ledger, relay):
    async def payers(server, anns_key, bobs_key):
        order = new_order()  # the same body, so that only the scope tells them apart
        for shopper, name, key in ((ann, "ann", anns_key), (bob, "bob", bobs_key)):
            answer = await shopper.pay(await relay(server, lossy=True), key, order)
            assert answer.json()["payer"] == name
        return [charge["payer"] for charge in ledger.charges(order)]

    assert await payers(shop, new_key(), new_key()) == ["ann", "ann", "bob", "bob"]
    assert await payers(untuned, new_key(), new_key()) == ["ann", "bob"]
    assert await payers(tuned, new_key(), new_key()) == ["ann", "bob"]


async def test_two_shoppers_share_a_key_unless_their_requests_are_alike(tuned, ann, bob, ledger):
    for shopper, name in ((ann, "ann"), (bob, "bob")):
        assert (await shopper.pay(tuned, "cart-1", new_order())).json()["payer"] == name

    order = new_order()  # Bob's request now looks like Ann's own, from a new session.
    await ann.pay(tuned, "cart-3", order)
    assert refusal(await bob.pay(tuned, "cart-3", order)) == (409, "caller_changed")
    assert [charge["payer"] for charge in ledger.charges(order)] == ["ann"]


async def test_with_no_recipe_a_key_that_shoppers_may_share_is_refused(untuned, ann, bob, ledger):
    order = new_order()
    for shopper in (ann, bob):
        assert refusal(await shopper.pay(untuned, "cart-1", order)) == (401, "scope_missing")
    assert ledger.charges(order) == []


async def test_a_session_expires_before_the_payment(shop, untuned, tuned, ann, ledger, relay):
    async def pay_after_signing_in_again(server):
        key, order = new_key(), new_order()
        await ann.get(shop, "/expire")
        assert (await ann.pay(server, key, order)).headers["Location"] == "/login?next=/pay"
        await ann.sign_in(shop, "ann")
        answer = await ann.pay(await relay(server, lossy=True), key, order)
        return answer.status_code, len(ledger.charges(order))

    assert await pay_after_signing_in_again(shop) == (200, 2)
    assert await pay_after_signing_in_again(untuned) == (302, 0)
    assert await pay_after_signing_in_again(tuned) == (200, 1)


async def test_a_session_expires_after_the_payment(shop, untuned, tuned, ann, ledger):
    async def retry_in_a_new_session(server, key):
        order = new_order()
        await ann.pay(server, key, order)
        await ann.get(shop, "/expire")
        await ann.sign_in(shop, "ann")
        return await ann.pay(server, key, order), len(ledger.charges(order))

    assert (await retry_in_a_new_session(shop, new_key()))[1] == 2
    answer, charges = await retry_in_a_new_session(untuned, new_key())
    assert (is_replay(answer), charges) == (True, 1)
    for key in (new_key(), "cart-2"):
        answer, charges = await retry_in_a_new_session(tuned, key)
        assert (refusal(answer), charges) == ((409, "caller_changed"), 1)


async def test_a_shopper_who_learns_a_key_is_not_shown_its_receipt(tuned, ann, bob, ledger):
    key, order = new_key(), new_order()
    await ann.pay(tuned, key, order)
    assert refusal(await bob.pay(tuned, key, order)) == (409, "caller_changed")
    assert len(ledger.charges(order)) == 1
