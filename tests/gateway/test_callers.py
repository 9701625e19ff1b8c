"""The defaults as callers meet them, and what a rule can add to the proxy's own answers."""

import asyncio
import gzip
import uuid

from tests.rig import Connection, Gate, answer, eventually, reset
from tests.rig.support import send_reset

SHOP, MOBILE = "https://shop.example", "https://m.shop.example"


async def test_the_defaults_charge_once_with_no_tuning(start, backend):
    proxy = await start()
    for status, retry in ((500, 409), (503, 409), (303, 303), (400, 201)):
        backend.script(answer(status))
        replies = [await proxy.pay(f"k{status}") for _ in range(2)]
        assert [reply.status for reply in replies] == [status, retry]
    assert (await proxy.pay("k500")).header("Retry-After")

    key = str(uuid.uuid4())
    first, refreshed = await proxy.pay(key), await proxy.pay(key, caller="refreshed")
    assert (refreshed.status, refreshed.code) == (409, "caller_changed")
    replay = await proxy.pay(f"{key}, {key}")
    assert replay.body == first.body and replay.header("Age").isdecimal()

    assert [(await proxy.pay("u", path="/pay.json")).replayed for _ in range(2)] == [False, True]
    assert (await proxy.pay(None, path="/login")).status == 201
    assert await proxy.metric("idempotency_requests_total", route="unmatched") == 2

    session = await proxy.pay("cart-1", caller=None, headers={"Cookie": "session=secret"})
    assert (session.status, session.code) == (401, "scope_missing")
    assert session.header("WWW-Authenticate")
    [line] = await eventually(lambda: proxy.logged("Cookie"))
    assert "scope: cookie:NAME" in line["cure"] and "session=secret" not in proxy.log


async def test_outcomes_read_large_and_encoded_answers(start, backend):
    outcomes = [{"status": 200, "body": {"status": "declined"}, "then": "free"}]
    proxy = await start(
        defaults={"outcomes": outcomes, "ask_unencoded": False}, limits={"response_body": "1MiB"}
    )
    declined = b'{"status": "declined"}'
    cases = [
        (declined + b" " * 500_000, {}, 201),
        (gzip.compress(declined), {"Content-Encoding": "gzip"}, 201),
        (declined + b" " * 2_000_000, {}, 409),
        (declined, {"Content-Encoding": "br"}, 409),
        (b'{"status": "paid"}', {}, 200),
    ]
    for number, (body, headers, retry) in enumerate(cases):
        backend.script(answer(200, body, headers))
        assert (await proxy.pay(f"k{number}", headers={"Accept-Encoding": "br"})).body == body
        assert (await proxy.pay(f"k{number}")).status == retry
    assert backend.ledger[0].all("Accept-Encoding") == ["br"]


async def test_a_page_reads_errors_replays_and_the_state_of_its_key(start, backend):
    route = {
        "path": "/payments",
        "cors": {"origins": [SHOP, MOBILE], "credentials": True},
        "error_body": {"error": "{detail}", "why": {"code": "x-{code}", "http": "{status}"}},
        "lookup": "/keys/{key}",
    }
    proxy = await start(routes=[route], limits={"header": "1MiB"})
    key = str(uuid.uuid4())
    own = {"Access-Control-Allow-Origin": SHOP, "Access-Control-Expose-Headers": "X-Id", "Age": "9"}
    backend.script(answer(201, b"receipt", {**own, "Vary": "Accept"}), reset)
    first = await proxy.pay(key, headers={"Origin": MOBILE})
    assert first.all("Access-Control-Allow-Origin") == [SHOP]
    await proxy.pay("a/b c;d")

    async def look_up(path, caller="shop", method="GET", **headers):
        headers |= {"Authorization": f"Bearer {caller}", "Origin": MOBILE}
        return await proxy.request(method, f"/keys/{path}", headers)

    names = "x-a," * 100_000 + "x-b"  # an answer that takes more than one write
    asking = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": names}
    replay, error, *states, preflight = replies = [
        await proxy.pay(key, headers={"Origin": MOBILE}),
        await proxy.pay(None, headers={"Origin": MOBILE}),
        await look_up(key),
        await look_up("a%2Fb%20c;d"),
        await look_up("a%2Fb%20c;d", "other"),
        await look_up(key, "other"),
        await look_up(key, method="OPTIONS", **asking),
    ]
    for reply in replies:
        assert reply.all("Access-Control-Allow-Origin") == [MOBILE]
        assert reply.header("Access-Control-Allow-Credentials") == "true"
        assert "Origin" in reply.header("Vary")
    assert replay.header("Vary") == "Accept, Origin" and len(replay.all("Age")) == 1
    assert replay.header("Access-Control-Expose-Headers").startswith("X-Id, Idempotent-Replayed")
    assert error.json["why"] == {"code": "x-key_missing", "http": 400}
    assert error.json["error"] == error.json["detail"]
    assert [each.code or each.json for each in states] == [
        {"state": "completed", "status": 201},
        {"state": "in_doubt", "status": None},
        "key_unknown",
        "caller_changed",
    ]
    assert (preflight.status, preflight.header("Access-Control-Allow-Headers")) == (204, names)
    stranger = await proxy.pay(key, headers={"Origin": "https://other.example"})
    assert stranger.replayed and not stranger.all("Access-Control-Allow-Origin")
    assert len(backend.ledger) == 2


async def test_a_route_that_hangs_locks_out_nobody_else(start, backend):
    routes = [{"path": "/payments"}, {"path": "/refunds"}]
    proxy = await start(routes=routes, limits={"in_flight": 20})
    await proxy.pay("paid", caller="shop 0")
    backend.on("/payments", gate := Gate())
    flood = [asyncio.create_task(proxy.pay(f"k{n}", caller=f"shop {n}")) for n in range(40)]
    await eventually(lambda: gate.arrived + sum(each.done() for each in flood) == 40)
    shed = [each.result() for each in flood if each.done()]
    assert {(each.code, each.header("Retry-After")) for each in shed} == {("overloaded", "1")}
    assert await proxy.metric("idempotency_shed_total") == len(shed)
    assert (await proxy.pay("refund", path="/refunds")).status == 201
    assert (await proxy.pay("paid", caller="shop 0")).replayed
    gate.open()
    statuses = [reply.status for reply in await asyncio.gather(*flood)]
    assert statuses.count(201) == gate.arrived >= 17


async def test_a_request_whose_caller_has_left_is_not_forwarded(start, backend, link):
    proxy = await start(database={"url": link.url, "timeout": "1m"})
    trap = link.hold(b"walked-away")
    async with Connection(proxy.port) as connection:
        connection.send("POST", "/payments", {"Idempotency-Key": "walked-away"}, b"")
        await trap.sprung()
        send_reset(connection.writer)
    await proxy.request("GET", "/after-the-reset")
    await trap.deliver()
    await eventually(lambda: proxy.metric("idempotency_shed_total", reason="caller_left"))
    assert not backend.received()

    async def pays():
        return (await proxy.pay("walked-away", b"", caller=None)).status == 201

    await eventually(pays)


async def test_an_optional_key_moves_from_the_body_to_a_header(start, backend):
    old, new = {"key": "body:ref"}, {"key": "header:Idempotency-Key"}
    steps = [(old, new), (new, old)]
    behind, ahead = [
        await start(defaults={**own, "also_look_up": other, "required": False})
        for own, other in steps
    ]
    for one, another in ((behind, ahead), (ahead, behind)):
        for key, body in ((None, {"ref": str(uuid.uuid4())}), (str(uuid.uuid4()), {})):
            first, retry = await one.pay(key, body), await another.pay(key, body)
            assert (first.replayed, retry.replayed, retry.body) == (False, True, first.body)
    assert [(await ahead.pay(None, {"ref": "\n"})).status for _ in range(2)] == [201, 201]

    xml = {"body": b"<pay>", "headers": {"Content-Type": "text/xml"}}
    assert [(await ahead.pay("k", **xml)).replayed for _ in range(2)] == [False, True]
    assert (await behind.pay("k", **xml)).replayed
    assert (await behind.pay("new", **xml)).code == "request_invalid"
    assert len(backend.ledger) == 7
