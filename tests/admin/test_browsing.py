"""Finding records and audit entries."""

import base64
import json
from urllib.parse import quote

from proxy.core.records import NEVER_S
from proxy.store import search
from tests.admin import crowd

UUID = "3f2b8c1e-9d4a-4b6f-8a7c-5e1d2c3b4a59"


async def pages(desk, target, member, between=None, **query):
    found, cursor = [], ""
    while cursor is not None:
        page = await desk.get(target, cursor=cursor, **query)
        found.append(page[member])
        cursor = page["next"]
        if between:
            await between(page[member])
    return found


async def test_records_are_listed_by_what_they_are_now(desk):
    await desk.put("old", "completed", age_s=900)
    await desk.put("running", "in_flight", age_s=1)
    await desk.put("silent", "lapsed", age_s=30, route="refunds")
    await desk.put("new", "completed", age_s=5, route="refunds")
    await desk.put("lost", age_s=600)
    expired = await desk.put("expired", "completed", age_s=100, ttl_s=10)

    assert await desk.keys() == ["lost", "silent", "running", "new", "old"]
    assert await desk.keys(state="", key="", route="", limit="") == await desk.keys()
    assert await desk.keys(state="in_doubt") == ["lost", "silent"]
    assert await desk.keys(state="in_flight") == ["running"]
    assert await desk.keys(state="completed") == ["new", "old"]
    assert await desk.keys(route="refunds") == ["silent", "new"]
    assert await desk.keys(key="silent", state="in_doubt", route="refunds") == ["silent"]
    assert await desk.keys(key="silent", state="in_flight") == []
    assert await desk.keys(key="expired") == []
    assert (await desk.api("GET", f"/api/records/{expired}")).status == 404
    assert (await desk.get("records", limit=5))["next"] is None


async def test_a_doubt_that_can_expire_is_listed_once(desk):
    await desk.put("key")
    await desk.sql("UPDATE idempotency_records SET expires_at = now() + interval '1 h'")
    assert await desk.keys() == ["key"]


async def test_a_record_says_why_it_is_in_doubt_and_never_shows_its_answer(desk):
    lost = await desk.get(f"records/{await desk.put('lost', remembered={'order': 'o-1'})}")
    assert (lost["doubt_reason"], lost["remembered"]) == (
        "the connection was lost",
        {"order": "o-1"},
    )
    silent = await desk.get(f"records/{await desk.put('silent', 'lapsed', age_s=30)}")
    assert "fell silent" in silent["doubt_reason"]
    assert (lost["release_needs_force"], silent["release_needs_force"]) == (False, True)

    paid = await desk.get(f"records/{await desk.put('paid', 'completed', ttl_s=NEVER_S)}")
    assert (paid["status"], paid["has_answer"], paid["expires_at"]) == (201, True, None)
    assert (paid["doubt_reason"], paid["in_doubt_since"]) == (None, None)
    assert "stored-secret" not in json.dumps([paid, await desk.get("records")])


async def test_a_key_is_found_as_people_paste_it(desk):
    for key in (UUID, "Order 7", "order 7", "a&b=%20/'\"é"):
        await desk.put(key)
    for typed in (UUID, UUID.upper(), f'"{UUID.upper()}"', f" {UUID}\n"):
        assert await desk.keys(key=typed) == [UUID]
    assert await desk.keys(key='"Order 7"') == ["Order 7"]
    assert await desk.keys(key="a&b=%20/'\"é") == ["a&b=%20/'\"é"]
    assert await desk.keys(key="Order") == await desk.keys(key="%") == []


async def test_one_key_of_several_callers_and_spellings_is_paged(desk):
    ids = [await desk.put(key, caller=who) for key in (UUID, UUID.upper()) for who in "abc"]
    found = await pages(desk, "records", "records", key=UUID, limit=2)
    assert [len(page) for page in found] == [2, 2, 2]
    assert sorted(record["id"] for page in found for record in page) == sorted(ids)


async def test_paging_neither_skips_nor_repeats_while_the_table_changes(desk):
    await crowd.fill(desk.database_url, 200, one_in_doubt_of=3)

    async def change(page):
        """The row that the cursor names goes, and another comes."""
        await desk.sql("DELETE FROM idempotency_records WHERE key = $1", page[-1]["key"])
        await desk.put(f"after {page[-1]['key']}", "completed", age_s=0)

    found = await pages(desk, "records", "records", change, limit=7)
    keys = [record["key"] for page in found for record in page]
    assert len(keys) == len(set(keys))
    assert set(keys) >= {f"key-{number}" for number in range(1, 201)}


async def test_a_rare_match_is_reached_through_short_pages(desk, monkeypatch):
    monkeypatch.setattr(search, "ROWS_EXAMINED_PER_PAGE", 50)
    await crowd.fill(desk.database_url, 210, one_in_doubt_of=3)
    await desk.put("rare", "completed", route="refunds", age_s=80_000)
    found = await pages(desk, "records", "records", route="refunds")
    assert [[record["key"] for record in page] for page in found] == [[], [], [], [], ["rare"]]


async def test_the_audit_trail_is_paged_newest_first_and_outlives_its_records(desk):
    await crowd.fill(desk.database_url, 200, one_in_doubt_of=1000)  # 20 entries, some at one time
    for reason in ("first", "second", "third"):
        await desk.decide("release", await desk.put(UUID), reason=reason)

    entries = [entry for page in await pages(desk, "audit", "entries", limit=2) for entry in page]
    assert [entry["reason"] for entry in entries[:4]] == ["third", "second", "first", "found"]
    assert len({entry["record"] for entry in entries}) == len(entries) == 23
    of_key = await pages(desk, "audit", "entries", key=UUID.upper(), limit=2)
    assert of_key == [entries[:2], entries[2:3]]


async def test_the_trail_is_filtered_through_short_pages(desk, monkeypatch):
    monkeypatch.setattr(search, "ROWS_EXAMINED_PER_PAGE", 7)
    await desk.decide("release", await desk.put("rare", route="refunds"))
    await desk.sql("UPDATE idempotency_audit SET at = now() - interval '2 days'")
    await crowd.fill(desk.database_url, 200, one_in_doubt_of=1000)

    async def found(**query):
        return [entry for page in await pages(desk, "audit", "entries", **query) for entry in page]

    *others, rare = await found()
    for query in ({"actor": "alice"}, {"action": "release"}, {"route": "refunds"}):
        assert await found(**query) == [rare]
    assert await found(actor="probe", limit=3) == await found(since=others[-1]["at"]) == others
    assert await found(since=rare["at"], until=rare["at"]) == [rare]
    assert await found(key="rare", actor="probe") == []
    assert (await desk.api("GET", "/api/audit?action=released")).status == 400


async def test_doubts_are_filtered_by_the_cause_that_they_show(desk):
    await desk.put("gateway", why="the backend answered 502")
    await desk.put("silent", "lapsed")
    await desk.decide("complete", await desk.put("settled", why="a 502"), status=201)
    assert await desk.keys(cause="502") == await desk.keys(cause="The Backend") == ["gateway"]
    assert await desk.keys(cause="fell silent") == ["silent"]
    assert await desk.keys(cause="%") == await desk.keys(cause="502", key="settled") == []
    [settled] = (await desk.get("records", key="settled"))["records"]
    assert (settled["doubt_reason"], settled["past_doubt_reason"]) == (None, "a 502")


async def test_remembered_values_open_with_the_keys_in_force(desk):
    old, new = (base64.b64encode(bytes([number]) * 32).decode() for number in (1, 2))
    desk.reload(encryption={"keys": [old]})
    record = await desk.put("key", remembered={"order": "o-1"})
    for keys, shown in (([new, old], {"order": "o-1"}), ([new], None), ([], None)):
        desk.reload(encryption={"keys": keys})
        assert (await desk.get(f"records/{record}"))["remembered"] == shown
    assert (await desk.decide("release", record)).status == 200


async def test_a_bad_query_names_its_field(desk):
    await crowd.fill(desk.database_url, 20, one_in_doubt_of=2)
    cursor = (await desk.get("records", limit=1))["next"]
    audit_cursor = (await desk.get("audit", limit=1))["next"]
    mistyped = cursor[:-1] + ("A" if cursor[-1] != "A" else "B")
    cases = {
        "state": ["state=lapsed", "state=in_doubt&state=completed"],
        "limit": ["limit=0", "limit=1001", "limit=ten", "limit=-1", f"limit={'9' * 5000}"],
        "key": ["key=a%00b"],
        "route": ["route=%00"],
        "keys": ["keys=a"],
        "remembered": ["remembered=A-17", "remembered=order:", "remembered=a:%00"],
        "attempt": ["attempt=7"],
        "since": ["since=2026-03-01T09:30", "since=1700000000", "since=0001-01-01T00:00%2B09"],
        "cursor": [
            *(f"cursor={quote(text)}" for text in ("1", "é", cursor[:-1], mistyped, audit_cursor)),
            f"cursor={cursor}&key=key-1",
        ],
    }
    for field, queries in cases.items():
        for query in queries:
            reply = await desk.api("GET", f"/api/records?{query}")
            assert (reply.status, reply.json["detail"].partition(":")[0]) == (400, field), query
    assert (await desk.api("GET", f"/api/audit?cursor={cursor}")).status == 400


async def test_a_cursor_with_any_one_character_wrong_is_refused(desk):
    await crowd.fill(desk.database_url, 20, one_in_doubt_of=2)
    for listing in ("records", "audit"):
        cursor = (await desk.get(listing, limit=1))["next"]
        for at, character in enumerate(cursor):
            mistyped = cursor[:at] + ("-" if character != "-" else "A") + cursor[at + 1 :]
            assert (await desk.call("GET", f"/api/{listing}?cursor={mistyped}")).status == 400


async def test_records_are_found_by_value_attempt_and_time(desk, monkeypatch):
    odd = 'é:"\\ %_'
    await desk.put(
        "plain", age_s=900, remembered={"order": "A-17", "note": odd}, is_of_earlier_release=True
    )
    await desk.put("longer", age_s=800, remembered={"order": "A-170", "cart": "A-17"})
    desk.reload(encryption={"keys": [base64.b64encode(bytes(32)).decode()]})
    await desk.put("sealed", age_s=700, route="refunds", remembered={"order": "A-17 "})
    await desk.put("paid", "completed", age_s=650, remembered={"order": "A-17"})
    await desk.put("running", "in_flight", age_s=1, remembered={"order": odd})
    await desk.sql("UPDATE idempotency_records SET terms = '{' WHERE key IN ('plain', 'paid')")
    listed = {each["key"]: each for each in (await desk.get("records"))["records"]}
    assert len(listed) == 5

    assert await desk.keys(remembered="order:A-17") == ["plain", "sealed", "paid"]
    assert await desk.keys(remembered="order:A-17", state="in_doubt") == ["plain", "sealed"]
    assert await desk.keys(remembered="order:A-17", state="completed") == ["paid"]
    assert await desk.keys(remembered=" order: A-17", route="refunds") == ["sealed"]
    assert await desk.keys(remembered="*:A-17") == ["plain", "longer", "sealed", "paid"]
    assert await desk.keys(remembered=f"*:{odd}") == ["plain", "running"]
    assert await desk.keys(remembered="order:A-17", key="longer") == []
    for key, record in listed.items():
        assert await desk.keys(attempt=record["attempt"].upper()) == [key]
    assert await desk.keys(attempt=listed["paid"]["attempt"], key="plain") == []
    assert await desk.keys(attempt=UUID) == []

    async def found_by(name, *values):
        records = await desk.context.store.search.find_by_values(name, [*values, "nobody's"])
        return sorted(record.key for record in records)

    assert await found_by("order", "A-17", " A-170") == ["longer", "paid", "plain", "sealed"]
    assert await found_by("cart", "A-17") == ["longer"]
    assert await found_by("*", odd, *map(str, range(600))) == ["plain", "running"]
    assert await found_by("key", "paid", "plain", "Sealed") == ["paid", "plain"]
    assert await found_by("attempt", *(r["attempt"] for r in listed.values())) == sorted(listed)

    since, until = listed["longer"]["claimed_at"], listed["paid"]["claimed_at"]
    assert await desk.keys(since=since, until=until) == ["longer", "sealed", "paid"]
    assert await desk.keys(until=since.replace("Z", " 00:00")) == ["plain", "longer"]  # a bare +
    assert await desk.keys(since=since, remembered="order:A-17") == ["sealed", "paid"]

    monkeypatch.setattr(search, "ROWS_SEARCHED_PER_PAGE", 1)
    found = await pages(desk, "records", "records", remembered=f"order:{odd}")
    assert [[record["key"] for record in page] for page in found] == [[], ["running"]]

    await desk.decide("erase", listed["paid"]["id"])
    assert await found_by("order", "A-17") == ["plain", "sealed"]
