"""`mode: shadow` forwards everything, changes no answer, and counts what enforcing would do."""

import asyncio
import uuid

from tests.rig import Gate, answer, eventually, reset, sql

SHADOW = {"mode": "shadow"}
ROWS = "SELECT xmin::text, * FROM idempotency_records ORDER BY key"


async def counted(proxy, **expected):
    """Waits, since the counters are updated after the response."""

    async def holds():
        name = "idempotency_shadow_total"
        counts = {
            each: await proxy.metric(name, route="payments", outcome=each) for each in expected
        }
        return counts == expected

    await eventually(holds)


async def stored(database_url, key):
    query = "SELECT FROM idempotency_records WHERE key = $1 AND state = 'completed'"
    await eventually(lambda: sql(database_url, query, key))


async def test_it_counts_and_its_first_answers_replay_once_enforced(start, backend, database_url):
    proxy = await start(defaults={**SHADOW, "scope_required": True, "max_key_length": 10})
    # Prometheus sees the first duplicate only if it saw a zero before.
    zero = b'idempotency_shadow_total{outcome="replayed",route="payments"} 0.0'
    assert zero in (await proxy.api("GET", "/metrics")).body
    first = await proxy.pay("key")
    await stored(database_url, "key")
    replies = [
        first,
        await proxy.pay("key"),
        await proxy.pay("key", {"amount": 5}),
        await proxy.pay(None),
        await proxy.pay("far-too-long"),
        await proxy.pay("anonymous", caller=None),
    ]
    assert [reply.json for reply in replies] == [{"id": f"pay_{n}"} for n in range(1, 7)]
    assert not any(reply.replayed for reply in replies)
    await counted(
        proxy, forwarded=1, replayed=1, key_reused=1, key_missing=1, key_invalid=1, scope_missing=1
    )

    # A concurrent duplicate is seen, and is not made to wait.
    gate = Gate()
    backend.script(gate)
    slow = asyncio.create_task(proxy.pay("twice"))
    await gate.reached()
    assert (await proxy.pay("twice")).status == 201
    await counted(proxy, in_progress=1)
    gate.open()
    assert (await slow).status == 201

    await proxy.reconfigure(defaults={"mode": "enforce"})
    replay = await proxy.pay("key")
    assert (replay.replayed, replay.body) == (True, first.body)
    assert len(backend.ledger) == 8


async def test_it_makes_no_doubt_alters_no_record_and_never_times_out(start, backend, database_url):
    proxy = await start()
    await proxy.pay("paid")
    backend.script(reset)
    await proxy.pay("doubtful")
    before = await sql(database_url, ROWS)
    await proxy.reconfigure(defaults={**SHADOW, "timeout": "50ms", "deadline": "50ms"})

    assert [(await proxy.pay(key)).status for key in ("paid", "doubtful")] == [201, 201]
    await counted(proxy, replayed=1, outcome_unknown=1)
    backend.script(answer(504), answer(500), reset)
    assert [(await proxy.pay(key)).status for key in "abc"] == [504, 500, 502]

    gate = Gate()
    backend.script(gate)
    slow = asyncio.create_task(proxy.pay("slow"))
    await gate.reached()
    await counted(proxy, forwarded=4)
    await sql(database_url, "SELECT pg_sleep(0.1)")  # past its timeout and deadline
    assert await sql(database_url, ROWS) == before  # an open request has no claim either
    gate.open()
    assert (await slow).status == 201
    await stored(database_url, "slow")
    assert (await sql(database_url, ROWS))[:-1] == before


async def test_past_a_limit_it_streams_uncounted(start, backend, database_url):
    limits = {"request_body": "1KiB", "response_body": "1KiB", "in_flight": 1}
    proxy = await start(defaults=SHADOW, limits=limits)
    large = bytes(range(256)) * 1000
    gate = Gate(then=answer(201, large))
    backend.script(answer(201), gate)
    assert (await proxy.pay("large-request", large)).status == 201
    assert backend.ledger[0].body == large

    only_place = asyncio.create_task(proxy.pay("large-answer"))
    await gate.reached()
    assert (await proxy.pay("one-too-many")).status == 201
    gate.open()
    assert (await only_place).body == large
    await counted(proxy, forwarded=1)
    assert await proxy.metric("idempotency_shadow_total") == 1
    assert await proxy.stop() == 0
    assert await sql(database_url, "SELECT FROM idempotency_records") == []


async def test_it_counts_retries_after_an_unknown_outcome_or_a_new_token(
    start, backend, database_url
):
    proxy, key = await start(defaults=SHADOW), str(uuid.uuid4())
    backend.script(reset, answer(500), answer(400))
    for each in ("lost", "failed", "refused"):
        await proxy.pay(each)
    assert {(await proxy.pay(each)).status for each in ("lost", "failed", "refused")} == {201}
    assert [(await proxy.pay(key, caller=caller)).status for caller in "ab"] == [201, 201]
    await counted(proxy, forwarded=5, outcome_unknown=2, caller_changed=1)

    backend.script(reset)
    await proxy.pay("only noted")
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_shadow_doubts OFFSET 2"))
    assert await proxy.metric("idempotency_in_doubt") == 0
    await proxy.reconfigure(defaults={"mode": "enforce"})
    assert (await proxy.pay("only noted")).status == 201


async def test_no_answer_depends_on_the_database_or_the_authorizer(start, backend, link):
    # A request that waited for this database would outlast the test's patience.
    proxy = await start(defaults=SHADOW, database={"url": link.url, "timeout": "10m"})
    link.freeze()
    assert [(await proxy.pay("frozen")).status for _ in range(2)] == [201, 201]
    link.thaw()
    await counted(proxy, forwarded=1, replayed=1)

    await proxy.reconfigure(defaults={"authorize": {"path": "/whoami"}})
    for verdict, outcome in ((answer(401), "unauthorized"), (reset, "authorizer_unavailable")):
        backend.on("/whoami", verdict)
        assert (await proxy.pay("unknown")).status == 201
        await counted(proxy, **{outcome: 1})

    backend.on("/whoami", answer(200))
    await link.cut()
    assert (await proxy.pay("cut")).status == 201
    await counted(proxy, database_unavailable=1)
    await proxy.kill()
    await proxy.start(ready=False)
    await proxy.ready("/healthz")

    async def listens():
        try:
            return await proxy.pay("down-from-the-start")
        except ConnectionRefusedError:
            return None

    assert (await eventually(listens)).status == 201
    await link.mend()
