"""What a report, however it was saved or bent, says of each doubt."""

import io
import re
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import pytest

from proxy.core.records import RecordPolicy
from proxy.core.transitions import State
from proxy.doubts.reports.csv_file import BadReport, Report
from proxy.doubts.reports.plan import MatchOptions, Plan
from proxy.store.search import RecordDetails

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)
CLEAN = "Reference,Type,Id\nA-1,Settled,p1\nA-2,Refused,p2\nA-9,Settled,p9\n"


def doubt(order, **changes):
    given = {
        "state": State.IN_DOUBT,
        "remembered": {"order": order},
        "policy": RecordPolicy("canonical", (), 86400, 300, "hold"),
        "deadline_at": NOON,
    }
    return RecordDetails(
        **dict.fromkeys(each.name for each in fields(RecordDetails)) | given | changes
    )


def plan(text, *records, **span):
    options = MatchOptions(
        "order", "Reference", {"Type": ["Settled"]}, **{"release_before": NOON + HOUR} | span
    )
    report = Report(io.StringIO(text, newline=""), ["Reference", "Type"])
    records = [doubt(each) if isinstance(each, str) else each for each in records]
    return [each.action for each in Plan(records, report, options).items]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.replace(",", each) for each in (";", "\t", "|", " , ", ",\xa0")),
        "\ufeffsep=~\r\n" + CLEAN.replace(",", "~"),
        "Report of May, final;;\n;;\nReference;R-77;\nType;Daily;\n" + CLEAN.replace(",", ";"),
        "Reference,Type\n\n" + CLEAN,
        CLEAN.replace("\n", "\n,,\n\n \n"),
        CLEAN.upper(),
        *(re.sub(r"[^,\n]+", marked, CLEAN) for marked in (r"`\g<0>", r"'\g<0>", r'="\g<0>"')),
        CLEAN.replace("A-1,", "Card payments\nA-1,")
        + "Subtotal,2\nRefunds\nTotal,,80.00\nTotal: 3",
        CLEAN + "总交易单数,总交易额\n`3,`80.00\n",
        "RH,2026/03/01,X\nFH,01\nSH,2026/03/01,ACCOUNT\nCH,Reference,Type,Id\nSB,A-1,Settled,p1\n"
        "SF,EUR,80,0,0,1\nSC,1\nSH,2026/03/01,OTHER\nCH,Reference,Type,Id\nSB,A-2,Refused,p2\n"
        "SF,EUR,0,1\nSC,1\nRF,2\nRC,2\nFF,2",
        CLEAN + "SF,EUR,80,0,0,1\nSC,1\nTotal,2,80.00,EUR\n",
        CLEAN.lower(),
        CLEAN.replace("\n", ",,\n"),
        "," + CLEAN.replace("\n", "\n,"),
        CLEAN + "reference,Type,Id\n",
        '"Reference","Type","Gross\namount"\n" A-1 " , "Settled","1,5\n""x"""\nA-2,Refused,\n',
        "Id,Type,Id,Reference\n1,Settled,2,A-1\n1,Refused,2,A-2\n",
    ],
)
def test_a_report_gives_the_same_plan_however_it_was_saved(text):
    assert plan(text, "A-1", "A-2", "A-3") == ["complete", "leave", "release"]


@pytest.mark.parametrize(
    ("order", "rows"),
    [
        ("007", "7,Settled,p\n"),
        ("7", "007,Settled,p\n"),
        ("000", "0,Settled,p\n"),
        ("1234", '"1,234.00",Settled,p\n'),
        ("12.50", "12.5,Settled,p\n"),
        ("2026.1230", "2026.123,Settled,p\n"),
        ("3-12", "03/12/26,Settled,p\n"),
        ("3-12", "2026-03-12,Settled,p\n"),
        ("1234567890123456789", "1234567890123450000,Settled,p\n"),
        ("1234567890123456789", "1234567890123460000,Settled,p\n"),
        *(("A-3", f"{cell},Refused,p\n") for cell in ("1.2E+15", '"1,2e+15"', "#NAME?", "3-Dec")),
        ("ação-1", "ação-1".encode().decode("cp1252") + ",Settled,p\n"),
        ("ação-1", "a??o-1,Settled,p\n"),
        ("A-3", "\uff21\uff0d\uff13,Settled,p\n"),
        ("注文", "??,Settled,p\n"),
        ("A-3", "p3,Settled,A-3\n"),
        *(("48213", f"{cell},Settled,p\n") for cell in ("WC-48213", "wc048213", "48213/2")),
        ("48213", "B,Settled,order_48213\n"),
        ("A-3", "B,Settled,shop/A-3-retry\n"),
        ("SO-2026-000481-invoice", "so-2026-0004,Settled,p\n"),
        ("SO-2026-000481-invoice", "WC-SO-2026-00048...,Settled,p\n"),
        ("SO-2026-000481-invoice", "B,Settled,`SO-2026-000481-in\n"),
        ("A-3", "Total for A-3,80\n"),
        ("A-3", "A-3,Settled,Declined\n"),
        ("A-3", "A-3,Settled,`pending\n"),
        ("1234567890123456", "Id,Type,Reference\np3,Settled,1.23457E+15\n"),
        ("注文", "p3,Settled,注文\n"),
        ("A-3", "B,Settled,order:A-3\n"),
        ("A-3", "B,Settled,Paid for A-3.\n"),
        ("Order 3", "B,Settled,refund of order 3\n"),
        ("A-3", 'B,Settled,"5 inch\nA-3,Settled,7"\n'),
        ("A-3", "A-3,Settled\n"),
        ("A-3", "A-3,Settled,1,50\n"),
        ("A-31", "A-3"),
        ("A-3", "A-3;Settled;p\n"),
        ("A-3", "A-3,Settled,p\na-3,Settled,q\n"),
        ("ação-1", "ACAO-1,Settled,p\n"),
        ("ação-1", "B,Settled,WC-a??o-1\n"),
        ("Straße-1", "B,Settled,for\xa0Straße-1".encode().decode("cp1252") + "\n"),
        ("48213", "B,Settled,订单48213\n"),
        ("48213", "B,Settled,48213:01\n"),
        ("48213", 'B,Settled,"48213,48214,57"\n'),
        ("INV 481", "B,INV,481\n"),
        ("2024.10", "B,Settled,2024.10\n"),
        ("INV-2026-03-0042", "B,Settled,WC-INV-2026-03-0042\n"),
        ("Invoice 481 of March", "Invoice 481 ,Settled,p\n"),
    ],
)
def test_a_bent_or_unclear_row_neither_frees_nor_completes(order, rows):
    assert plan(CLEAN + rows, "A-1", order) == ["complete", "leave"]


@pytest.mark.parametrize("last", ["SC,Sett", "Total,WC48213,1,000.00\n"])
def test_a_damaged_payment_that_begins_like_a_total_stops_releases(last):
    assert plan(CLEAN + last, "A-1", "48213") == ["complete", "leave"]


def test_a_section_above_the_header_is_searched_like_any_other():
    section = "Reference,Type\nWC-48213,Settled\nSO-2026-000481-in,Settled\n\n"
    orders = ("A-1", "48213", "SO-2026-000481-invoice", "B")
    assert plan(section + CLEAN, *orders) == ["complete", "leave", "leave", "release"]


def test_a_report_that_may_be_cut_or_has_no_values_frees_nothing():
    assert plan("Type,Reference\nSettled,C\nSettled,A-3", "A-31", "B", "C") == [
        "leave",
        "release",
        "complete",
    ]
    assert plan("Reference,Type\n", "A") == plan("Reference,Type\n,Settled\n", "A") == ["leave"]


def test_a_part_of_another_value_or_of_a_time_is_no_mention():
    rows = "A-31,Settled,12:17:00\nINV/8,Settled,7\n"
    assert plan(CLEAN + rows, "A-3", "17", "INV/7", "A-1") == ["release"] * 3 + ["complete"]


def test_only_a_lone_readable_doubt_is_settled():
    assert plan(CLEAN, "A-1", "a-1", "B", "B") == ["leave"] * 4
    assert plan(CLEAN, "A-1", "'A-1") == ["leave"] * 2
    assert plan(CLEAN, "A-1", doubt("A-1", state=State.IN_FLIGHT)) == ["leave"]
    assert plan(CLEAN + "7,Settled,p\n", "7", "007") == ["leave"] * 2
    assert plan(CLEAN + "A-1,Refused,p0\n", "A-1") == ["complete"]
    for odd in ({"reopened_at": NOON}, {"remembered": None}, {"remembered": {}}):
        assert plan(CLEAN, doubt("A-1", **odd), doubt("B", **odd)) == ["leave"] * 2
    for odd in ({"policy": None}, {"late_status": 201}, {"state": State.LAPSED}):
        assert plan(CLEAN, doubt("A-1", **odd), doubt("B", **odd)) == ["complete", "leave"]


def test_only_a_deadline_within_the_span_is_released():
    doubts = [doubt(f"B{n}", deadline_at=NOON + n * HOUR) for n in (-2, 0, 2)]
    assert plan(CLEAN, "A-1", *doubts)[1:] == ["release", "release", "leave"]
    assert plan(CLEAN, "A-1", *doubts, release_after=NOON - HOUR)[1:] == [
        "leave",
        "release",
        "leave",
    ]
    assert plan(CLEAN, *doubts, release_before=None) == ["leave"] * 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "it is empty"),
        (CLEAN.replace("Reference", "Ref"), "no column is called 'Reference'; line 1 has 'Ref'"),
        (CLEAN.replace("Id", "reference"), "columns 1 and 3 are each called"),
        (CLEAN.replace("p2", '"p2'), "line 3: a quote is never closed"),
        (CLEAN + '"' + "x\n" * 70_000, "line 5: field larger"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadReport, match=cause):
        plan(text, "A-1")


def test_a_marked_cell_keeps_its_leading_zeros():
    assert plan(CLEAN + '="007",Settled,p\n\'008,Settled,p\n', "007", "008") == ["complete"] * 2


def test_dates_amounts_and_short_starts_are_no_mention():
    rows = "SO-2026-000,Settled,2026-03-12T10:15:00+01:00\nB,Settled,15.50\nWC-482130,Settled,p\n"
    rows += "C,Settled,2026/03/12 10:15:00 -0800\nD,Settled,3/12/26 10:15 AM\n"
    orders = ("12", "15", "48213", "SO-2026-000481")
    assert plan(CLEAN + rows, "A-1", *orders)[1:] == ["release"] * 4


def test_a_report_that_lists_no_record_frees_nothing():
    assert plan(CLEAN, "B") == plan(CLEAN, "B", doubt("A-1", state=State.IN_FLIGHT)) == ["leave"]
    assert plan(CLEAN, "B", "A-2") == ["release", "leave"]  # A row counts whatever --where says.


def test_a_row_that_failed_completes_only_if_where_names_its_column():
    text = "Reference,Status,Name\nA,Payment Received,Error Ltd\nB,CaptureFailed,x\nC,Pending,x\n"

    def actions(where):
        report = Report(io.StringIO(text), ["Reference"])
        made = Plan([*map(doubt, "ABC")], report, MatchOptions("order", "Reference", where))
        return [each.action for each in made.items]

    assert actions({}) == ["complete", "leave", "leave"]
    assert actions({"status": ["Payment Received", "Pending"]}) == ["complete", "leave", "complete"]


@pytest.mark.parametrize(
    ("column", "cell", "action"),
    [
        *(("Status", each, "leave") for each in ("Incomplete", "Blocked", "Unpaid", "Voided")),
        *(("Status", each, "leave") for each in ("requires_payment_method", "Not Authorised")),
        ("Record Type", "SettledReversed", "leave"),
        ("Gateway Response", "Declined by issuer", "leave"),
        ("Result", "No - declined", "leave"),
        ('"Payment\nStatus"', "Capture Failed", "leave"),
        ("Note", "Unsuccessful", "leave"),
        *(("Status", each, "complete") for each in ("SentForSettle", "Refunded", "available")),
        ("Type", "Card Not Present", "complete"),
        ("Processor Response", "No Error", "complete"),
        ("AVS Response", "Postal code check failed", "complete"),
    ],
)
def test_a_row_that_says_the_money_did_not_arrive_completes_nothing(column, cell, action):
    report = Report(io.StringIO(f"Reference,{column}\nA,{cell}\n"), ["Reference"])
    [item] = Plan([doubt("A")], report, MatchOptions("order", "Reference", {})).items
    assert item.action == action


def test_only_a_first_attempt_is_released_by_its_id():
    records = [doubt("", attempt=f"id-{n}", attempts=count) for n, count in enumerate((2, 1, 2))]
    report = Report(io.StringIO("Attempt\nID-0\n"), ["Attempt"])
    made = Plan(records, report, MatchOptions("attempt", "Attempt", {}, NOON + HOUR))
    assert [each.action for each in made.items] == ["complete", "release", "leave"]
