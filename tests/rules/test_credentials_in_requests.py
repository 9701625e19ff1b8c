"""A credential in the query or the body is no part of what makes a retry the same request."""

import pytest

from tests.rules.support import key_scheme, rule


async def test_a_rotated_credential_in_the_query_or_the_body_is_not_charged_again(start, backend):
    routes = [
        {"path": "/query", "scope": ["query:api_key", "query:shop"]},
        {"path": "/body", "scope": ["body:auth.token", "body:shop"]},
    ]
    proxy = await start(routes=routes)

    async def in_query(secret, shop="a", amount=1):
        return await proxy.pay("k", {"amount": amount}, path=f"/query?api_key={secret}&shop={shop}")

    async def in_body(secret, shop="a", amount=1):
        body = {"auth": {"token": secret}, "shop": shop, "amount": amount}
        return await proxy.pay("k", body, path="/body")

    for pay in (in_query, in_body):
        first = await pay("old")
        assert (first.status, (await pay("new")).code) == (201, "caller_changed")
        assert (await pay("old")).body == first.body
        assert (await pay("old", amount=2)).code == "key_reused"
        for other in (await pay("second", amount=2), await pay("third", shop="b")):
            assert (other.status, other.replayed) == (201, False)
    assert len(backend.ledger) == 6


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ignore": ["at", "query:key"]}, ("at", "query:key", "token")),
        ({"compare": "bytes"}, ("query:key",)),
        ({"compare": "none"}, ()),
        ({"credentials_change": False}, ()),
    ],
)
def test_only_credentials_that_may_change_are_ignored(fields, expected):
    scope = "query:key body:token query:shop header:x-key query:mode_key"
    assert rule(key_scheme(scope, namespace="query:mode_key"), **fields).ignore == expected
