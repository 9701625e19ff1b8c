"""graphql-core, whose errors come inside a 200."""

import pytest

from tests.stacks.clients import Bearer, is_replay, new_key, new_order, refusal

PAY = "mutation($order: String!, $key: ID) { pay(order: $order, key: $key) { %s } }"


@pytest.fixture
async def tuned(stage, api):
    return await stage.proxy(api, await stage.recipe("GraphQL"))


@pytest.fixture
async def ann(api):
    return await Bearer().sign_in(api, "ann")


@pytest.fixture
def pay_twice(ann, ledger):
    """Sends a mutation again because it had errors. Gives that answer and the number of charges."""

    async def pay_twice(server, mishap, first="id", second="id"):
        key, order = new_key(), new_order(mishap)

        async def send(fields):
            mutation = {"query": PAY % fields, "variables": {"order": order}}
            return await ann.post(server, "/graphql", key, json=mutation)

        failed = await send(first)
        assert (failed.status_code, "errors" in failed.json()) == (200, True)
        return await send(second), len(ledger.charges(order))

    return pay_twice


async def test_an_error_after_the_charge(api, untuned, tuned, pay_twice):
    assert (await pay_twice(api, "timeout"))[1] == 2
    answer, charges = await pay_twice(untuned, "timeout")
    assert (is_replay(answer), charges) == (True, 1)
    answer, charges = await pay_twice(tuned, "timeout")
    assert (refusal(answer), charges) == ((409, "outcome_unknown"), 1)


async def test_an_error_beside_the_charge(api, untuned, tuned, pay_twice):
    for server, expected in ((api, 2), (untuned, 1), (tuned, 1)):
        answer, charges = await pay_twice(server, "plain", "id receiptUrl", "id receiptUrl")
        assert answer.json()["data"]["pay"]["id"]
        assert charges == expected


async def test_the_recipe_lets_a_decline_or_a_bad_query_be_tried_again(untuned, tuned, pay_twice):
    answer, charges = await pay_twice(untuned, "declined")
    assert (is_replay(answer), charges) == (True, 0)
    for mishap, fields in (("declined", "id"), ("plain", "noSuchField")):
        answer, charges = await pay_twice(tuned, mishap, first=fields)
        assert (list(answer.json()), charges) == (["data"], 1)


async def test_the_key_may_be_a_variable_and_queries_need_none(api, tuned, ann, relay):
    for server, expected in ((api, 2), (tuned, 1)):
        order = new_order()
        mutation = {"query": PAY % "id", "variables": {"order": order, "key": new_key()}}
        await ann.post(await relay(server, lossy=True), "/graphql", json=mutation)
        query = {"query": f'{{ charges(order: "{order}") {{ id }} }}'}
        answer = await ann.post(server, "/graphql", json=query)
        assert len(answer.json()["data"]["charges"]) == expected
