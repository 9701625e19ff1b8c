"""A route's key scheme changes in one step, on real proxies, and no key is forgotten."""

import asyncio
import uuid

import pytest

from tests.rig import answer, eventually, reset, sql

OLD, NEW = {"scope": "header:Authorization"}, {"scope": "header:X-Shop"}
BY_ACCOUNT = {"scope": "auth:X-Account", "authorize": {"path": "/me"}}
PAYMENTS = {"name": "payments", "path": "/payments", "wait": "0s"}
FENCES = "SELECT FROM idempotency_records WHERE terms = 'fence'"
TABLES = "SELECT FROM idempotency_route_tables"


def route(*fields):
    return {"routes": [PAYMENTS | {name: value for each in fields for name, value in each.items()}]}


def shop(name="a", **more):
    return {"headers": {"X-Shop": name}, **more}


async def change(proxy, **fields):
    assert (await proxy.reconfigure(**fields))["level"] == "info", proxy.log


async def age_earlier_tables(url, hours):
    """As if every table but the newest had last been run with that long ago."""
    await sql(
        url,
        """UPDATE idempotency_route_tables SET seen_at = seen_at - make_interval(hours => $1)
        WHERE joined < (SELECT max(joined) FROM idempotency_route_tables)""",
        hours,
    )


@pytest.fixture
def accounts(backend):
    """The backend says at /me that everyone is the same account."""
    backend.on("/me", answer(200, b"", {"X-Account": "a"}))


@pytest.mark.parametrize(
    "new",
    [
        NEW,
        {"namespace": "body:currency"},
        {"key": "body:reference"},
        {"key": "header:X-Never-Sent"},
        {"format": "uuid"},
        {"unique_keys": "always"},
        {"path": "/{name}", "namespace": "path:name"},
        {"path": "/pay{rest}", "namespace": ["path:rest", "path:**"]},
    ],
    ids=str,
)
async def test_a_retry_finds_its_record_after_a_change_and_after_the_undo(start, backend, new):
    proxy = await start(**route(OLD))
    first = await proxy.pay("paid", **shop())
    backend.script(reset)
    await proxy.pay("lost", {"reference": "2"}, **shop())

    await change(proxy, **route(OLD, new))
    assert (await proxy.pay("paid", **shop())).body == first.body
    assert (await proxy.pay("paid", {"reference": "3"}, **shop())).code == "key_reused"
    assert (await proxy.pay("lost", {"reference": "2"}, **shop())).code == "outcome_unknown"
    key, body = str(uuid.uuid4()), {"reference": "4", "currency": "EUR"}
    fresh = {"headers": {"X-Shop": "a", "X-Never-Sent": "k"}}
    later = await proxy.pay(key, body, **fresh)
    assert later.status == 201

    await change(proxy, **route(OLD))
    assert (await proxy.pay(key, body, **fresh)).body == later.body
    assert len(backend.received()) == 3


async def test_a_new_request_is_still_refused_by_the_new_scheme(start, backend):
    proxy = await start(**route(OLD))
    await change(proxy, **route(OLD, {"format": "uuid"}))
    assert (await proxy.pay("order-1")).code == "key_invalid"
    await change(proxy, **route(OLD, {"key": "header:X-Key"}))
    assert (await proxy.pay("order-1")).code == "key_missing"
    await change(proxy, **route(NEW, {"scope_required": True}))
    assert (await proxy.pay("order-1")).code == "scope_missing"
    assert not backend.received()


async def test_mending_a_scope_stops_a_leak_at_once(start, backend):
    proxy, random_key = await start(**route(OLD)), str(uuid.uuid4())
    await proxy.pay("order-1", **shop(caller=None))
    first = await proxy.pay(random_key, **shop(caller=None))
    await change(proxy, **route(NEW))
    for name in "ab":
        assert (await proxy.pay("order-1", **shop(name, caller=None))).code == "caller_changed"
    assert (await proxy.pay(random_key, **shop(caller=None))).body == first.body
    assert len(backend.ledger) == 2


async def test_proxies_that_disagree_never_both_forward(start, backend):
    # Each may start while there is no record, and a third scheme follows before the first is over.
    schemes = (OLD, NEW, NEW | {"namespace": "body:currency"})
    proxies = [await start(**route(each)) for each in schemes]
    keys = [key for number in range(40) for key in (f"order-{number}", str(uuid.uuid4()))]
    await asyncio.gather(*(proxy.pay(key, **shop()) for key in keys for proxy in proxies))
    await proxies[0].restart()
    for key in keys:
        assert len({(await proxy.pay(key, **shop())).body for proxy in proxies[::2]}) == 1
    assert len(backend.ledger) == len(keys)


async def test_a_path_moves_between_routes_and_unmatched(start, backend):
    own, wide = {"path": "/v1/pay:nów", **NEW}, {"path": "/**", **OLD}
    proxy, paths = await start(routes=[own]), ("/V1/p%61y:n%C3%B3w;v=1", "/other")
    first = [(await proxy.pay(f"k{n}", **shop(path=path))).body for n, path in enumerate(paths)]
    for routes in ([wide], [{"path": "/other", **NEW}], [own | {"mode": "off"}], [wide, own]):
        await change(proxy, routes=routes)
        for n, path in enumerate(paths):
            if n or routes[0].get("mode") != "off":
                assert (await proxy.pay(f"k{n}", **shop(path=path))).body == first[n], routes
    assert len(backend.ledger) == 2


async def test_other_changes_cost_a_payment_nothing(start, database_url):
    proxy = await start(routes=[PAYMENTS | NEW])
    await change(proxy, routes=[{"path": "/refunds"}, PAYMENTS | NEW | {"name": "renamed"}])
    for path in ("/payments", "/refunds", "/elsewhere"):
        assert (await proxy.pay(f"key{path}", **shop(path=path))).status == 201
    assert not await sql(database_url, FENCES)


async def test_a_fence_outlasts_one_of_the_records_behind_it_and_is_never_shown(
    start, backend, database_url, accounts
):
    proxy = await start(**route(OLD))
    await change(proxy, **route(BY_ACCOUNT, {"namespace": "header:X-Shop"}))
    assert (await proxy.pay("shared", **shop("a"))).status == 201
    for key in ("shared", "freed"):
        backend.script(answer(400))
        assert (await proxy.pay(key, **shop("b"))).status == 400
    assert len(await sql(database_url, FENCES)) == 2
    for query in ("", "?key=shared", "?state=completed"):
        listed = (await proxy.api("GET", f"/api/records{query}")).json["records"]
        assert [each["key"] for each in listed] == ["shared"]

    # A rollback to a file that cannot read the account has only the fences to go by.
    await change(proxy, **route(OLD))
    assert (await proxy.pay("shared", **shop("a"))).code == "in_progress"
    assert (await proxy.pay("freed", **shop("b"))).status == 201
    await sql(
        database_url, "UPDATE idempotency_records SET expires_at = now() WHERE key = 'shared'"
    )
    assert (await proxy.pay("shared", **shop("a"))).status == 201


async def test_a_file_that_drops_authorize_is_refused_with_its_line(start, accounts, database_url):
    proxy = await start(**route(BY_ACCOUNT))
    first = await proxy.pay("key", **shop())
    cause = (await proxy.reconfigure(**route(NEW)))["cause"]
    line = proxy.config_path.read_text().splitlines().index('  "routes": [') + 2
    assert f"proxy.yaml:{line}: keep `authorize` on this route until at least 20" in cause
    assert (await proxy.pay("key", **shop())).body == first.body
    assert len(await sql(database_url, TABLES)) == 1
    assert "keep `authorize`" in (await proxy.cli("doctor")).stdout

    await proxy.stop()
    await proxy.start(ready=False)
    assert await proxy.ended() == 2
    proxy.configure(**route(BY_ACCOUNT, NEW))
    await proxy.start()
    assert (await proxy.pay("key", **shop())).body == first.body


async def test_a_rollback_with_another_edit_outlasts_the_table_that_it_relied_on(
    start, accounts, database_url
):
    proxy = await start(**route(OLD))
    await change(proxy, **route(BY_ACCOUNT))
    await proxy.pay("key")
    await change(proxy, routes=[PAYMENTS | OLD, {"path": "/refunds"}])
    first_table = "routes NOT LIKE '%refunds%' AND routes NOT LIKE '%auth:%'"
    await sql(database_url, f"DELETE FROM idempotency_route_tables WHERE {first_table}")
    await proxy.restart()
    assert [(await proxy.pay(key)).status for key in ("key", "new")] == [409, 201]


async def test_a_rollback_after_the_fences_have_stopped_is_refused(start, accounts, database_url):
    proxy = await start(**route(OLD))
    await proxy.pay("keeps the old table")
    await change(proxy, **route(BY_ACCOUNT))
    await age_earlier_tables(database_url, 30)
    assert "keep `authorize`" in (await proxy.reconfigure(**route(OLD)))["cause"]


async def test_the_extra_work_stops_by_itself(start, backend, database_url):
    proxy = await start(**route(OLD))
    first = await proxy.pay("old", **shop())
    await change(proxy, **route(NEW))
    assert "scope was [header:authorization]" in (await proxy.cli("doctor")).stdout

    await age_earlier_tables(database_url, 30)
    await eventually(lambda: sql(database_url, f"{TABLES} WHERE needs IS NOT NULL"))
    assert (await proxy.pay("old", **shop())).body == first.body
    assert (await proxy.pay("new", **shop())).status == 201
    assert not await sql(database_url, FENCES)

    await sql(database_url, "UPDATE idempotency_records SET expires_at = now() WHERE key = 'old'")
    await sql(database_url, "UPDATE idempotency_route_tables SET check_at = NULL")
    await eventually(lambda: proxy.logged("no live record needs"))
    assert len(await sql(database_url, TABLES)) == 1
    assert "scope was" not in (await proxy.cli("doctor")).stdout


async def test_accepting_a_change_forgets_the_earlier_schemes_and_their_fences(start, backend):
    proxy = await start(**route(OLD))
    await change(proxy, **route(NEW))
    backend.script(reset)
    await proxy.pay("key", **shop())
    proxy.flags = ["--accept-key-change"]
    await proxy.restart(**route(OLD))
    assert proxy.logged("strands 1 open doubt")
    assert (await proxy.pay("key", **shop())).status == 201  # the risk that was accepted


async def test_a_record_is_found_after_also_look_up_is_removed(start, backend):
    optional = {"required": False}
    proxy = await start(**route(optional, {"also_look_up": {"key": "body:reference"}}))
    first = await proxy.pay(None)
    await change(proxy, **route(optional))
    assert (await proxy.pay(None)).body == first.body
    assert len(backend.ledger) == 1


async def test_a_key_that_no_proxy_reads_any_more_is_looked_up_but_not_claimed(
    start, backend, database_url
):
    proxy = await start(**route({"required": False, "key": "body:reference"}))
    first = await proxy.pay(None)
    await change(proxy, **route({"required": False}))
    await age_earlier_tables(database_url, 30)
    await proxy.restart()
    assert (await proxy.pay(None)).body == first.body
    assert [(await proxy.pay(None, {"reference": "2"})).replayed for _ in range(2)] == [False] * 2


async def test_a_lookup_and_several_workers_follow_the_change(start):
    lookup = {"lookup": "/keys/{key}"}
    proxy = await start(workers=2, **route(OLD, lookup))
    first = await proxy.pay("key", **shop())
    await change(proxy, **route(NEW, lookup))
    headers = {"Authorization": "Bearer shop", "X-Shop": "a"}
    assert (await proxy.request("GET", "/keys/key", headers)).json["state"] == "completed"
    retries = await asyncio.gather(*(proxy.pay("key", **shop()) for _ in range(10)))
    assert {each.body for each in retries} == {first.body}


async def test_a_change_that_cannot_be_registered_is_not_applied(start, backend, link):
    proxy = await start(database={"url": link.url}, **route(OLD))
    await link.cut()
    assert (await proxy.reconfigure(**route(NEW)))["level"] == "error"
    [rule, _] = (await proxy.api("GET", "/api/rules")).json["rules"]
    assert rule["scope"] == ["header:authorization"]


async def test_a_new_credential_meets_the_fence_at_a_proxy_that_has_not_heard_of_the_change(
    start, backend
):
    """It hears within two seconds, and must give the same response either way."""
    old, new = await start(**route(OLD)), await start(**route(OLD))
    await change(new, **route(NEW))
    assert (await new.pay("order-1", caller="expired", **shop())).status == 201
    assert (await old.pay("order-1", caller="refreshed", **shop())).status == 409
    # Under the old scheme this would be the same account, but that scheme did not claim the key.
    assert (await new.pay("order-1", caller="another", **shop("b"))).status == 201
    assert len(backend.received("order-1")) == 2


async def test_the_header_that_held_the_key_does_not_make_a_retry_another_callers(start):
    both = {"headers": {"X-Request-Key": "key"}}
    proxy = await start(**route({"key": "header:X-Request-Key"}))
    first = await proxy.pay("key", **both)
    await change(proxy, **route())
    assert (await proxy.pay("key", **both)).body == first.body
    other = {"headers": both["headers"] | {"X-Merchant": "b"}}
    assert (await proxy.pay("key", **other)).code == "caller_changed"


async def test_a_removed_route_refuses_no_new_payment_and_forwards_no_paid_key(
    start, backend, accounts
):
    """Its keys are in the body, where `unmatched` does not look."""
    scopes = {"/form": {"scope": "cookie:session"}, "/hook": {"scope": []}, "/orders": BY_ACCOUNT}
    proxy = await start(**route())

    async def pay(path, reference):
        session = {"caller": None, "headers": {"Cookie": "session=1"}}
        return await proxy.pay(None, {"reference": reference}, path=path, **session)

    added = [{"path": path, "key": "body:reference", **scope} for path, scope in scopes.items()]
    await change(proxy, routes=[PAYMENTS, *added])
    keys = [(path, key) for path in scopes for key in (f"{path}-1", str(uuid.uuid4()))]
    paid = {each: (await pay(*each)).body for each in keys}
    await change(proxy, **route())
    for (path, key), body in paid.items():
        retry = await pay(path, key)
        if path == "/orders":
            assert retry.code == "caller_changed"
        else:
            assert retry.body == body
        assert (await pay(path, f"new-{key[:8]}")).status == 201
    assert len([each for each in backend.ledger if each.method == "POST"]) == 2 * len(paid)


async def test_a_lookup_follows_a_renamed_path_value_and_is_not_misled_by_a_fence(start, backend):
    def named(name):
        paths = {"path": f"/{{{name}}}/pay", "lookup": f"/{{{name}}}/keys/{{key}}"}
        return route(paths, {"namespace": f"path:{name}"})

    proxy = await start(**named("shop"))
    await change(proxy, **named("store"))
    await proxy.pay("paid", path="/7/pay")
    backend.script(answer(400))
    await proxy.pay("freed", path="/7/pay")
    await change(proxy, **named("shop"))
    caller = {"Authorization": "Bearer shop"}
    assert (await proxy.request("GET", "/7/keys/paid", caller)).json["state"] == "completed"
    for target in ("/7/keys/freed", "/8/keys/paid"):
        assert (await proxy.request("GET", target, caller)).code == "key_unknown"


async def test_shadow_mode_counts_and_stores_across_a_change(start, backend, database_url):
    shadow = {"mode": "shadow"}
    proxy = await start(**route(OLD, shadow))
    backend.script(reset)
    await proxy.pay("lost", **shop())
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_shadow_doubts"))
    await change(proxy, **route(NEW, shadow))
    await proxy.pay("lost", **shop())
    await eventually(lambda: proxy.logged("shadow", key="lost", outcome="outcome_unknown"))

    # A key that was freed leaves its fence where shadow mode will want to store a response.
    await change(proxy, **route(NEW))
    backend.script(answer(400))
    await proxy.pay("freed", **shop())
    await change(proxy, **route(OLD, shadow))
    await proxy.pay("freed", **shop())
    stored = "SELECT FROM idempotency_records WHERE key = 'freed' AND state = 'completed'"
    await eventually(lambda: sql(database_url, stored))


async def test_a_mended_scope_stays_mended_after_its_route_is_removed(start, backend):
    def form(scope):
        return {"routes": [PAYMENTS, {"path": "/form", "key": "body:reference", "scope": scope}]}

    def pay(session):
        headers = {"Cookie": f"session={session}"}
        return proxy.pay(None, {"reference": "o-1"}, path="/form", caller=None, headers=headers)

    proxy = await start(**form([]))
    assert (await pay(1)).status == 201
    await change(proxy, **form("cookie:session"))
    await change(proxy, **route())
    assert (await pay(2)).code == "caller_changed"
