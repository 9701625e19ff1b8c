"""`records settle`, `decide`, `reopen` and search, on a real database."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from proxy.admin.views import parse_id
from proxy.cli.records import records
from proxy.store import search
from proxy.store.vault import Vault

REPORT = "Reference;Type;Gross amount;Note;Note\r\n"
REPORT += 'A-1;Settled;007;"Zoë "", {Type}";x\r\nA-2;Refused;;;\r\n'
SETTLE = ("--match", "order=reference", "--where", "type=settled", "--reason", "May")
RELEASING = ("--release-before", "2999-01-01T00:00+01:00")


@pytest.fixture
def cli(desk, monkeypatch):
    """In this process, since a start costs more than all that these commands do."""
    monkeypatch.setattr("proxy.cli.database.logs.configure", lambda *_: None)
    monkeypatch.setattr("proxy.doubts.decisions.log.info", lambda *_, **__: None)

    async def cli(*arguments, stdin=None):
        given = [*map(str, arguments), "--config", str(desk.config_path)]
        return await asyncio.to_thread(
            CliRunner().invoke, records, given, input=stdin, catch_exceptions=False
        )

    return cli


async def response_of(desk, record):
    record_id, attempt, _ = parse_id(record)
    query = "SELECT status, answer FROM idempotency_records WHERE id = $1"
    [[status, stored]] = await desk.sql(query, record_id)
    return Vault().open_response(record_id, attempt, status, stored)


async def test_the_plan_is_shown_and_then_applied(desk, cli, tmp_path):
    report = tmp_path / "report.csv"
    report.write_text(REPORT, "utf-16", newline="")
    ids = [await desk.put(f"key-{n}", remembered={"order": f"A-{n}"}) for n in (1, 2, 3, 4)]
    await desk.decide("complete", ids[3], status=200)
    assert (await cli("reopen", ids[3], "--reason", "wrong")).stdout.startswith("Reopened key-4")
    await desk.put("refund", route="refunds", remembered={"order": "A-1"})
    before = await desk.snapshot()

    settle = ("settle", report, *SETTLE, *RELEASING)
    readable = (*settle, "--encoding", "utf-16", "--route", "payments")
    for arguments, cause in [
        (settle, "line 1 is not utf-8 (byte 0xff)"),
        ((*settle, "--encoding", "latin-1"), "NUL character"),
        ((*settle, "--encoding", "utf-61"), "no known encoding"),
        ((*settle, "--encoding", "utf-16"), "payments, refunds all remember order"),
        ((*readable, "--release-before", "2026-03-01T12:00"), "with its zone"),
        ((*readable, "--release-after", "3000-01-01T00:00Z"), "a later --release-before"),
        ((*readable, "--body", '{"id": "{Idd}"}'), "no column is called 'Idd'"),
        ((*readable, "--body", '{"n": {Type}}'), "each column in quotes"),
        ((*readable, "--status", 99), "status:"),
        ((*readable, "--match", "order"), "NAME=COLUMN"),
    ]:
        refused = await cli(*arguments, "--apply")
        assert (refused.exit_code, cause in refused.stderr) == (2, True), refused.output
    shown = (await cli(*readable)).stdout
    assert "Would complete 1, release 1 and leave 2." in shown
    assert "The oldest release is A-3 (key key-3)" in shown
    assert await desk.snapshot() == before

    plan = json.loads((await cli(*readable, "--apply", "--json")).stdout)
    assert [(each["action"], each["ok"]) for each in plan["doubts"]] == [
        ("complete", True),
        ("leave", None),
        ("release", True),
        ("leave", None),
    ]
    assert await desk.keys(state="in_doubt") == ["key-2", "key-4", "refund"]
    answer = await response_of(desk, ids[0])
    assert (answer.status, answer.headers) == (200, [(b"Content-Type", b"application/json")])
    assert json.loads(answer.body) == {
        "Reference": "A-1",
        "Type": "Settled",
        "Gross amount": "007",
        "Note": 'Zoë ", {Type}',
        "Note (5)": "x",
    }


async def test_cells_stay_text_in_a_given_body(desk, cli, tmp_path):
    report = tmp_path / "report.csv"
    report.write_text(REPORT.replace("Note;Note", "Note;"), "cp1252", newline="")
    record = await desk.put("key", remembered={"order": "A-1"})
    refused = await cli("settle", report, *SETTLE)
    assert "line 2 is not utf-8 (byte 0xeb)" in refused.stderr
    body = '{"amount": "{gross amount}", "note": "<{Note}>", "fee": 1.10}'
    answering = ("--status", 201, "--body", body, "--encoding", "cp1252", "--apply")
    assert (await cli("settle", report, *SETTLE, *answering)).exit_code == 0
    answer = await response_of(desk, record)
    assert answer.status == 201
    assert answer.body == rb'{"amount": "007", "note": "<Zo\u00eb \", {Type}>", "fee": 1.10}'


@pytest.mark.parametrize("is_indexed", [True, False], ids=["this release", "an earlier one"])
async def test_completed_records_count_as_evidence(desk, cli, tmp_path, monkeypatch, is_indexed):
    monkeypatch.setattr("proxy.store.doubts._WALK_ROWS", 1)
    for key, route, remembered in [
        ("sale", "payments", {"invoice": "A-1"}),
        ("other-sale", "payments", {"order": "A-2"}),
        ("earlier-refund", "refunds", {"order": "A-3"}),
    ]:
        record = await desk.put(key, route=route, remembered=remembered)
        await desk.decide("complete", record, status=200)
    if not is_indexed:
        await desk.sql("UPDATE idempotency_records SET search_tokens = NULL")
    for number in (1, 4):
        await desk.put(f"refund-{number}", route="refunds", remembered={"order": f"A-{number}"})

    async def actions(*rows, match="order=Ref"):
        (report := tmp_path / "report.csv").write_text("\n".join(["Ref", *rows, ""]))
        given = ("settle", report, "--match", match, "--reason", "May", *RELEASING, "--json")
        return [each["action"] for each in json.loads((await cli(*given)).stdout)["doubts"]]

    assert await actions("a-1", "A-4") == ["leave", "complete"]
    assert await actions("A-2", "B") == ["leave", "leave"]
    assert await actions("A-3", "B") == ["release", "release"]
    assert await actions("refund-1", match="key=Ref") == ["complete", "release"]
    assert await actions("sale", match="key=Ref") == ["leave", "leave"]


@pytest.mark.parametrize("state", ["in_doubt", "in_flight"])
async def test_a_row_that_may_be_another_routes_open_payment_completes_nothing(
    desk, cli, tmp_path, state
):
    await desk.put("sale", state, remembered={"order": "A-1"})
    for number in (1, 2):
        await desk.put(f"refund-{number}", route="refunds", remembered={"order": f"A-{number}"})
    (report := tmp_path / "report.csv").write_text("Ref\nA-1\nA-2\n")
    given = ("--match", "order=Ref", "--route", "refunds", "--reason", "May", "--apply", "--json")
    first, second = json.loads((await cli("settle", report, *given)).stdout)["doubts"]
    assert (first["action"], second["action"]) == ("leave", "complete")
    assert "an earlier open record of route payments has this value too" in first["why"]


async def test_a_sale_is_completed_while_its_refund_is_in_doubt(desk, cli, tmp_path):
    await desk.put("sale", remembered={"order": "A-1"})
    await desk.put("refund", route="refunds", age_s=500, remembered={"order": "A-1"})
    (report := tmp_path / "report.csv").write_text("Ref\nA-1\n")
    given = ("--match", "order=Ref", "--reason", "May", "--apply", "--json")
    for route, action in ("refunds", "leave"), ("payments", "complete"), ("refunds", "leave"):
        [doubt] = json.loads((await cli("settle", report, *given, "--route", route)).stdout)[
            "doubts"
        ]
        assert doubt["action"] == action


async def test_a_value_stays_text_in_the_stored_body(desk, cli, tmp_path):
    record = await desk.put("k", remembered={"order": '1, "paid": <b>'})
    refused = await desk.decide(
        "complete",
        record,
        status=200,
        headers={"Content-Type": "application/json"},
        body='{"order": {order}}',
    )
    assert refused.status == 400
    assert "each placeholder in quotes" in refused.json["detail"]

    (report := tmp_path / "report.csv").write_text("Key,Name\nk,<b>&\n")
    page = ("--header", "content-type: text/html", "--body", "<p>{Name}")
    await cli("settle", report, "--match", "key=Key", "--reason", "May", *page, "--apply")
    assert (await response_of(desk, record)).body == b"<p>&lt;b&gt;&amp;"


async def test_what_a_search_lists_is_decided_at_once(desk, cli, monkeypatch):
    monkeypatch.setattr(search, "ROWS_EXAMINED_PER_PAGE", 1)
    for number in range(5):
        await desk.put(f"key-{number}", route="refunds" if number > 2 else "payments")
    listed = json.loads((await cli("list", "--route", "refunds", "--json")).stdout)
    assert ([each["key"] for each in listed["records"]], listed["next"]) == (
        ["key-3", "key-4"],
        None,
    )
    decisions = json.dumps([{"id": each["id"], "action": "release"} for each in listed["records"]])
    for flags, exit_code, summary in [
        (["--dry-run"], 0, "2 of 2 would apply"),
        ([], 0, "2 of 2 applied"),
        ([], 1, "It was released by"),
    ]:
        result = await cli("decide", "-", "--reason", "unpaid", *flags, stdin=decisions)
        assert (result.exit_code, summary in result.stdout) == (exit_code, True), result.output


def test_each_command_has_an_example():
    for command in records.registered_commands:
        name = command.name or command.callback.__name__
        assert f"records {name} " in command.callback.__doc__.partition("Example:")[2]
