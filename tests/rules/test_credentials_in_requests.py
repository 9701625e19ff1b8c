"""A credential in the query or the body is no part of what makes a retry the same request."""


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


async def test_a_record_keeps_this_check_after_its_credential_has_left_the_scope(start, backend):
    old = await start(routes=[{"path": "/payments", "scope": "query:api_key"}])
    assert (await old.pay("k", path="/payments?api_key=old")).status == 201
    new = await start(routes=[{"path": "/payments", "scope": "header:X-Account"}])
    retry = await new.pay("k", path="/payments?api_key=new", headers={"X-Account": "a"})
    assert (retry.code, len(backend.ledger)) == ("caller_changed", 1)
