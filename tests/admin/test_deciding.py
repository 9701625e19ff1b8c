"""Release, complete and erase, through the API."""

import asyncio
from datetime import datetime, timedelta

from proxy.admin.views import public_id
from proxy.core.records import new_attempt
from tests.admin.desk import WHY

ORDERS = {"release": {}, "complete": {"status": 200}, "erase": {}}


async def test_each_decision_applies_to_its_states_alone_and_is_audited(desk):
    allowed = {
        "in_flight": (),
        "lapsed": ("release", "complete"),
        "in_doubt": ("release", "complete"),
        "completed": ("erase",),
    }
    for state, actions in allowed.items():
        for action, order in ORDERS.items():
            key = f"{state} {action}"
            record = await desk.put(key, state)
            before = await desk.snapshot()
            reply = await desk.decide(action, record, **order)
            if action not in actions:
                assert (reply.status, reply.code) == (409, "wrong_state"), key
                assert await desk.snapshot() == before
                continue
            states = [each["state"] for each in (await desk.get("records", key=key))["records"]]
            assert states == ([] if action == "release" else ["completed"])
            assert reply.json["state"] == (states or ["absent"])[0]
            [entry] = (await desk.get("audit", key=key))["entries"]
            expected = WHY | {"actor": "alice", "action": action, "record": record}
            assert expected.items() <= entry.items()


async def test_an_id_of_an_earlier_attempt_decides_nothing(desk):
    stale = await desk.put("key")
    assert (await desk.decide("release", stale)).status == 200
    for state in ("in_doubt", "completed"):
        await desk.sql("DELETE FROM idempotency_records")
        await desk.put("key", state)
        before = await desk.snapshot()
        assert (await desk.api("GET", f"/api/records/{stale}")).status == 404
        for action, order in ORDERS.items():
            reply = await desk.decide(action, stale, **order)
            assert (reply.status, "has a new one" in reply.json["detail"]) == (404, True)
        assert await desk.snapshot() == before


async def test_only_a_lapsed_lease_before_its_deadline_takes_force(desk):
    silent = await desk.put("silent", "lapsed", age_s=30)
    for order in ({}, {"force": False}):
        reply = await desk.decide("release", silent, **order)
        assert (reply.status, reply.code) == (409, "force_required")
    assert (await desk.decide("release", silent, force=True)).status == 200
    assert [entry["forced"] for entry in (await desk.get("audit"))["entries"]] == [True]

    assert (await desk.decide("release", await desk.put("past", "lapsed", age_s=301))).status == 200
    assert (await desk.decide("release", await desk.put("owner gave up", age_s=1))).status == 200
    for state in ("in_flight", "completed"):
        reply = await desk.decide("release", await desk.put(state, state, age_s=1), force=True)
        assert reply.code == "wrong_state"


async def test_of_simultaneous_decisions_one_wins(desk):
    record = await desk.put("key")
    actions = ["release", "complete"] * 4
    replies = await asyncio.gather(*(desk.decide(a, record, **ORDERS[a]) for a in actions))
    [winner] = [reply.json["action"] for reply in replies if reply.status == 200]
    assert {reply.status for reply in replies} <= {200, 404, 409}
    assert [entry["action"] for entry in (await desk.get("audit"))["entries"]] == [winner]


async def test_a_decision_whose_audit_entry_fails_is_not_made(desk):
    doubtful, paid = await desk.put("doubtful"), await desk.put("paid", "completed")
    await desk.context.store.events.find_opened()  # or the first decision would count the doubt
    await desk.sql("ALTER TABLE idempotency_audit ADD CHECK (false)")
    before = await desk.snapshot()
    for action, order in ORDERS.items():
        reply = await desk.decide(action, paid if action == "erase" else doubtful, **order)
        assert reply.status == 503
    assert await desk.snapshot() == before


async def test_completing_keeps_the_ttl_of_the_claim_and_erasing_leaves_it(desk):
    record = await desk.put("key", ttl_s=77, remembered={"order": "o-1"})
    await desk.decide("complete", record, status=402)
    done = await desk.get(f"records/{record}")
    completed, expires = (datetime.fromisoformat(done[at]) for at in ("completed_at", "expires_at"))
    assert (done["status"], expires - completed) == (402, timedelta(seconds=77))

    await desk.decide("erase", record)
    assert await desk.get(f"records/{record}") == done | {"has_answer": False, "remembered": {}}


async def test_bad_input_names_its_field_and_changes_nothing(desk):
    desk.reload(limits={"response_body": "1KiB"})
    record = await desk.put("key")
    before = await desk.snapshot()
    bad_values = {
        "reason": [None, "", " \n", 7, "x" * 2001, "a\0b"],
        "status": [None, 101, 199, 600, "200", 200.5, True],
        "body": [None, {"id": 7}, "x" * 1025],
        "headers": [
            [["A", "b"]],
            {"A": 1},
            *({name: "1"} for name in ("", "A B", "A:", "A\r\nB", "A\n", "é")),
            *({"A": text} for text in ("b\r\nC: d", "b\n", "b\r", "b\0", "é", "b" * 8000)),
            *({name: "1"} for name in ("content-LENGTH", "Transfer-Encoding", "Connection")),
            *({name: "1"} for name in ("Content-Encoding", "Set-Cookie", "Idempotent-Replayed")),
            {"A": "1", "a": "2"},
        ],
        "stauts": [200],
    }
    cases = [(field, {field: value}) for field, values in bad_values.items() for value in values]
    cases += [("body", {"status": status, "body": "x"}) for status in (204, 205, 304)]
    for field, order in cases:
        reply = await desk.decide("complete", record, **{"status": 200} | order)
        assert (reply.status, reply.json["detail"].startswith(field)) == (400, True), order
    assert (await desk.decide("release", record, force="yes")).json["detail"].startswith("force")

    target = f"/api/records/{record}/release"
    for body in (None, {}):
        assert (await desk.api("POST", target, body)).json["detail"].startswith("reason")
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"reason": "\\ud800"}'):
        assert (await desk.api("POST", target, body)).json["detail"].startswith("request body")
    assert (await desk.api("POST", target, b" " * (2**20 + 1))).status == 413

    unknown = public_id(bytes(32), new_attempt())
    for text in ("7", "%00", "%FF", record[:-1], f"{record}A", f"{record}%0A", unknown):
        reply = await desk.decide("release", text)
        assert (reply.status, reply.json["detail"].startswith("id:")) == (404, True)
    assert await desk.snapshot() == before


async def test_a_body_that_never_comes_is_given_up_on(desk):
    desk.reload(limits={"read_timeout": "50ms"})
    target = f"/api/records/{await desk.put('key')}/release"
    assert (await desk.api("POST", target, b"{", headers=[("Content-Length", 9)])).status == 408


async def test_a_body_may_start_with_the_byte_order_mark_of_a_windows_file(desk):
    target = f"/api/records/{await desk.put('key')}/release"
    reply = await desk.call("POST", target, '{"reason": "unpaid"}'.encode("utf-8-sig"))
    assert (reply.status, await desk.keys()) == (200, [])
