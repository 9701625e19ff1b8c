"""Roles, and single sign-on."""

import pytest

from proxy.config.errors import ConfigError
from tests import rig
from tests.admin.desk import WHY
from tests.admin.test_access import BOB, endpoints
from tests.rules import issuer

HEADER = "X-Forwarded-Access-Token"
JSON = {"Content-Type": "application/json"}


def sign_on(keys):
    fields = {"audience": "console", "name": "email", "decide": {"groups": ["oncall", "leads"]}}
    return keys | fields | {"from": f"header:{HEADER}"}


def person(**claims):
    return issuer.token(**{"aud": "console", "email": "ana@shop.example"} | claims)


async def test_a_reader_sees_everything_and_decides_nothing(desk):
    desk.reload(admin={"tokens": {"support": {"token": BOB, "role": "read"}}})
    record = await desk.put("key")
    before = await desk.snapshot()
    for method, target, body in endpoints(record):
        reply = await desk.api(method, target, body, token=BOB)
        assert reply.status == (403 if method == "POST" else 200)
    assert (await desk.api("GET", "/api/overview", token=BOB)).json["role"] == "read"
    assert await desk.snapshot() == before


async def test_a_verified_token_reads_and_with_its_claim_decides(desk, backend):
    async def ask(token, target="/api/overview", body=None, headers=JSON):
        given = [(HEADER, token), *headers.items()]
        return await desk.api("POST" if body else "GET", target, body, token=None, headers=given)

    backend.default = rig.answer(200, issuer.jwks("one"))
    desk.reload(admin={"jwt": sign_on({"jwks_url": f"{backend.url}/keys"})})
    assert (await desk.call("GET", "/", token=None)).status == 200
    for groups, role in [
        (["shop", "oncall"], "decide"),
        ("leads", "decide"),
        ("not-oncall", "read"),
        ({"oncall": True}, "read"),
        (None, "read"),
    ]:
        shown = (await ask(person(groups=groups))).json
        assert (shown["operator"], shown["role"]) == ("ana@shop.example", role)
    for bad in ({"aud": "shop"}, {"exp": 1}, {"signer": "two"}, {"email": None}, {"email": "a\0"}):
        assert (await ask(person(**bad))).status == 401, bad
    assert (await ask(None)).status == 401
    assert (await ask(person(email=" Probe"))).status == 403

    release, oncall = f"/api/records/{await desk.put('key')}/release", person(groups=["oncall"])
    assert (await ask(person(), release, WHY)).status == 403
    for headers in (
        {"Content-Type": "text/plain"},
        {"Content-Type": "application/x-www-form-urlencoded"},
        JSON | {"Sec-Fetch-Site": "cross-site"},
        JSON | {"Sec-Fetch-Site": "same-site"},
        JSON | {"Origin": "https://other.example"},
        JSON | {"Origin": "null"},
    ):
        assert (await ask(oncall, release, WHY, headers)).status == 403, headers
    assert (await ask(oncall, release, WHY, JSON | {"Origin": desk.url})).status == 200
    [entry] = (await ask(oncall, "/api/audit")).json["entries"]
    assert entry["actor"] == "ana@shop.example"

    backend.default = rig.answer(500, b"")
    keyless = sign_on({"jwks_url": f"{backend.url}/other"})
    desk.reload(admin={"jwt": keyless, "tokens": {"bob": BOB}})
    assert (await ask(oncall)).code == "authorizer_unavailable"
    assert (await desk.api("GET", "/api/overview", token=BOB)).status == 200


async def test_a_section_that_would_let_the_wrong_people_in_is_refused(desk):
    for admin, complaint in [
        ({"jwt": {"jwks_url": "https://id.example/keys"}}, "admin.jwt: expected an audience"),
        ({"tokens": {"a": {"token": BOB, "role": "raed"}}}, "did you mean read"),
        ({"tokens": {"a": {"token": BOB, "rol": "read"}}}, "admin.tokens.a.rol"),
        ({"tokens": {"a": BOB, "b": {"token": BOB, "role": "read"}}}, "a different token"),
        ({"tokens": {"probe": {"token": BOB}}}, "which the audit uses"),
        ({"tokens": {"a": "short"}}, "admin.tokens.a: expected a token"),
    ]:
        with pytest.raises(ConfigError, match=complaint) as raised:
            desk.reload(admin=admin)
        assert BOB not in str(raised.value)
