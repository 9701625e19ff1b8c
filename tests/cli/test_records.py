"""`idempotency-proxy records`, as a process."""

import csv
import json
import os
import pwd

from proxy.admin.views import parse_id
from proxy.store.vault import Vault
from tests.admin import crowd
from tests.rig import Proxy, run

HOSTILE = "\x1b]0;owned\x07\x9b2J\u202e[bold]x[/bold]\r\nfake row"
SHOWN = r"\x1b]0;owned\x07\x9b2J\u202e[bold]x[/bold]\r\nfake row"


async def test_json_is_what_the_api_answers(desk):
    record = await desk.put("first", age_s=900)
    await desk.put("second")
    listed = await desk.cli("list", "--state", "in_doubt", "--limit", 1, "--json")
    assert json.loads(listed.stdout) == await desk.get("records", state="in_doubt", limit=1)

    refused = await desk.cli("erase", record, "--reason", "why", "--json")
    assert refused.returncode == 1
    assert json.loads(refused.stdout) == (await desk.decide("erase", record)).json


async def test_what_a_table_shows_is_enough_to_decide_and_the_actor_is_the_system_user(desk):
    await desk.put("first", "lapsed", age_s=30)
    await desk.put("second", age_s=10)
    head, row, _, more = (await desk.cli("list", "--limit", 1)).stdout.splitlines()
    assert head.split() == ["CLAIMED", "STATE", "STATUS", "KEY", "REQUEST", "ID"]
    assert "second" in (await desk.cli("list", *more.split()[-2:])).stdout

    release = ("release", row.split()[-1], "--reason", "the pod is gone")
    refused = await desk.cli(*release)
    assert (refused.returncode, refused.stderr[:6]) == (1, "force:")
    done = await desk.cli(*release, "--force", env={"USER": "mallory", "LOGNAME": "mallory"})
    assert done.stdout.startswith("Released first.")
    [entry] = (await desk.get("audit"))["entries"]
    assert (entry["actor"], entry["reason"]) == (pwd.getpwuid(os.getuid()).pw_name, release[-1])


async def test_an_answer_is_given_from_a_file(desk, tmp_path):
    record, file = await desk.put("key"), tmp_path / "answer.json"
    complete = ("complete", record, "--reason", "found", "--status", 201, "--body-file", file)
    file.write_bytes(b"\xff")
    refused = await desk.cli(*complete)
    assert (refused.returncode, refused.stderr[:5]) == (2, "body:")

    body = '{"name": "Zoë"}\r\n'.encode()
    file.write_bytes(b"\xef\xbb\xbf" + body)  # as Notepad saves it
    assert (await desk.cli(*complete, "-H", "Location: /p/1?a:b")).returncode == 0
    [[stored]] = await desk.sql("SELECT answer FROM idempotency_records")
    answer = Vault().open_response(*parse_id(record)[:2], 201, stored)
    assert (answer.headers, answer.body) == ([(b"Location", b"/p/1?a:b")], body)


async def test_hostile_text_cannot_steer_the_terminal(desk):
    record = await desk.put(HOSTILE, "completed", path=HOSTILE, remembered={"order": HOSTILE})
    listed, shown = await desk.cli("list"), await desk.cli("show", record)
    erased = await desk.cli("erase", record, "--reason", HOSTILE)
    trail = await desk.cli("audit")
    for result, times in ((listed, 2), (shown, 3), (erased, 1), (trail, 2)):
        assert result.stdout.count(SHOWN) == times
        assert result.stdout.replace("\n", "").isprintable()


async def test_the_whole_trail_is_exported_and_users_text_stays_text(desk):
    await crowd.fill(desk.database_url, 10_100, one_in_doubt_of=1000)  # more than one page
    record = await desk.put("0017")
    await desk.decide("complete", record, status=402, reason='=SUM(A1), "x";@y\r\n-1')
    first, *rest = csv.DictReader((await desk.cli("audit", "--all", "--csv")).stdout.splitlines())
    assert (first["key"], first["status"], first["actor"]) == ("'0017", "402", "alice")
    assert first["reason"] == "'" + r'=SUM(A1), "x";@y\r\n-1'
    assert len({row["record"] for row in rest}) == len(rest) == 1010

    filters = ("--actor", "probe", "--action", "complete", "--route", "payments")
    listed = json.loads((await desk.cli("audit", "--all", "--json", *filters)).stdout)
    assert [each["record"] for each in listed["entries"]] == [row["record"] for row in rest]
    assert "--all" in (await desk.cli("audit", "--csv")).stderr

    new_id = (await desk.cli("reopen", record, "--reason", "wrong order")).stdout.split()[-1]
    shown = (await desk.cli("show", new_id)).stdout
    assert all(text in shown for text in ("claimed_at", "taken back", "wrong order", "=SUM"))


async def test_an_exported_reason_keeps_the_spaces_and_joiners_of_its_language(desk):
    reason = "vérifié\xa0: 確認\u3000済み می\u200cشود"
    await desk.decide("release", await desk.put("key"), reason=f"{reason}\u202e")
    [row] = csv.DictReader((await desk.cli("audit", "--csv")).stdout.splitlines())
    assert row["reason"] == reason + r"\u202e"


async def test_a_search_that_could_not_have_found_the_payment_says_so(desk):
    await desk.put("paid", "completed", remembered={"order": "A-17"})
    assert "--config" in (await desk.cli("list", "--remembered", "*:A-1")).stderr
    desk.reload(defaults={"remember": {"order": "body:reference"}})
    mistyped = await desk.cli("list", "--remembered", "Order:A-17")
    assert mistyped.stdout == "No records match.\n"
    assert "no route remembers Order; did you mean order?" in mistyped.stderr
    assert (await desk.cli("list", "--remembered", "order:A-1")).stderr == ""


async def test_the_wrong_database_is_named_as_such(database_url):
    result = await run("records", "list", "--database-url", database_url)
    assert (result.returncode, "lacks the proxy's tables" in result.stderr) == (1, True)


async def test_it_reads_the_embedded_database_of_a_running_proxy(backend, folder):
    async with Proxy(backend.url, None, database={"data_dir": folder / "data"}) as proxy:
        await proxy.pay("order-7")
        assert "order-7" in (await proxy.cli("records", "list")).stdout
        assert (await proxy.pay("order-7")).replayed
        await proxy.stop()
