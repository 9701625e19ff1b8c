"""An attempt whose backend, caller or proxy fails."""

import asyncio
from signal import SIGCONT, SIGSTOP

import pytest

from tests.rig import Connection, Gate, answer, eventually, half_answer, raw, reset, sql

SHORT_LEASE = {"lease": "1s"}


async def wait_for_code(proxy, key, code):
    async def has_code():
        return (await proxy.pay(key)).code == code

    await eventually(has_code)


async def test_an_unknown_outcome_holds_the_key_past_its_ttl(start, backend):
    proxy = await start(defaults={"ttl": "1ms"})
    failures = [reset, half_answer, raw(b""), raw(b"nonsense\r\n\r\n")]
    failures.append(raw(b"HTTP/1.1 500 Oops\r\nContent-Length: 9\r\n\r\n"))
    for number, failure in enumerate(failures):
        backend.script(failure)
        lost, retry = [await proxy.pay(f"k{number}") for _ in range(2)]
        assert (lost.status, lost.code) == (502, "upstream_failed")
        assert (retry.status, retry.code) == (409, "outcome_unknown")
        assert all("Keep this key" in reply.json["detail"] for reply in (lost, retry))
    assert len(backend.ledger) == await proxy.metric("idempotency_in_doubt") == len(failures)
    assert await proxy.metric("idempotency_in_doubt_oldest_seconds") > 0


async def test_a_request_that_never_left_frees_its_key(proxy, backend):
    await backend.stop()
    assert (await proxy.pay("k")).code == "upstream_unreachable"
    await backend.start()
    assert (await proxy.pay("k")).status == 201


async def test_an_idle_connection_is_not_reused_past_keepalive(start, backend):
    for keepalive, is_reused in (("1m", True), ("0s", False), ("50ms", False)):
        proxy, before = await start(upstream={"keepalive": keepalive}), backend.connections
        await proxy.pay(f"first {keepalive}")
        if not is_reused:
            await eventually(backend.ledger[-1].writer.is_closing)
        await proxy.pay(f"second {keepalive}")
        assert backend.connections - before == (1 if is_reused else 2)


@pytest.mark.parametrize("late_result", [answer(201, b"late"), reset], ids=["success", "reset"])
async def test_a_late_result_does_not_touch_the_next_request_on_its_connection(
    start, backend, database_url, late_result
):
    routes = [{"path": "/payments", "timeout": "50ms"}, {"path": "/patient", "timeout": "1h"}]
    proxy = await start(routes=routes)
    backend.script(first := Gate(late_result), second := Gate(answer(201, b"second")))
    async with Connection(proxy.port) as connection:
        connection.send("POST", "/payments", {"Idempotency-Key": "first"})
        assert (await connection.reply()).code == "upstream_timeout"
        await first.reached()
        connection.send("POST", "/patient", {"Idempotency-Key": "second"})
        await second.reached()
        first.open()
        ended = "SELECT key FROM idempotency_records WHERE state <> 'in_flight'"
        await eventually(lambda: sql(database_url, ended))
        second.open()
        assert (await connection.reply()).body == b"second"


async def test_an_attempt_outlives_its_caller_and_many_leases(start, backend, database_url):
    # The second route never times out, so its caller is sure to hang up first.
    routes = [{"path": "/payments", "timeout": "200ms"}, {"path": "/patient", "timeout": "1h"}]
    proxy = await start(routes=routes, defaults={"wait": "0s"}, database=SHORT_LEASE)
    backend.default = gate = Gate()
    assert (await proxy.pay("timed-out")).code == "upstream_timeout"
    leaving = asyncio.create_task(proxy.pay("hung-up", path="/patient"))
    await gate.reached(2)
    assert leaving.cancel()

    renewed = "SELECT bool_and(lease_until > claimed_at + '3s') FROM idempotency_records"

    async def leases_were_renewed():
        return (await sql(database_url, renewed))[0][0]

    await eventually(leases_were_renewed)
    await wait_for_code(proxy, "timed-out", "in_progress")
    gate.open()
    for key, path in (("timed-out", "/payments"), ("hung-up", "/patient")):

        async def is_replayed(key=key, path=path):
            return (await proxy.pay(key, path=path)).replayed

        await eventually(is_replayed)
    assert len(backend.ledger) == 2


@pytest.mark.parametrize("timeout", ["300ms", "1s", "30s"])
async def test_the_deadline_ends_in_doubt_and_closes_the_connection(start, backend, timeout):
    proxy = await start(defaults={"deadline": "1s", "timeout": timeout, "wait": "10s"})
    backend.script(gate := Gate())
    assert (await proxy.pay("k")).code == "upstream_timeout"
    assert (await proxy.pay("k")).code == "outcome_unknown"
    await eventually(backend.ledger[0].writer.is_closing)
    gate.open()


async def test_nothing_is_sent_on_a_claim_that_is_acknowledged_after_the_deadline(
    start, backend, link
):
    proxy = await start(defaults={"deadline": "1ms"}, database={"url": link.url})
    link.delay_s = 0.01
    assert (await proxy.pay("slow-claim")).code == "upstream_unreachable"
    assert not backend.ledger


async def test_the_caller_is_answered_only_after_the_commit(start, backend, link):
    proxy = await start(database={"url": link.url, "timeout": "20s"})
    backend.script(answer(201, b"the-answer"))
    trap = link.hold(b"the-answer")
    call = asyncio.create_task(proxy.pay("k"))
    await trap.sprung()
    assert (await proxy.pay("k")).code == "in_progress"  # a later request has been through it
    assert not call.done()
    await trap.deliver()
    assert (await call).body == b"the-answer"


async def test_a_silent_owner_leaves_doubt_which_only_it_can_clear(start, backend):
    killed, paused, other = await asyncio.gather(*(start(database=SHORT_LEASE) for _ in range(3)))
    backend.default = gate = Gate()
    backend.script(refusal := Gate(then=answer(402)))
    refused = asyncio.create_task(paused.pay("refused"))
    await refusal.reached()
    lost, paid = asyncio.create_task(killed.pay("lost")), asyncio.create_task(paused.pay("paid"))
    await gate.reached(2)
    paused.signal(SIGSTOP)
    await killed.kill()
    await asyncio.gather(lost, return_exceptions=True)
    for key in ("lost", "paid", "refused"):
        await wait_for_code(other, key, "outcome_unknown")

    paused.signal(SIGCONT)
    await wait_for_code(other, "paid", "in_progress")
    gate.open()
    refusal.open()
    assert (await paid).body == (await other.pay("paid")).body
    assert ((await refused).status, (await other.pay("refused")).status) == (402, 201)
    assert (await other.pay("lost")).code == "outcome_unknown"
    assert [len(backend.received(key)) for key in ("lost", "paid")] == [1, 1]


async def test_on_doubt_retry(start, backend, database_url):
    proxy = await start(defaults={"on_doubt": "retry", "ttl": "1h"})
    backend.script(reset, answer(409), reset)
    assert [(await proxy.pay("k")).status for _ in range(2)] == [502, 409]
    assert (await proxy.pay("k", {"other": 1})).code == "key_reused"  # the 409 freed nothing
    assert (await proxy.pay("old")).status == 502

    backend.script(gate := Gate())
    retries = [asyncio.create_task(proxy.pay("k")) for _ in range(8)]
    await eventually(lambda: sum(retry.done() for retry in retries) == 7)
    gate.open()
    assert sorted(reply.status for reply in await asyncio.gather(*retries)) == [201] + [409] * 7
    assert len({each.header("X-Idempotency-Attempt") for each in backend.received("k")}) == 3

    await sql(database_url, "UPDATE idempotency_records SET claimed_at = now() - '1h'::interval")
    assert (await proxy.pay("old")).code == "outcome_unknown"


async def test_on_doubt_expire(start, backend, database_url):
    proxy = await start(defaults={"on_doubt": "expire", "ttl": "1h"})
    backend.script(reset)
    assert [(await proxy.pay("k")).status for _ in range(2)] == [502, 409]
    await sql(
        database_url, "UPDATE idempotency_records SET expires_at = expires_at - '1h'::interval"
    )
    assert (await proxy.pay("k")).status == 201


OUT_OF_MEMORY_AFTER_THE_WRITE = """
from proxy.http import client

def fail(*_):
    raise MemoryError

client.Exchange = fail
"""


async def test_an_unexpected_error_is_no_proof_that_nothing_was_sent(start, backend, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OUT_OF_MEMORY_AFTER_THE_WRITE)
    proxy = await start(env={"PYTHONPATH": str(tmp_path)})
    codes = [(await proxy.pay("k")).code for _ in range(2)]
    await eventually(lambda: backend.ledger)
    assert (codes, len(backend.ledger)) == (["upstream_failed", "outcome_unknown"], 1)


OUTAGE_AFTER_THE_ATTEMPT = """
from proxy.store import Unavailable, events

async def fail(*_):
    raise Unavailable("no answer in time")

events.Events.try_to_announce = fail
"""


async def test_an_outage_after_an_attempt_does_not_forward_its_request_again(
    start, backend, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(OUTAGE_AFTER_THE_ATTEMPT)
    proxy = await start(defaults={"on_outage": "forward"}, env={"PYTHONPATH": str(tmp_path)})
    backend.script(reset)
    codes = [(await proxy.pay("k")).code for _ in range(2)]
    assert (codes, len(backend.ledger)) == (["upstream_failed", "outcome_unknown"], 1)
