"""Status probes."""

import asyncio
import itertools

import pytest

from tests.rig import Gate, answer, eventually, fresh_database, reset, sql

BY_ORDER = {
    "remember": {"order": "body:reference"},
    "probe": {"path": "/status?order={order}", "pick": "data.0", "status": 201},
}
ORDER = {"reference": "a"}


async def lose(proxy, backend, key, *body, **options):
    backend.script(reset)
    assert (await proxy.pay(key, *body, **options)).code == "upstream_failed"


def noted(database_url, key, words):
    query = "SELECT FROM idempotency_records WHERE key = $1 AND probe_result LIKE '%' || $2 || '%'"
    return eventually(lambda: sql(database_url, query, key, words))


async def pass_the_deadline(database_url, by):
    """One row at a time, since a statement that locks several may deadlock with the proxy's."""
    change = f"deadline_at = now() - '{by}'::interval, probe_at = NULL, probed_at = NULL"
    for (each,) in await sql(database_url, "SELECT id FROM idempotency_records"):
        await sql(database_url, f"UPDATE idempotency_records SET {change} WHERE id = $1", each)


def settled(proxy, database_url, key, past_deadline_by):
    """A probe that was under way when the deadline moved sets a long back-off, so this repeats."""

    async def is_settled():
        await pass_the_deadline(database_url, past_deadline_by)
        return proxy.logged("probe settled", key=key)

    return eventually(is_settled)


def targets(backend):
    return [each.target for each in backend.received(method="GET")]


def finding(items):
    """A status endpoint that has an item for each of these targets, and nothing else."""

    async def behaviour(exchange):
        exchange.answer(200 if exchange.target in items else 404, items.get(exchange.target, {}))

    return behaviour


async def test_a_found_payment_replays_with_nobody_asking(start, backend):
    probe = {**BY_ORDER["probe"], "headers": {"Authorization": "Bearer probe"}}
    proxy = await start(defaults={**BY_ORDER, "probe": probe})
    target = "/status?order=a%26b%2F%C3%A9%20%7Bkey%7D"
    backend.on("/status", finding({target: b'{"data": [{"amount": 1.10}]}'}))
    body = {"reference": "a&b/é {key}"}
    await lose(proxy, backend, "k", body)
    await eventually(lambda: proxy.logged("probe settled"))

    again = await proxy.pay("k", body)
    assert (again.status, again.body, again.replayed) == (201, b'{"amount": 1.10}', True)
    asked = backend.received(method="GET")
    assert [each.target == target for each in asked] == [True, False, True]  # around a decoy
    assert [each.all("Authorization") for each in asked] == [["Bearer probe"]] * 3
    [entry] = (await proxy.api("GET", "/api/audit")).json["entries"]
    assert (entry["actor"], entry["action"], entry["key"]) == ("probe", "complete", "k")


async def two_claims(proxy, backend, database_url, *, sent_is_lost=True, unsent_at="now()"):
    """One request under two credentials. The proxy of `unsent` died before giving its claim back.

    Returns the attempt that was sent.
    """
    backend.on("/status", finding({}))
    await lose(proxy, backend, "k", ORDER, caller="unsent")
    await sql(database_url, "CREATE TABLE aside AS TABLE idempotency_records")
    await sql(database_url, "DELETE FROM idempotency_records")
    if sent_is_lost:
        await lose(proxy, backend, "k", ORDER, caller="sent")
    else:
        assert (await proxy.pay("k", ORDER, caller="sent")).status == 201
    await sql(database_url, f"UPDATE aside SET claimed_at = {unsent_at}")
    await sql(database_url, "INSERT INTO idempotency_records TABLE aside")
    return backend.received("k")[-1].header("X-Idempotency-Attempt")


def records_become(database_url, *states):
    async def have_those_states():
        await pass_the_deadline(database_url, "1 s")
        rows = await sql(database_url, "SELECT state FROM idempotency_records ORDER BY claimed_at")
        return rows == [(each,) for each in states]

    return eventually(have_those_states)


@pytest.mark.parametrize("sent_is_lost", [False, True])
async def test_an_unsent_claim_does_not_get_another_credentials_payment(
    start, backend, database_url, sent_is_lost
):
    proxy = await start(defaults=BY_ORDER)
    await two_claims(proxy, backend, database_url, sent_is_lost=sent_is_lost)
    backend.on("/status", finding({"/status?order=a": {"data": [{"amount": 1}]}}))
    await records_become(database_url, "completed")
    assert (await proxy.pay("k", ORDER, caller="unsent")).code == "caller_changed"
    assert (await proxy.pay("k", ORDER, caller="sent")).replayed


async def test_an_unsent_claim_is_completed_if_a_retry_could_take_it_over(
    start, backend, database_url
):
    proxy = await start(defaults={**BY_ORDER, "on_doubt": "retry"})
    await two_claims(proxy, backend, database_url)
    backend.on("/status", finding({"/status?order=a": {"data": [{"amount": 1}]}}))
    await records_become(database_url, "completed", "completed")


async def test_a_payment_that_is_found_by_its_attempt_has_no_rival(start, backend, database_url):
    proxy = await start(defaults={"probe": {"path": "/status/{attempt}"}})
    sent = await two_claims(proxy, backend, database_url, unsent_at="claimed_at")
    backend.on("/status", finding({f"/status/{sent}": {"amount": 1}}))
    await records_become(database_url, "in_doubt", "completed")


async def test_a_retry_does_not_wait_for_the_back_off(start, backend, database_url):
    proxy = await start(defaults=BY_ORDER)
    keys = (f"k{number}" for number in itertools.count())

    async def first_retry_gets_the_payment():
        """A retry waits only 2 seconds for its probe, so a stalled machine gets another key."""
        backend.on("/status", answer(500))
        await lose(proxy, backend, key := next(keys))
        await noted(database_url, key, "500")
        far_off = "probe_at = now() + '1h', probed_at = now()"
        await sql(database_url, f"UPDATE idempotency_records SET {far_off} WHERE key = $1", key)
        backend.on("/status", finding({"/status?order=order-1": {"data": [{"id": 7}]}}))
        return (await proxy.pay(key)).json == {"id": 7}

    await eventually(first_retry_gets_the_payment)


async def test_absence_frees_a_key_only_after_deadline_and_absent_after(
    start, backend, database_url
):
    timed = {**BY_ORDER, "probe": {**BY_ORDER["probe"], "absent_after": "10m", "control": False}}
    routes = [{"path": "/payments", **timed}, {"path": "/untimed", **BY_ORDER}]
    proxy = await start(routes=routes)
    backend.on("/status", answer(200, {"data": []}))
    await lose(proxy, backend, "k")
    await lose(proxy, backend, "untimed", path="/untimed")
    for reference in ("", ".", "..", None):
        await lose(proxy, backend, f"unusable {reference!r}", {"reference": reference})

    await pass_the_deadline(database_url, "9m")
    assert (await proxy.pay("k")).code == "outcome_unknown"
    await noted(database_url, "k", "could still take effect")

    await settled(proxy, database_url, "k", "11m")
    assert (await proxy.pay("k")).status == 201
    assert (await proxy.pay("untimed", path="/untimed")).code == "outcome_unknown"
    for reference in ("", ".", "..", None):
        key = f"unusable {reference!r}"
        assert (await proxy.pay(key, {"reference": reference})).code == "outcome_unknown"
        await noted(database_url, key, "not asked")
    assert set(targets(backend)) == {"/status?order=order-1"}


async def test_a_not_found_that_was_asked_too_early_is_not_believed_later(
    start, backend, database_url
):
    proxy = await start(defaults={"probe": {"path": "/status/{attempt}", "absent_after": "10m"}})
    backend.on("/status", gate := Gate(then=answer(404)))
    await lose(proxy, backend, "k")
    await gate.reached()
    backend.on("/status", Gate())
    await sql(database_url, "UPDATE idempotency_records SET deadline_at = now() - interval '1h'")
    gate.open()
    await noted(database_url, "k", "could still take effect")


async def test_absence_proves_nothing_if_the_backend_knows_another_name(
    start, backend, database_url
):
    def probing(path, **fields):
        return {"probe": {"path": path, "absent_after": "1s"}, **fields}

    proxy = await start(
        routes=[
            {"path": "/payments", **probing("/status/{key}")},
            {"path": "/retried", **probing("/status/{attempt}", on_doubt="retry")},
        ]
    )
    backend.on("/status/%22as-sent%22", answer(200, {"id": 1}))
    backend.on("/status/bare", answer(200, {"id": 2}))
    backend.on("/status", answer(404))
    for key in ('"as-sent"', '"bare"'):
        await lose(proxy, backend, key)
    for _ in range(2):
        await lose(proxy, backend, "twice", path="/retried")
    await pass_the_deadline(database_url, "1h")

    await eventually(lambda: len(proxy.logged("probe settled")) == 2)
    assert [(await proxy.pay(key)).json for key in ("as-sent", "bare")] == [{"id": 1}, {"id": 2}]
    await noted(database_url, "twice", "earlier attempt")


async def test_proxies_share_a_backlog_of_a_renamed_route(start, backend, database_url):
    routes = [{"name": "old", "path": "/payments"}, {"path": "/plain"}]
    first = await start(routes=routes)
    backend.default = reset
    await asyncio.gather(*(first.pay(f"k{number}") for number in range(100)))
    await first.pay("no probe", path="/plain")

    backend.on("/status", answer(200, {"id": 1}))
    routes[0] |= {"name": "new", "probe": {"path": "/status/{key}", "control": False}}
    second = await start(routes=routes)
    await first.reconfigure(routes=routes)
    await eventually(
        lambda: len(first.logged("probe settled") + second.logged("probe settled")) == 100
    )
    assert sorted(targets(backend)) == sorted(f"/status/k{number}" for number in range(100))
    untouched = "SELECT key FROM idempotency_records WHERE probes = 0 AND probe_at IS NULL"
    assert [key for (key,) in await sql(database_url, untouched)] == ["no probe"]


def knowing(*paid, **headers):
    """A status endpoint that has these keys, for whoever asks with these headers."""

    async def behaviour(exchange):
        is_right = all(exchange.header(name) == value for name, value in headers.items())
        exchange.answer(
            200 if is_right and exchange.path.split("/")[-1] in paid else 404, {"id": 1}
        )

    return behaviour


async def test_a_control_must_find_a_like_payment_before_a_key_is_freed(
    start, backend, database_url
):
    probe = {"path": "/status/{key}", "headers": {"Tenant": "{tenant}"}, "absent_after": "10m"}
    route = {"name": "all", "path": "/pay/**", "remember": {"tenant": "body:tenant"}}
    proxy = await start(routes=[{**route, "probe": probe}])
    backend.on("/status", knowing("elsewhere"))
    eu = {"path": "/pay/card", "headers": {"Host": "eu.example"}}
    await proxy.pay("elsewhere", {"tenant": "a"}, **eu | {"path": "/pay/cash"})
    for key in ("k", "INV/17"):
        await lose(proxy, backend, key, {"tenant": "a"}, **eu)
    await noted(database_url, "k", "could still take effect")
    await pass_the_deadline(database_url, "1h")
    await noted(database_url, "k", "no control")

    await proxy.pay("known", {"tenant": "a"}, **eu)
    for number in range(5):
        await proxy.pay(f"other-{number}", {"tenant": "b"}, **eu)

    async def probed_again(words):
        await pass_the_deadline(database_url, "1h")
        query = "SELECT probe_result FROM idempotency_records WHERE key = 'k'"
        return words in (await sql(database_url, query))[0][0]

    await eventually(lambda: probed_again("control failed"))
    assert await proxy.metric("idempotency_probe_control_failing", route="all") == 1
    assert len(await eventually(lambda: proxy.logged("failed its control"))) == 1

    backend.on("/status", knowing("known", Host="eu.example", Tenant="a"))
    await settled(proxy, database_url, "k", "1h")
    assert await proxy.metric("idempotency_probe_control_failing", route="all") == 0

    # The endpoint has yet to show that it can find a key with a slash.
    forget = "UPDATE idempotency_records SET probe_result = NULL WHERE key = 'INV/17'"
    await sql(database_url, forget)
    await pass_the_deadline(database_url, "1h")
    await noted(database_url, "INV/17", "no control")


async def test_a_borrowed_credential_serves_only_its_own_matching_retry(
    start, backend, database_url
):
    probe = {"path": "/status/{key}", "borrow": "Authorization", "absent_after": "1m"}
    proxy = await start(defaults={"probe": probe | {"control": True}})
    backend.on("/status", knowing("of-a", "of-b"))
    await proxy.pay("of-b", caller="secret-b")
    await lose(proxy, backend, "k", caller="secret-a")
    await pass_the_deadline(database_url, "1h")
    assert (await proxy.pay("k", {"other": 1}, caller="secret-a")).code == "key_reused"
    assert targets(backend) == []

    assert (await proxy.pay("k", caller="secret-a")).code == "outcome_unknown"
    await noted(database_url, "k", "no control")
    await proxy.pay("of-a", caller="secret-a")

    async def is_forwarded():
        return (await proxy.pay("k", caller="secret-a")).status == 201

    await eventually(is_forwarded)
    assert set(targets(backend)) == {"/status/k", "/status/of-a"}
    assert {each.header("Authorization") for each in backend.received(method="GET")} == {
        "Bearer secret-a"
    }
    assert "secret-a" not in proxy.log


async def test_a_query_only_reads_and_a_failure_is_stored_only_in_time(
    start, backend, database_url, server_url
):
    async with fresh_database(server_url) as ledger:
        rows = "VALUES ('it''s', 'failed'), ('it''s', 'paid'), ('declined', 'failed')"
        await sql(ledger, f"CREATE TABLE payments (reference, status) AS {rows}")
        await sql(ledger, "CREATE SEQUENCE written")
        outcomes = [
            {"body": {"status": "paid"}, "then": "store"},
            {"body": {"status": "failed"}, "then": "store", "as": 402},
        ]

        def route(path, query):
            probe = {"database_url": ledger, "sql": query, "outcomes": outcomes}
            return {"path": path, "probe": probe | {"absent_after": "10m"}}

        proxy = await start(
            defaults={"remember": {"order": "body:reference"}},
            routes=[
                route("/payments", "SELECT status FROM payments WHERE reference = {order}; -- ok"),
                route("/writing", "SELECT nextval('written'), {order} AS status"),
                route("/casting", "SELECT {order}::int AS status"),
                route(
                    "/endless", "SELECT 'failed' AS status, {order}, generate_series(1, 1000000000)"
                ),
            ],
        )
        for order in ("it's", "declined"):
            await lose(proxy, backend, order, {"reference": order})
        for name in ("writing", "casting", "endless"):
            await lose(proxy, backend, name, {"reference": "private"}, path=f"/{name}")
        await noted(database_url, "it's", "has the payment")
        await noted(database_url, "declined", "could still take effect")
        await noted(database_url, "writing", "read-only")
        await noted(database_url, "casting", "22P02")
        await noted(database_url, "endless", "too much")

        await pass_the_deadline(database_url, "1h")
        await eventually(lambda: proxy.logged("probe settled", key="declined"))
        again = await proxy.pay("declined", {"reference": "declined"})
        assert (again.status, again.json) == (402, {"status": "failed"})
        quoting = "SELECT FROM idempotency_records WHERE probe_result LIKE '%private%'"
        assert await sql(database_url, quoting) == []


async def test_a_429_pauses_its_own_route_alone(start, backend, database_url):
    def route(name):
        return {"path": f"/{name}", "probe": {"path": f"/status/{name}/{{key}}", "control": False}}

    proxy = await start(routes=[route("busy"), route("calm")])
    backend.on("/status/busy", answer(429, headers={"Retry-After": "300"}))
    backend.on("/status/calm", answer(200, {"id": 1}))
    await lose(proxy, backend, "first", path="/busy")
    await noted(database_url, "first", "429")
    await lose(proxy, backend, "second", path="/busy")
    await lose(proxy, backend, "third", path="/calm")
    await eventually(lambda: proxy.logged("probe settled", key="third"))
    assert (await proxy.pay("second", path="/busy")).code == "outcome_unknown"
    await noted(database_url, "second", "pause")
    assert targets(backend) == ["/status/busy/first", "/status/calm/third"]


async def test_found_is_believed_only_if_a_decoy_is_not_found(start, backend, database_url):
    proxy = await start(routes=[{"name": "pay", "path": "/payments", **BY_ORDER}])
    paid = {"data": [{"id": 7, "status": "paid"}]}

    def answering_decoys(status, body):
        async def behaviour(exchange):
            exchange.answer(*((200, paid) if exchange.target.endswith("=A-1") else (status, body)))

        return behaviour

    async def is_refused_with(words):
        assert (await proxy.pay("k", {"reference": "A-1"})).code == "outcome_unknown"
        return (
            words
            in (
                await sql(
                    database_url, "SELECT probe_result FROM idempotency_records WHERE key = 'k'"
                )
            )[0][0]
        )

    backend.on("/status", answering_decoys(200, paid))
    await lose(proxy, backend, "k", {"reference": "A-1"})
    await noted(database_url, "k", "never existed")
    assert await proxy.metric("idempotency_probe_control_failing", route="pay") == 1
    backend.on("/status", answering_decoys(500, {}))
    await eventually(lambda: is_refused_with("for a decoy, the backend answered 500"))
    # The newest payment, which a backend that ignores the filter returns, need not be paid.
    backend.on("/status", answering_decoys(200, {"data": [{"status": "declined"}]}))
    await eventually(lambda: is_refused_with("never existed"))

    async def is_replayed():
        return (await proxy.pay("k", {"reference": "A-1"})).replayed

    backend.on("/status", answering_decoys(200, {"error": "no such order"}))
    await eventually(is_replayed)
    assert await proxy.metric("idempotency_probe_control_failing", route="pay") == 0


async def test_a_probe_that_names_only_the_caller_settles_nothing(start, backend, database_url):
    rule = {"scope": "header:Shop", "remember": {"shop": "header:Shop"}}
    proxy = await start(defaults=rule | {"probe": {"path": "/status/{shop}"}})
    backend.on("/status", answer(200, {"id": 1}))
    await lose(proxy, backend, "k", headers={"Shop": "a"})
    await noted(database_url, "k", "names only the caller")


async def test_a_decoy_passes_an_endpoint_that_checks_its_other_filters(start, backend):
    body = {"reference": "A-1", "day": "2026-03-01", "currency": "eur", "amount": 25}
    remember = {name: f"body:{name}" for name in body}
    probe = {"path": "/status?day={day}&currency={currency}&sum={amount}&order={reference}"}
    proxy = await start(defaults={"remember": remember, "probe": probe})

    async def strict(exchange):
        checked, _, order = exchange.target.partition("&order=")
        is_valid = checked == "/status?day=2026-03-01&currency=eur&sum=25"
        exchange.answer(400 if not is_valid else 200 if order == "A-1" else 404, {"id": 7})

    backend.on("/status", strict)
    await lose(proxy, backend, "k", body)
    await eventually(lambda: proxy.logged("probe settled"))
    assert (await proxy.pay("k", body)).json == {"id": 7}
    assert len(set(targets(backend))) == 2


async def test_another_backends_doubt_waits_for_a_payment_that_went_there(
    start, backend, database_url
):
    probe = {"path": "/status/{key}", "absent_after": "1m"}
    first = await start(routes=[{"name": "pay", "path": "/payments", "probe": probe}])
    backend.on("/status", answer(500))
    await first.pay("theirs")
    for key in ("paid", "unpaid"):
        await lose(first, backend, key)
    await first.stop()
    second = await start(
        routes=[{"name": "pay", "path": "/payments", "probe": probe}],
        upstream={"url": f"{backend.url}/v2"},
    )
    await second.pay("ours")

    async def have_results(count, words):
        await pass_the_deadline(database_url, "1h")
        query = "SELECT FROM idempotency_records WHERE probe_result LIKE '%' || $1 || '%'"
        return len(await sql(database_url, query, words)) == count

    backend.on("/v2/status", knowing("ours", "paid"))
    await eventually(lambda: have_results(2, "another upstream.url"))
    assert not second.logged("probe settled")
    assert await second.metric("idempotency_probe_control_failing", route="pay") == 0

    backend.on("/v2/status", knowing("ours", "theirs", "paid"))
    for key, action in ("paid", "complete"), ("unpaid", "release"):
        [entry] = await settled(second, database_url, key, "1h")
        assert entry["action"] == action


async def test_a_retry_gets_the_probes_own_answer(start, backend, database_url):
    body = {"id": "{item.id}", "total": "{item.sums.0}", "note": "{order} is {item.id}"}
    given = {"headers": {"Location": "/orders/{order}", "X-Id": "{item.id}"}, "body": body}
    outcomes = [{"body": {"status": "paid"}, "then": "store"}]
    probe = {"path": "/status/{key}", "status": 303, "answer": given, "outcomes": outcomes}
    proxy = await start(defaults={**BY_ORDER, "probe": probe})
    items = {
        "/status/whole": b'{"status": "paid", "id": 7, "sums": [1.10]}',
        "/status/lacking": {"status": "paid", "id": 8},
        "/status/broken": {"status": "paid", "id": "9\r\nX: y", "sums": [1]},
    }
    backend.on("/status", finding(items))
    for key in ("whole", "lacking", "broken"):
        await lose(proxy, backend, key, {"reference": 'a/"b"'})
    await noted(database_url, "lacking", "no value for {item.sums.0}")
    await noted(database_url, "broken", "cannot stand in X-Id")
    await eventually(lambda: proxy.logged("probe settled", key="whole"))
    again = await proxy.pay("whole", {"reference": 'a/"b"'})
    assert (again.status, again.header("Location")) == (303, "/orders/a%2F%22b%22")
    assert again.json == {"id": 7, "total": 1.1, "note": 'a/"b" is 7'}
    assert b"1.10" in again.body
    assert len(proxy.logged("probe settled")) == 1
