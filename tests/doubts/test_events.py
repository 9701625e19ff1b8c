"""`notify` and `retention`, through a running proxy."""

import asyncio
import base64

from standardwebhooks import Webhook

from tests.rig import Backend, Gate, answer, eventually, reset, sql

SECRET = "whsec_" + base64.b64encode(b"s" * 32).decode()
KEYS = {"keys": [base64.b64encode(b"k" * 32).decode()]}


def events(receiver):
    """By webhook-id, once their signatures hold."""
    found = {}
    for each in receiver.ledger:
        headers = {name.decode().lower(): value.decode() for name, value in each.headers}
        event = Webhook(SECRET).verify(each.body, headers)
        assert found.setdefault(headers["webhook-id"], event) == event
    return list(found.values())


async def test_each_receiver_gets_its_events_whatever_another_does(start, backend, database_url):
    rule = {"remember": {"order": "body:reference"}, "on_doubt": "retry"}
    proxy = await start(defaults=rule, encryption=KEYS)
    async with Backend() as shop, Backend() as stalled:
        stalled.default = Gate()
        shop.script(answer(503))
        notify = [
            {"url": stalled.url, "secret": SECRET, "events": "doubt.settled"},
            {"url": f"{shop.url}/hooks?a=b", "secret": SECRET},
        ]
        await proxy.reconfigure(notify=notify, retention={"events": "1s"})
        await proxy.pay("never in doubt")
        backend.script(reset)
        assert (await proxy.pay("k", {"reference": "A-17"})).code == "upstream_failed"
        assert (await proxy.pay("k", {"reference": "A-17"})).status == 201

        await eventually(lambda: len(shop.ledger) == 3 and stalled.ledger)
        opened, settled = sorted(events(shop), key=lambda event: event["timestamp"])
        attempt = backend.received("k")[0].header("X-Idempotency-Attempt")
        about = {"key": "k", "route": "payments", "attempt": attempt}
        about["remembered"] = {"order": "A-17"}
        assert opened["type"] == "doubt.opened" and about.items() < opened["data"].items()
        assert settled["data"] == about | {"action": "retry", "status": None, "actor": "proxy"}
        assert events(stalled) == [settled]
        assert shop.ledger[0].target == "/hooks?a=b"

        async def only_the_undelivered_one():
            rows = await sql(database_url, "SELECT remembered FROM idempotency_events")
            return len(rows) == 1 and rows

        [[sealed]] = await eventually(only_the_undelivered_one)
        assert b"A-17" not in sealed


async def test_a_receiver_that_answers_at_length_has_taken_the_event(start, backend, database_url):
    async with Backend() as shop:
        shop.default = answer(200, b"x" * 2**21)
        notify = [{"url": shop.url, "secret": SECRET}]
        proxy = await start(notify=notify, retention={"events": "1s"})
        backend.script(reset)
        assert (await proxy.pay("k")).code == "upstream_failed"

        async def none_is_undelivered():
            return shop.ledger and not await sql(database_url, "SELECT FROM idempotency_events")

        await eventually(none_is_undelivered)
        assert [event["type"] for event in events(shop)] == ["doubt.opened"]


async def test_a_hanging_event_holds_up_no_other(start, backend, database_url):
    async with Backend() as shop:
        shop.default = answer(200)
        shop.script(hanging := Gate(then=answer(200)))
        proxy = await start()
        backend.default = reset
        # The doubts open first, so that only their delivery must fit within the event's timeout.
        await asyncio.gather(*(proxy.pay(f"k{number}") for number in range(71)))
        await proxy.reconfigure(notify=[{"url": shop.url, "secret": SECRET}])
        await hanging.reached()

        async def delivered(count):
            return await proxy.metric("idempotency_events_total", result="delivered") == count

        await eventually(lambda: delivered(70))
        # Had the others waited for it, it would have timed out first.
        assert await proxy.metric("idempotency_events_total", result="failed") == 0
        hanging.open()
        await eventually(lambda: delivered(71))
        assert {each.header("User-Agent") for each in shop.ledger} == {"idempotency-proxy"}


async def test_retry_after_delays_the_event_and_pauses_its_receiver(start, backend, database_url):
    async with Backend() as busy, Backend() as calm:
        busy.default, calm.default = answer(429, headers={"Retry-After": "1800"}), answer(200)
        proxy = await start(notify=[{"url": each.url, "secret": SECRET} for each in (busy, calm)])
        backend.default = reset
        await proxy.pay("first")
        put_off = "SELECT FROM idempotency_events WHERE due_at - queued_at >= '1800s'"
        await eventually(lambda: sql(database_url, put_off))
        for count in range(2, 6):  # One after another, so that the busy one has its turns too.
            await proxy.pay(f"k{count}")
            await eventually(lambda count=count: len(calm.ledger) == count)
        assert len(busy.ledger) == 1
