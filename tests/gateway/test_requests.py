"""What a request on a guarded route gets when nothing goes wrong on the way."""

import asyncio
import gzip
import uuid

from tests.rig import Gate, answer, eventually, sql


def route(path, **fields):
    return {"name": path.strip("/"), "path": path, **fields}


async def test_a_key_is_forwarded_once_and_belongs_to_its_caller_and_request(start, backend):
    proxy = await start(routes=[route("/payments"), route("/refunds")])
    backend.script(answer(201, {"id": 1}, {"Location": "/1", "Set-Cookie": "session=a"}))
    first = await proxy.pay("k", {"a": 1, "b": 2}, headers={"X-Idempotency-Attempt": "forged"})
    again = await proxy.pay('"k"', {"b": 2.0, "a": 1})
    assert (first.replayed, first.header("Set-Cookie")) == (False, "session=a")
    assert (again.status, again.body, again.replayed) == (201, first.body, True)
    assert (again.header("Location"), again.header("Set-Cookie")) == ("/1", None)
    [attempt] = backend.ledger[0].all("X-Idempotency-Attempt")
    assert uuid.UUID(attempt).version == 4

    same = {"a": 1, "b": 2}
    for body, path in (({"a": 2}, "/payments"), (same, "/refunds"), (same, "/payments?x=1")):
        refused = await proxy.pay("k", body, path=path)
        assert (refused.status, refused.code) == (422, "key_reused")
    assert refused.json["error"]["code"] == "key_reused"
    assert len(backend.ledger) == 1

    others = [await proxy.pay("k", {"a": 3}, caller="rival"), await proxy.pay("K", same)]
    assert [(reply.status, reply.replayed) for reply in others] == [(201, False)] * 2


async def test_a_bad_key_claims_nothing(start, backend, database_url):
    routes = [route("/payments", max_key_length=4), route("/uuid", format="uuid4")]
    proxy = await start(routes=routes, defaults={"scope_required": True})
    for key in (None, "", '""'):
        assert (await proxy.pay(key)).code == "key_missing"
    for key in ("12345", b"\xff", "a\tb", "a\x85b"):
        assert (await proxy.pay(key)).code == "key_invalid"
    assert (await proxy.pay("a", headers={"X-Idempotency-Key": "b"})).code == "key_invalid"
    assert (await proxy.pay(str(uuid.uuid1(node=1)), path="/uuid")).code == "key_invalid"
    anonymous = await proxy.pay("k", caller=None)
    assert (anonymous.status, anonymous.code) == (401, "scope_missing")
    assert not backend.ledger
    assert not await sql(database_url, "SELECT FROM idempotency_records")

    assert (await proxy.pay("éééé", headers={"X-Idempotency-Key": "éééé"})).status == 201
    key = str(uuid.uuid4())
    await proxy.pay(key.upper(), path="/uuid")
    assert (await proxy.pay(key, path="/uuid")).replayed
    assert backend.ledger[-1].header("Idempotency-Key") == key.upper()


async def test_keys_and_scopes_come_from_any_selector(start, backend):
    proxy = await start(
        routes=[
            route("/body", key="body:idempotency_key", required=False),
            route("/query", key="query:id", scope="cookie:shop", credentials_change=False),
            route("/shops/{shop}/orders/{id}", key="path:id", namespace="path:shop"),
        ]
    )

    async def replayed(path, body=b"", **headers):
        reply = await proxy.pay(None, body, path=path, headers=headers)
        assert reply.status == 201
        return reply.replayed

    assert [await replayed("/body", {"idempotency_key": "a"}) for _ in "12"] == [False, True]
    assert [await replayed("/body", {"amount": 1}) for _ in "12"] == [False, False]
    assert backend.ledger[-1].json == {"amount": 1}
    assert (await proxy.pay(None, b"{", path="/body")).code == "request_invalid"
    cookies = ("shop=1", "shop=2", "seen=1; shop=1")
    assert [await replayed("/query?id=b", Cookie=each) for each in cookies] == [False, False, True]
    assert [await replayed(f"/shops/{shop}/orders/c") for shop in "aAa"] == [False, False, True]


async def test_the_first_matching_route_decides(start, backend):
    routes = [route("/v1/search", mode="off"), route("/v1/**"), route("/lax", required=False)]
    proxy = await start(routes=routes)
    for path in ("/v1/pay", "//V1/%70ay/", "/x/../v1/pay;a=1", "http://shop.example/v1/pay"):
        assert (await proxy.pay(None, path=path)).code == "key_missing"
    for path in ("/v1/search", "/lax", "/other"):
        assert (await proxy.pay(None, path=path)).status == 201
    assert (await proxy.request("GET", "/v1/pay")).status == 201
    assert await proxy.metric("idempotency_unguarded_writes_total") == 3
    assert await proxy.metric("idempotency_requests_total", route="none") == 2


async def test_statuses_decide_whether_a_key_is_stored_freed_or_held(start, backend):
    proxy = await start(defaults={"store_statuses": ["2xx", 303, 502], "doubt_statuses": [502]})
    expected = {200: 200, 303: 303, 302: 201, 402: 201, 500: 201, 504: 201, 502: 409}
    for status, on_retry in expected.items():
        backend.default = answer(status, b"first")
        assert (await proxy.pay(f"k{status}")).body == b"first"
        backend.default = answer(201)
        assert (await proxy.pay(f"k{status}")).status == on_retry


async def test_many_at_once_on_two_proxies_are_charged_once(start, backend):
    routes = [route("/payments"), route("/patient", wait="30s"), route("/brief", wait="100ms")]
    proxies = await asyncio.gather(start(routes=routes), start(routes=routes))

    def crowd(key, path):
        return [asyncio.create_task(each.pay(key, path=path)) for each in proxies * 10]

    async def all_arrived():
        return sum([await each.metric("idempotency_in_flight") for each in proxies]) == 20

    for path in ("/payments", "/brief"):
        backend.script(gate := Gate())
        calls = crowd(path, path)
        await eventually(lambda calls=calls: sum(call.done() for call in calls) == 19)
        refusals = [call.result() for call in calls if call.done()]
        assert {(r.code, r.header("Retry-After")) for r in refusals} == {("in_progress", "1")}
        assert (await proxies[0].pay(path, {"other": 1}, path=path)).code == "key_reused"
        gate.open()
        await asyncio.gather(*calls)
        assert len(backend.received(path)) == 1

    # The first attempt fails and frees the key. One waiter takes it, and the rest get that answer.
    backend.script(gate := Gate(then=answer(402)))
    calls = crowd("waited", "/patient")
    await eventually(all_arrived)
    gate.open()
    replies = await asyncio.gather(*calls)
    assert sorted(reply.status for reply in replies) == [201] * 19 + [402]
    assert len({reply.body for reply in replies if reply.status == 201}) == 1
    assert len(backend.received("waited")) == 2


async def test_a_record_keeps_the_terms_that_it_was_claimed_under(start, backend, database_url):
    proxy = await start(defaults={"ignore": "sent_at", "ttl": "2h"})
    await proxy.pay("k", {"amount": 1, "sent_at": 1})
    await proxy.reconfigure(defaults={"ignore": None, "compare": "none", "ttl": "1ms"})
    assert (await proxy.pay("k", {"amount": 1, "sent_at": 2})).replayed
    assert (await proxy.pay("k", {"amount": 2, "sent_at": 1})).code == "key_reused"

    await sql(
        database_url, "UPDATE idempotency_records SET expires_at = expires_at - '2h'::interval"
    )
    expired = await proxy.pay("k", {"amount": 2})
    assert (expired.status, expired.replayed, len(backend.ledger)) == (201, False, 2)


async def test_replays_are_readable_and_merged_whatever_their_size(start, backend):
    proxy = await start(defaults={"replay_merge": {"duplicate": True}})
    for size in (1, 200_000):
        plain = b'{"pad": "%b"}' % b"".join(uuid.uuid4().hex.encode() for _ in range(size // 32))
        backend.script(answer(201, gzip.compress(plain), {"Content-Encoding": "gzip"}))
        first = await proxy.pay(f"k{size}", headers={"Accept-Encoding": "gzip"})
        assert gzip.decompress(first.body) == plain
        again = await proxy.pay(f"k{size}")
        assert again.body == plain[:-1] + b',"duplicate":true}'
        assert again.header("Content-Encoding") is None


async def test_a_route_may_word_its_own_errors(start):
    style = {"status": 428, "code": "no_key", "type": "mine", "headers": {"X-Hint": "add one"}}
    proxy = await start(defaults={"errors": {"key_missing": style}})
    reply = await proxy.pay(None)
    assert (reply.status, reply.code, reply.header("X-Hint")) == (428, "no_key", "add one")
    assert (reply.json["status"], reply.json["error"]["type"]) == (428, "mine")
    assert await proxy.metric("idempotency_requests_total", outcome="key_missing") == 1


async def test_each_request_is_logged_once_and_counted(proxy):
    for _ in range(2):
        await proxy.pay('k"\u2028', path="/payments?card=secret", caller=None)
    first, second = proxy.logged(event="request")
    assert (first["outcome"], second["outcome"]) == ("forwarded", "replayed")
    assert (first["route"], first["path"], first["key"]) == ("payments", "/payments", 'k"\u2028')
    assert first["attempt"] == second["attempt"]
    assert len(proxy.logged("no scope")) == 1
    assert "secret" not in proxy.log
    for outcome in ("forwarded", "replayed"):
        assert await proxy.metric("idempotency_requests_total", outcome=outcome) == 1
    assert await proxy.metric("idempotency_request_duration_seconds_count") == 2
    assert await proxy.metric("idempotency_upstream_duration_seconds_count") == 1
    assert await proxy.metric("idempotency_database_duration_seconds_count") > 2
    assert await proxy.metric("idempotency_in_flight") == 0
