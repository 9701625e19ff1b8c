"""Many decisions at once, reopening, and what the loser of a race is told."""

import asyncio
import json
import random

from proxy.admin.views import parse_id
from proxy.store.decisions import Decision
from proxy.store.vault import Vault
from tests.admin import crowd, huge
from tests.admin.desk import WHY

ORDERS = [
    {"action": "release"},
    {"action": "release", "force": True},
    {"action": "complete", "status": 201},
    {"action": "reopen"},
    {"action": "erase"},
]


async def bulk(desk, decisions, **fields):
    reply = await desk.api("POST", "/api/decisions", WHY | {"decisions": decisions} | fields)
    assert reply.status == 200, reply.body
    return reply.json["results"]


async def test_a_dry_run_foretells_any_sequence_of_decisions(desk):
    chance = random.Random(1)
    states = ["in_flight", "lapsed", "in_doubt", "completed"]
    ids = [
        await desk.put(f"{state} {age_s} {n}", state, age_s=age_s)
        for state in states
        for age_s in (30, 600)
        for n in range(6)
    ]
    await desk.sql("UPDATE idempotency_records SET late_status = 201 WHERE key LIKE 'in_doubt % 0'")
    ids.append("rec_malformed")
    codes, applied = set(), 0
    for _ in range(3):
        decisions = [{"id": chance.choice(ids)} | chance.choice(ORDERS) for _ in range(80)]
        before = await desk.snapshot()
        foretold = await bulk(desk, decisions, dry_run=True)
        assert await desk.snapshot() == before
        results = await bulk(desk, decisions)
        assert [(r["id"], r["ok"], r["code"]) for r in results] == [
            (decision["id"], r["ok"], r["code"])
            for decision, r in zip(decisions, foretold, strict=True)
        ]
        codes |= {each["code"] for each in results}
        applied += sum(each["ok"] and each["action"] != "erase" for each in results)
    assert codes == {None, "not_found", "wrong_state", "force_required"}
    entries = (await desk.get("audit", limit=1000))["entries"]
    assert sum(entry["action"] != "erase" for entry in entries) == applied


async def test_the_store_asks_for_force_just_when_the_listing_says_so(desk):
    for state in ("lapsed", "in_doubt"):
        for age_s in (30, 600):
            for history in ("fresh", "reopened", "late"):
                record = await desk.put(f"{state} {age_s} {history}", state, age_s=age_s)
                if history == "reopened":
                    await desk.decide("complete", record, status=200)
                    await desk.decide("reopen", record)
    await desk.sql("UPDATE idempotency_records SET late_status = 201 WHERE key LIKE '% late'")
    store = desk.context.store
    for row in [each async for each in store.search.open_records(None)]:
        is_released = await store.decisions.release(
            Decision(row.id, row.attempt, "alice", "why", row.reopened_at)
        )
        assert is_released != row.release_needs_force, row.key


async def test_a_thousand_are_decided_at_once_and_no_more(desk):
    await crowd.fill(desk.database_url, 1000, one_in_doubt_of=1)
    records = (await desk.call("GET", "/api/records?limit=1000")).json["records"]
    answer = {"action": "complete", "status": 201, "body": "x" * 1500}
    decisions = [{"id": each["id"]} | answer for each in records]
    for bad in ([*decisions, decisions[0]], [decisions[0], {"id": "x", "action": "delete"}]):
        reply = await desk.call("POST", "/api/decisions", WHY | {"decisions": bad})
        assert (reply.status, reply.json["detail"][:9]) == (400, "decisions")
    reply = await desk.call("POST", "/api/decisions", WHY | {"decisions": decisions})
    assert [each["ok"] for each in reply.json["results"]] == [True] * 1000
    assert await desk.keys(state="in_doubt") == []


async def test_a_decision_that_the_database_refuses_fails_alone(desk):
    ids = [await desk.put(key) for key in ("good", "bad", "fine")]
    await desk.sql("ALTER TABLE idempotency_audit ADD CHECK (key <> 'bad')")
    results = await bulk(desk, [{"id": each, "action": "release"} for each in ids])
    assert [each["code"] for each in results] == [None, "database_unavailable", None]
    assert await desk.keys() == ["bad"]


async def test_only_a_decided_completion_is_reopened(desk):
    record, backends = await desk.put("key"), await desk.put("paid", "completed")
    await desk.decide("complete", record, status=201)
    listed = (await desk.get("records"))["records"]
    assert {each["key"]: each["can_reopen"] for each in listed} == {"key": True, "paid": False}
    assert "backend's own" in (await desk.decide("reopen", backends)).json["detail"]
    reopened = (await desk.decide("reopen", record)).json
    assert reopened["state"] == "in_doubt"
    shown = await desk.get(f"records/{reopened['id']}")
    assert (shown["state"], shown["status"], shown["probed_at"]) == ("in_doubt", None, None)
    assert shown["reopened_at"] and "taken back" in shown["doubt_reason"]


async def test_the_loser_learns_who_decided_what_and_when(desk):
    for action, order in (("release", {}), ("complete", {"status": 201})):
        record = await desk.put(action)
        replies = await asyncio.gather(
            *(desk.decide(action, record, reason=f"{{title}} {n}", **order) for n in range(3))
        )
        replies.append(await desk.decide("release", record))
        [entry] = (await desk.get("audit", key=action))["entries"]
        lost = [reply.json for reply in replies if reply.status != 200]
        assert [each["decided"] for each in lost] == [entry] * 3
        assert f"{action}d by alice at {entry['at'][:10]}" in lost[0]["detail"]
        [result] = await bulk(desk, [{"id": record, "action": "release"}])
        assert (result["decided"], result["key"]) == (entry, action)


async def test_a_reopened_record_has_a_new_id_and_the_old_one_is_told_who_decided(desk):
    old = await desk.put("key")
    attempt = (await desk.get(f"records/{old}"))["attempt"]
    await desk.decide("complete", old, status=201)
    [result] = await bulk(desk, [{"id": old, "action": "reopen"}])
    new = result["new_id"]
    assert (await desk.get(f"records/{new}"))["attempt"] == attempt
    [reopening] = (await desk.get("audit", action="reopen"))["entries"]
    assert reopening["record"] == old != new

    before = await desk.snapshot()
    for result in await bulk(desk, [{"id": old} | order for order in ORDERS]):
        assert (result["code"], result["decided"]) == ("not_found", reopening)
    assert (await desk.api("GET", f"/api/records/{old}")).json["decided"] == reopening
    assert (await desk.decide("release", old + "_" * 11)).status == 404
    assert await desk.snapshot() == before

    await desk.decide("complete", new, status=402)
    entries = (await desk.get("audit", record=old))["entries"]
    assert [(e["record"], e["status"]) for e in entries] == [(new, 402), (old, None), (old, 201)]


async def test_erasing_twice_is_one_decision_and_the_second_is_told_whose(desk):
    record = await desk.put("key", "completed")
    replies = await asyncio.gather(*(desk.decide("erase", record) for _ in range(2)))
    assert [reply.status for reply in replies] == [200, 200]
    [entry] = (await desk.get("audit"))["entries"]
    assert sorted((reply.json["decided"] for reply in replies), key=bool) == [None, entry]


async def test_a_completion_is_filled_in_from_its_record_and_values_stay_text(desk):
    desk.reload(routes=[{"path": "/payments", "remember": {"order": "body:reference"}}])
    template = {
        "status": 303,
        "headers": {"Location": "/orders/{order}", "X-Key": "{key}"},
        "body": '{"order": "{order}", "link": "/{id}"}',
    }
    single = await desk.put("single", remembered={"order": 'A/"{key}'})
    assert (await desk.decide("complete", single, **template)).status == 200
    [[stored]] = await desk.sql("SELECT answer FROM idempotency_records")
    response = Vault().open_response(*parse_id(single)[:2], 303, stored)
    assert response.headers == [(b"Location", b"/orders/A%2F%22%7Bkey%7D"), (b"X-Key", b"single")]
    assert json.loads(response.body) == {"order": 'A/"{key}', "link": "/{id}"}

    keys = {"good": {"order": "A-1"}, "no order": None, "two\r\nlines": {"order": "A-2"}}
    ids = [await desk.put(key, remembered=values) for key, values in keys.items()]
    results = await bulk(desk, [{"id": each, "action": "complete"} | template for each in ids])
    assert [each["code"] for each in results] == [None, "invalid", "invalid"]
    assert "no value for {order}" in results[1]["detail"]


async def test_a_huge_malformed_body_is_refused_before_its_values_are_built(desk):
    """Building millions of them would stall payments. `scripts/bench malformed` times that."""
    for body in huge.of_many_values():
        reply = await desk.call("POST", "/api/decisions", body)
        assert (reply.status, reply.code) == (400, "invalid")
        assert "far fewer values" in reply.json["detail"]
    for body in huge.of_long_texts():
        reply = await desk.call("POST", "/api/decisions", body)
        assert (reply.status, reply.code) == (400, "invalid")
        assert len(reply.body) < 10_000


async def test_a_full_bulk_of_large_responses_is_accepted(desk):
    completion = {
        "id": await desk.put("key"),
        "action": "complete",
        "status": 201,
        "headers": {f"X-{n}": "v" for n in range(25)},
        "body": json.dumps({str(n): ["\\", n] for n in range(300)}),
    }
    results = await bulk(desk, [completion] * 1000, dry_run=True)
    assert [each["ok"] for each in results] == [True] + [False] * 999
