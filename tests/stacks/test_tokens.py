"""FastAPI under uvicorn, with a key set and tokens that expire."""

import pytest
import requests

from tests.rig import eventually
from tests.stacks.clients import Bearer, is_replay, new_key, new_order, refusal


@pytest.fixture
async def tuned(stage, api):
    return await stage.proxy(api, await stage.recipe("JWT"))


async def test_urllib3_retries_a_lost_answer(api, untuned, tuned, ledger, relay):
    ann = await Bearer().sign_in(api, "ann")
    for server, charges in ((api, 2), (untuned, 1), (tuned, 1)):
        order = new_order()
        answer = await ann.pay(await relay(server, lossy=True), new_key(), order)
        assert answer.json() == ledger.charges(order)[-1]
        assert len(ledger.charges(order)) == charges


async def test_a_library_repeats_the_header_in_a_retry(api, untuned, tuned, ledger):
    ann = await Bearer().sign_in(api, "ann")
    for server, charges in ((api, 2), (untuned, 1), (tuned, 1)):
        key, order = new_key(), new_order()
        for spelling in (key, f"{key}, {key}"):
            assert (await ann.pay(server, spelling, order)).status_code == 201
        assert len(ledger.charges(order)) == charges


async def test_a_token_is_refreshed_between_tries(api, untuned, tuned, ledger, relay):
    async def retry(server):
        ann, key, order = await Bearer(retries=0).sign_in(api, "ann"), new_key(), new_order()
        with pytest.raises(requests.ConnectionError):
            await ann.pay(await relay(server, lossy=True), key, order)
        await ann.sign_in(api, "ann")
        return await ann.pay(server, key, order), ledger.charges(order)

    assert len((await retry(api))[1]) == 2
    answer, charges = await retry(untuned)
    assert (refusal(answer), len(charges)) == ((409, "caller_changed"), 1)
    answer, charges = await retry(tuned)
    assert [answer.json()] == charges


async def test_a_token_that_has_run_out_does_not_use_up_the_key(api, untuned, tuned, ledger):
    for proxy in (untuned, tuned):
        ann, key, order = await Bearer().sign_in(api, "ann", lasts_s=-60), new_key(), new_order()
        assert (await ann.pay(proxy, key, order)).status_code == 401
        await ann.sign_in(api, "ann")
        assert [(await ann.pay(proxy, key, order)).json()] == ledger.charges(order)


async def test_a_token_that_runs_out_gets_no_more_replays(api, tuned, ledger):
    async def is_refused():
        return not is_replay(await ann.pay(tuned, key, order))

    ann, key, order = await Bearer().sign_in(api, "ann"), new_key(), new_order()
    assert (await ann.pay(tuned, key, order)).status_code == 201
    await ann.sign_in(api, "ann", lasts_s=1)
    await eventually(is_refused)
    assert refusal(await ann.pay(tuned, key, order)) == (401, "token_invalid")
    await ann.sign_in(api, "ann")
    assert is_replay(await ann.pay(tuned, key, order))
    assert len(ledger.charges(order)) == 1


async def test_no_caller_is_shown_anothers_answer(api, untuned, tuned):
    ann, bob = await Bearer().sign_in(api, "ann"), await Bearer().sign_in(api, "bob")
    for proxy in (untuned, tuned):
        key, order = new_key(), new_order()
        assert (await ann.pay(proxy, key, order)).json()["payer"] == "ann"
        assert refusal(await bob.pay(proxy, key, order)) == (409, "caller_changed")
        assert (await ann.pay(proxy, "cart-1", order)).json()["payer"] == "ann"
        assert (await bob.pay(proxy, "cart-1", order)).json()["payer"] == "bob"
