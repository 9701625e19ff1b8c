"""What an operator's decision means for callers, through running proxies."""

import asyncio
import base64
from signal import SIGCONT, SIGSTOP

from tests.admin.desk import WHY
from tests.rig import Connection, Gate, eventually, reset, sql

SMUGGLED = "é\r\n0\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfake"


async def record_of(proxy, key):
    [record] = (await proxy.api("GET", f"/api/records?key={key}")).json["records"]
    return record


async def decide(proxy, action, key, **fields):
    record = await record_of(proxy, key)
    return await proxy.api("POST", f"/api/records/{record['id']}/{action}", WHY | fields)


async def test_an_operators_answer_is_replayed_whole_and_keeps_the_connection_in_step(
    proxy, backend
):
    answers = {
        "smuggled": {"status": 201, "headers": {"X-Note": " a: b\t"}, "body": SMUGGLED},
        "no-content": {"status": 204},
        "not-modified": {"status": 304},
        "empty": {"status": 200},
        "declined": {"status": 402, "body": "no"},
    }
    backend.default = reset
    for key, answer in answers.items():
        await proxy.pay(key, "{}", caller=None)
        assert (await decide(proxy, "complete", key, **answer)).status == 200

    async with Connection(proxy.port) as connection:
        for key, answer in [*answers.items()] * 2:
            connection.send("POST", "/payments", {"Idempotency-Key": key}, "{}")
            reply = await connection.reply()
            assert (reply.status, reply.replayed) == (answer["status"], True)
            assert reply.body == answer.get("body", "").encode()
            assert reply.header("X-Note") == ("a: b" if key == "smuggled" else None)
    assert len(backend.ledger) == len(answers)


async def test_under_encryption_an_operator_reads_and_writes_sealed_values(
    start, backend, database_url
):
    old, new = (base64.b64encode(bytes([number]) * 32).decode() for number in (1, 2))
    proxy = await start(encryption={"keys": [old]}, defaults={"remember": {"o": "body:reference"}})
    backend.script(reset)
    await proxy.pay("key")
    await proxy.reconfigure(encryption={"keys": [new, old]})
    assert (await record_of(proxy, "key"))["remembered"] == {"o": "order-1"}

    assert (await decide(proxy, "complete", "key", status=201, body="pay_7")).status == 200
    [[stored]] = await sql(database_url, "SELECT remembered || answer FROM idempotency_records")
    assert b"order-1" not in stored and b"pay_7" not in stored
    assert (await proxy.pay("key")).body == b"pay_7"

    assert (await decide(proxy, "erase", "key")).status == 200
    assert (await proxy.pay("key")).code == "response_unavailable"
    assert len(backend.ledger) == 1
    assert len(proxy.logged("an operator decided", actor="alice", key="key")) == 2


async def test_a_late_success_after_a_forced_release_is_logged_audited_and_counted(start, backend):
    paused, other = await asyncio.gather(start(database={"lease": "3s"}), start())
    gate = Gate()
    backend.script(gate, gate)
    payments = [asyncio.create_task(paused.pay(key)) for key in ("released", "completed")]
    await gate.reached(2)
    paused.signal(SIGSTOP)

    async def both_are_in_doubt():
        return len((await other.api("GET", "/api/records?state=in_doubt")).json["records"]) == 2

    await eventually(both_are_in_doubt)
    assert (await decide(other, "release", "released")).code == "force_required"
    assert (await decide(other, "release", "released", force=True)).status == 200
    assert (await decide(other, "complete", "completed", status=200, body="mine")).status == 200
    gate.open()
    paused.signal(SIGCONT)
    assert [(await payment).status for payment in payments] == [201, 201]

    [line] = await eventually(lambda: paused.logged("late success"))
    attempt = backend.received("released")[0].header("X-Idempotency-Attempt")
    assert (line["level"], line["key"], line["attempt"]) == ("error", "released", attempt)
    entries = (await other.api("GET", "/api/audit")).json["entries"]
    assert [entry["action"] for entry in entries] == ["late_success", "complete", "release"]
    assert entries[0]["attempt"] == attempt
    assert await paused.metric("idempotency_late_successes_total") == 1
    assert (await paused.api("GET", "/api/overview")).json["late_successes"] == 1
    assert (await other.pay("completed")).body == b"mine"
