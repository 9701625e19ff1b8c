"""No second charge under a new credential, and no stored response for another caller."""

import asyncio
import base64
import json
import uuid

import jwt
import pytest

from tests.rig import Gate, answer, eventually, reset, sql
from tests.rig.production import new_key

CHANGED = "caller_changed"
SECRET = "s" * 32


def token(**claims):
    return jwt.encode(claims, SECRET)


def basic(user):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:".encode()).decode()}


async def test_the_same_request_under_a_new_credential_is_not_forwarded(proxy, backend):
    first = await proxy.pay("order-1", caller="old")
    assert (await proxy.pay("order-1", caller="new")).code == CHANGED
    assert (await proxy.pay("order-1", caller=None, headers={"X-API-Key": "k"})).status == 401
    assert (await proxy.pay("order-1", caller="old")).body == first.body
    assert (await proxy.pay("order-1", {"amount": 7}, caller="another")).status == 201
    assert "credentials_change: false" in proxy.logged("another caller")[0]["cure"]

    backend.script(reset, answer(401))
    for key, status in (("lost", 409), ("refused", 201)):
        await proxy.pay(key, caller="old")
        assert (await proxy.pay(key, caller="new")).status == status
    assert len(backend.ledger) == 5


async def test_accounts_that_can_be_told_apart_may_send_the_very_same_request(start):
    routes = {
        "/default": {},
        "/account": {"scope": ["header:Authorization", "header:X-Account"]},
        "/namespace": {"namespace": "header:X-Shop-Key"},
        "/cookie": {"scope": "cookie:sid"},
        "/x-auth": {"scope": ["header:X-Auth", "header:X-Auth-User"]},
        "/declared": {"credentials_change": False},
        "/uncompared": {"compare": "none"},
        "/never-unique": {"unique_keys": "never"},
    }
    proxy = await start(routes=[{"path": path, **rule} for path, rule in routes.items()])

    def bearer(text, **more):
        return {"Authorization": f"Bearer {text}", **more}

    for number, (path, one, other, status) in enumerate(
        [
            ("/default", bearer(token(sub="a")), bearer(token(sub="b")), 201),
            ("/default", bearer(token(sub="a", iss="1")), bearer(token(sub="a", iss="2")), 201),
            ("/default", bearer(token(sub="a", exp=1)), bearer(token(sub="a", exp=2)), 409),
            ("/default", bearer("sk_test_1"), bearer("sk_live_1"), 201),
            ("/default", bearer("sk_live_1"), basic("sk_live_2"), 409),
            ("/default", basic("sk_test_1"), basic("sk_live_1"), 201),
            ("/default", bearer("a.!!.c"), bearer("a.W10.c"), 409),
            ("/account", bearer(1, **{"X-Account": "a"}), bearer(2, **{"X-Account": "b"}), 201),
            ("/account", bearer(1, **{"X-Account": "a"}), bearer(2, **{"X-Account": "a"}), 409),
            ("/namespace", {"X-Shop-Key": "a"}, {"X-Shop-Key": "b"}, 201),
            ("/cookie", {"Cookie": "sid=1"}, {"Cookie": "sid=2"}, 409),
            ("/x-auth", {"X-Auth": "1"}, {"X-Auth": "2"}, 409),
            ("/x-auth", {"X-Auth-User": "1"}, {"X-Auth-User": "2"}, 201),
            ("/declared", bearer(1), bearer(2), 201),
            ("/uncompared", bearer(1), bearer(2), 201),
            ("/never-unique", bearer(1), bearer(2), 409),
        ]
    ):
        key = str(uuid.uuid4()) if path == "/never-unique" else f"order-{number}"
        replies = [await proxy.pay(key, path=path, headers=each) for each in (one, other)]
        assert [(each.status, each.replayed) for each in replies] == [
            (201, False),
            (status, False),
        ], number


async def test_a_new_credential_waits_for_the_old_one_and_pays_if_that_is_refused(
    start, backend, database_url
):
    proxy = await start(routes=[{"path": "/payments", "wait": "1m"}])
    backend.script(gate := Gate(answer(401)))
    expired = asyncio.create_task(proxy.pay("order-1", caller="expired"))
    await gate.reached()
    refreshed = asyncio.create_task(proxy.pay("order-1", caller="refreshed"))

    async def is_waiting():
        return await proxy.metric("idempotency_in_flight") == 2

    await eventually(is_waiting)
    assert len(backend.ledger) == 1
    gate.open()
    assert [(await each).status for each in (expired, refreshed)] == [401, 201]


async def test_two_credentials_racing_at_two_proxies_pay_once(start, backend):
    proxies = [await start(routes=[{"path": "/payments", "wait": "1m"}]) for _ in "ab"]
    keys = [f"order-{number}" for number in range(60)]
    racers = list(zip(proxies, "ab", strict=True))
    replies = await asyncio.gather(*(p.pay(key, caller=name) for key in keys for p, name in racers))
    assert sorted(reply.status for reply in replies) == [201] * 60 + [409] * 60
    assert len(backend.ledger) == 60


async def test_the_digest_is_keyed_and_is_found_under_each_key(start, database_url):
    proxy, old, new = await start(), new_key(), new_key()
    for number, keys in enumerate(([], [old], [new, old])):
        await proxy.reconfigure(encryption={"keys": keys})
        assert (await proxy.pay(f"order-{number}", caller="old")).status == 201
        for earlier in range(number + 1):
            assert (await proxy.pay(f"order-{earlier}", caller="new")).code == CHANGED

    stored = "DELETE FROM idempotency_records WHERE key = 'order-0' RETURNING request_digest"
    [[plain]] = await sql(database_url, stored)
    await proxy.pay("order-0", caller="old")
    [[keyed]] = await sql(database_url, stored)
    assert len(plain) == len(keyed) and plain != keyed


async def test_verified_values_tell_accounts_apart_only_under_one_issuer_or_endpoint(
    start, backend
):
    async def whoami(exchange):
        exchange.answer(200, b"", {"X-Account": exchange.target + exchange.header("Authorization")})

    def routes(endpoint):
        return [
            {"path": "/jwt", "scope": "jwt:sub", "jwt": {"secret": SECRET}},
            {"path": "/asked", "scope": "auth:X-Account", "authorize": {"path": endpoint}},
        ]

    backend.on("/me", whoami)
    proxy = await start(routes=routes("/me/1"))
    callers = [token(iss="1", sub="a"), token(iss="1", sub="b"), token(iss="2", sub="c")]
    assert [(await proxy.pay("k", path="/jwt", caller=c)).status for c in callers] == [
        201,
        201,
        409,
    ]
    assert [(await proxy.pay("k", path="/asked", caller=c)).status for c in "ab"] == [201, 201]
    await proxy.reconfigure(routes=routes("/me/2"))
    assert (await proxy.pay("k", path="/asked", caller="a")).code == CHANGED


async def test_a_record_is_compared_under_the_scheme_that_claimed_it(start):
    proxy, by_token = await start(), {"scope": "jwt:sub", "jwt": {"secret": SECRET}}
    await proxy.pay("order-1", caller=token(sub="a", exp=2**32))
    await proxy.reconfigure(defaults=by_token)
    assert (await proxy.pay("order-1", caller=token(sub="a"))).code == CHANGED
    assert (await proxy.pay("order-1", caller=token(sub="b"))).status == 201

    # After a rollback the token is no longer verified, and a refreshed one meets no fence.
    await proxy.reconfigure(defaults={"scope": None, "jwt": None})
    assert (await proxy.pay("order-1", caller=token(sub="b", jti="2"))).code == CHANGED


async def test_another_caller_is_refused_and_the_log_names_only_the_header(proxy, backend):
    ann, bob = ({"X-Merchant-Key": f"secret-of-{name}"} for name in ("ann", "bob"))
    first = await proxy.pay("order-1", caller=None, headers=ann)
    for body in ({"amount": 7}, json.loads(backend.ledger[0].body)):
        assert (await proxy.pay("order-1", body, caller=None, headers=bob)).code == CHANGED
    assert (await proxy.pay("order-1", caller=None, headers=ann)).body == first.body
    assert proxy.logged("another caller", differs="x-merchant-key")
    assert "secret-of" not in proxy.log


@pytest.mark.parametrize("key", ["order-1", str(uuid.UUID(int=7, version=4))])
async def test_a_request_with_no_password_is_challenged_for_it(proxy, key):
    await proxy.pay(key, headers=basic("shop"))
    bare = await proxy.pay(key, caller=None)
    assert (bare.code, bare.header("WWW-Authenticate")) == ("scope_missing", 'Basic realm="api"')


async def test_a_lookup_applies_the_checks_and_knows_only_its_own_routes(start):
    lookup = {"lookup": "/keys/{key}"}
    routes = [{"path": "/payments", **lookup}, {"path": "/payouts", **lookup}, {"path": "/refunds"}]
    proxy, ann = await start(routes=routes), {"X-User-Id": "ann"}
    for path in ("payments", "payouts", "refunds"):
        await proxy.pay(path, path=f"/{path}", caller=None, headers=ann | {"X-Only-On-Posts": "1"})
    statuses = [
        (await proxy.request("GET", f"/keys/{key}", headers)).status
        for key, headers in (
            ("payments", ann),
            ("payouts", ann),
            ("refunds", ann),
            ("payments", {}),
        )
    ]
    assert statuses == [200, 200, 404, 409]


async def test_shadow_mode_counts_both_checks(start, database_url):
    proxy = await start(defaults={"mode": "shadow"})
    await proxy.pay("order-1", headers={"X-User-Id": "ann"})
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_records"))
    await proxy.pay("order-1", headers={"X-User-Id": "bob"})
    await proxy.pay("order-1", caller="refreshed")
    await eventually(lambda: len(proxy.logged("shadow", outcome=CHANGED)) == 2)


async def test_a_browser_gets_a_page_and_an_outage_can_be_forwarded(start, backend, link):
    routes = [{"path": "/payments"}, {"path": "/hooks", "on_outage": "forward"}]
    errors = {"database_unavailable": {"code": "<b>"}}
    proxy = await start(routes=routes, defaults={"errors": errors}, database={"url": link.url})
    await link.cut()
    page = await proxy.pay("k", headers={"Accept": "text/html,application/xhtml+xml"})
    assert (page.status, page.header("Content-Type")) == (503, "text/html; charset=utf-8")
    assert b"Nothing was sent" in page.body and b"&lt;b&gt;" in page.body
    assert (await proxy.pay("k", headers={"Accept": "text/html, */*"})).code == "<b>"
    assert (await proxy.pay("k", path="/hooks")).status == 201
    assert json.loads(backend.ledger[0].body)["amount"] == 1000


async def test_a_known_rival_is_not_forwarded_when_the_database_fails(start, backend, link):
    proxy = await start(defaults={"on_outage": "forward"}, database={"url": link.url})
    await proxy.pay("order-1", caller="old")
    freeing_the_claim = link.hold(b"USING clock, batch")
    duplicate = asyncio.create_task(proxy.pay("order-1", caller="new"))
    await freeing_the_claim.sprung()
    await link.cut()
    assert ((await duplicate).code, len(backend.ledger)) == ("database_unavailable", 1)


async def test_a_known_duplicate_is_not_forwarded_when_the_database_fails(start, backend, link):
    proxy = await start(defaults={"on_outage": "forward"}, database={"url": link.url})
    backend.script(answer(201, bytes(2**20)))  # A large response is read in a second statement.
    await proxy.pay("k")
    second_statement = link.hold(b"SELECT answer FROM")
    duplicate = asyncio.create_task(proxy.pay("k"))
    await second_statement.sprung()
    await link.cut()
    assert ((await duplicate).code, len(backend.ledger)) == ("database_unavailable", 1)
