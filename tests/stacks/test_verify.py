"""The `verify` command on each stack, with its recipe. Its counts must be the ledger's."""

import json
from collections import Counter

import pytest

from tests import rig
from tests.stacks.clients import Bearer, Shopper, new_order


@pytest.fixture
def verify(ledger, tmp_path):
    """In the sample, ORDER is new for each payment. Gives each guarded case's last reply."""

    async def verify(backend, recipe, sample, other_credential=None, *, takes_any_key=True):
        order, rules = new_order(), {"upstream": {"url": backend.url}, **recipe}
        (config := tmp_path / "proxy.yaml").write_text(json.dumps(rules))
        (request := tmp_path / "pay.http").write_text(sample.replace("ORDER", order + "-{{key}}"))
        options = ["--config", config, "--request", request, "--yes", "--json"]
        options += ["--other-credential", other_credential] if other_credential else []
        result = await rig.run("verify", *options, timeout=120)
        assert result.returncode == 0, result.stderr

        cases = json.loads(result.stdout)["cases"]
        orders = Counter(each["order"] for each in ledger.entries() if order in each["order"])
        stored = [case["stored"] for case in cases]
        assert list(orders.values()) == [count for count in stored if count]
        with_credential = [1] * (1 + takes_any_key) if other_credential else []
        assert stored == [2, 8, 1, 1, int(takes_any_key), *with_credential, 1]
        return {case["name"]: case["replies"][-1] for case in cases if case["through"] == "rules"}

    return verify


async def test_a_django_form_under_gunicorn(stage, verify):
    shop = await stage.django()
    ann, again = [await Shopper().sign_in(shop, "ann") for _ in range(2)]
    csrf = ann.session.cookies["csrftoken"]
    sample = (
        f"POST /checkout\nCookie: {ann.cookies}\n"
        "Content-Type: application/x-www-form-urlencoded\n\n"
        f"csrfmiddlewaretoken={csrf}\n&idempotency_key={{{{key}}}}\n&order=ORDER\n&amount=5\n"
    )
    new_session = f"Cookie: csrftoken={csrf}; sessionid={again.session.cookies['sessionid']}"
    recipe = await stage.recipe("Forms")  # The form itself refuses a key that is no UUID.
    replies = await verify(shop, recipe, sample, new_session, takes_any_key=False)
    assert replies["lost_answer"] == "302 replayed"
    assert replies["new_credential"] == "409 caller_changed"


async def test_fastapi_under_uvicorn_with_a_refreshed_token(stage, verify):
    api = await stage.fastapi()
    first, second = [(await Bearer().sign_in(api, "ann")).token for _ in range(2)]
    sample = (
        f"POST /payments\nAuthorization: Bearer {first}\nIdempotency-Key: {{{{key}}}}\n"
        'Content-Type: application/json\n\n{"order": "ORDER"}'
    )
    replies = await verify(
        api, await stage.recipe("JWT"), sample, f"Authorization: Bearer {second}"
    )
    assert replies["lost_answer"] == replies["new_credential"] == "201 replayed"


async def test_nginx_with_no_recipe(stage, verify):
    sample = (
        "POST /v1/charges\nIdempotency-Key: {{key}}\n"
        "Content-Type: application/x-www-form-urlencoded\n\ndescription=ORDER"
    )
    replies = await verify(await stage.nginx_before_django(), {}, sample)
    assert replies["broken_connection"] == "409 outcome_unknown"


async def test_graphql_with_the_key_in_a_variable(stage, verify):
    api = await stage.fastapi()
    mutation = {
        "query": "mutation($order: String!, $key: ID) { pay(order: $order, key: $key) { id } }",
        "variables": {"order": "ORDER", "key": "{{key}}"},
    }
    sample = (
        f"POST /graphql\nAuthorization: Bearer {(await Bearer().sign_in(api, 'ann')).token}\n"
        f"Content-Type: application/json\n\n{json.dumps(mutation)}"
    )
    replies = await verify(api, await stage.recipe("GraphQL"), sample)
    assert replies["lost_answer"] == "200 replayed"
