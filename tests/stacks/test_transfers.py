"""A transfer that is accepted with 202, and fails later."""

from tests import rig
from tests.stacks.clients import Client, is_replay, new_key, new_order, refusal


async def send(server, key, order):
    return await Client(retries=0).post(server, "/transfers", key, json={"order": order})


async def test_a_transfer_that_failed_is_tried_again_with_a_new_key(untuned, ledger):
    key, order = new_key(), new_order()
    accepted = await send(untuned, key, order)
    ledger.charge(f"returned-{accepted.json()['id']}", "bank")
    retry = await send(untuned, key, order)
    assert (retry.status_code, retry.json()["status"], is_replay(retry)) == (202, "pending", True)
    assert (await send(untuned, new_key(), order)).json()["id"] == ledger.charges(order)[1]["id"]


async def test_a_probe_finds_a_transfer_whose_202_was_lost(stage, api, ledger):
    async def lose_the_202(server):
        key, order = new_key(), new_order("timeout")
        assert (await send(server, key, order)).status_code == 500
        return key, order

    async def accepted():
        retry = await send(tuned, key, order)
        return retry.status_code == 202 and retry.json()

    recipe = await stage.recipe("Accepted now, failed later")
    [route] = recipe["routes"]
    without_outcomes = route | {"probe": route["probe"] | {"outcomes": []}}
    control = await stage.proxy(api, {"routes": [without_outcomes]})
    key, order = await lose_the_202(control)
    assert refusal(await send(control, key, order)) == (409, "outcome_unknown")

    tuned = await stage.proxy(api, recipe)
    key, order = await lose_the_202(tuned)
    transfer = await rig.eventually(accepted)
    assert [charge | {"status": "pending"} for charge in ledger.charges(order)] == [transfer]
