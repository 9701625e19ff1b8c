"""Who is calling, by the word of the backend or of a token's issuer."""

import asyncio

from tests.rig import Gate, answer, half_answer, reset, sql
from tests.rules.issuer import jwks, token

RULES = {"authorize": {"path": "/whoami"}, "scope": "auth:X-Account-Id"}
STORED = "SELECT * FROM idempotency_records ORDER BY id"


def accounts_at(backend, **accounts):
    """Serves /whoami from the returned map of token to account."""

    async def whoami(exchange):
        if account := accounts.get((exchange.header("Authorization") or "").partition(" ")[2]):
            exchange.answer(200, b"", {"X-Account-Id": account})
        else:
            exchange.answer(401, {"error": "who?"}, {"WWW-Authenticate": "Bearer"})

    backend.on("/whoami", whoami)
    return accounts


async def test_the_account_owns_the_key_whatever_its_token(start, backend):
    proxy = await start(defaults=RULES)
    accounts = accounts_at(backend, old="a", new="a", stranger="b")
    first = await proxy.pay("key", caller="old", headers={"Cookie": "session=1"})
    asked, _ = backend.ledger
    assert (asked.method, asked.target, asked.body) == ("GET", "/whoami", b"")
    assert (asked.header("Authorization"), asked.header("Cookie")) == ("Bearer old", "session=1")

    del accounts["old"]
    revoked = await proxy.pay("key", caller="old")
    assert (revoked.status, revoked.json) == (401, {"error": "who?"})
    assert revoked.header("WWW-Authenticate") == "Bearer"
    assert await proxy.metric("idempotency_requests_total", outcome="unauthorized") == 1

    refreshed = await proxy.pay("key", caller="new")
    assert (refreshed.replayed, refreshed.body) == (True, first.body)

    # Naming an account in the request counts for nothing.
    stranger = await proxy.pay("key", caller="stranger", headers={"X-Account-Id": "a"})
    assert (stranger.status, stranger.replayed) == (201, False)
    assert len(backend.received("key")) == 2

    gate = Gate()
    backend.script(gate)
    running = asyncio.create_task(proxy.pay("open", caller="new"))
    await gate.reached()
    assert (await proxy.pay("open", caller="old")).status == 401  # A 409 would reveal the key.
    gate.open()
    assert (await running).status == 201


async def test_a_failing_authorizer_claims_frees_and_reveals_nothing(start, backend, database_url):
    proxy = await start(defaults={**RULES, "remember": {"shop": "auth:X-Account-Id"}})
    accounts_at(backend, shop="a")
    await proxy.pay("paid")
    backend.script(reset)
    await proxy.pay("doubtful")
    [record] = (await proxy.api("GET", "/api/records?key=doubtful")).json["records"]
    assert record["remembered"] == {"shop": "a"}
    stored = await sql(database_url, STORED)

    named = {"X-Account-Id": "a"}
    for failure in (
        answer(500, b"", named),
        answer(302, b"", {**named, "Location": "/elsewhere"}),
        answer(200),
        answer(200, b"", {"X-Account-Id": ""}),
        half_answer,
        reset,
    ):
        backend.on("/whoami", failure)
        for key in ("paid", "doubtful", "new"):
            reply = await proxy.pay(key, headers=named)
            assert (reply.status, reply.code) == (503, "authorizer_unavailable")
    assert len(backend.received()) == 2
    assert {exchange.path for exchange in backend.ledger} == {"/whoami", "/payments"}

    await backend.stop()
    assert (await proxy.pay("paid")).code == "authorizer_unavailable"
    await backend.start()

    await proxy.reconfigure(defaults={"timeout": "200ms"})
    backend.on("/whoami", Gate())
    assert (await proxy.pay("paid")).code == "authorizer_unavailable"
    assert await sql(database_url, STORED) == stored


async def test_a_token_and_a_json_answer_name_the_caller(start, backend, database_url, tmp_path):
    file, org = tmp_path / "keys.json", "https://shop.example/org"
    file.write_bytes(jwks("one"))
    rules = {
        "jwt": {"jwks_file": str(file)},
        "authorize": {"path": "/me"},
        "scope": ["jwt:sub", "auth_body:user.id"],
        "namespace": f"jwt:{org}.id",
        "remember": {"mail": "jwt:email", "plan": "auth_body:plan"},
    }
    proxy, sent = await start(defaults=rules), []
    backend.on("/me", answer(200, {"user": {"id": 7}}))

    async def pay(signer="one", key="key", **claims):
        sent.append(token(signer, **{org: {"id": 1}, **claims}))
        return await proxy.pay(key, caller=sent[-1])

    first = await pay(email="a@shop.example")
    assert (await pay(jti="refreshed")).body == first.body
    for other in ({"sub": "b"}, {org: {"id": 2}}):
        assert (await pay(**other)).body != first.body
    records = (await proxy.api("GET", "/api/records?key=key")).json["records"]
    assert {"mail": "a@shop.example"} in [record["remembered"] for record in records]

    asked, stored = len(backend.ledger), await sql(database_url, STORED)
    for bad in ({"exp": 1}, {"sub": None}, {"sub": ["a"]}, {org: None}, {"signer": "two"}):
        refusal = await pay(**bad)
        assert (refusal.status, refusal.code) == (401, "token_invalid")
        assert "invalid_token" in refusal.header("WWW-Authenticate")
    assert len(backend.ledger) == asked  # not even `authorize`

    for unusable in ({"user": {}}, {"user": {"id": [7]}}, b"<html>"):
        backend.on("/me", answer(200, unusable))
        assert (await pay()).code == "authorizer_unavailable"
    assert await sql(database_url, STORED) == stored

    backend.on("/me", answer(200, {"user": {"id": 7}}))
    file.write_bytes(jwks("two"))
    await proxy.reconfigure()
    assert (await proxy.pay("key", caller=sent[0])).code == "token_invalid"
    assert (await pay("two")).body == first.body
    assert not any(each.split(".")[2] in f"{proxy.log}{stored}" for each in sent)
