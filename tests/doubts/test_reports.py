"""What a report, however it was saved or bent, says of each doubt."""

import io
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
        ("007", '="007",Settled,p\n'),
        ("007", "'007,Settled,p\n"),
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
    ],
)
def test_a_bent_or_unclear_row_neither_frees_nor_completes(order, rows):
    assert plan(CLEAN + rows, "A-1", order) == ["complete", "leave"]


def test_a_report_that_may_be_cut_or_has_no_values_frees_nothing():
    assert plan("Type,Reference\nSettled,A-3", "A-31", "B") == ["leave", "release"]
    assert plan("Reference,Type\n", "A") == plan("Reference,Type\n,Settled\n", "A") == ["leave"]


def test_a_part_of_another_value_or_of_a_time_is_no_mention():
    rows = "A-31,Settled,12:17:00\nINV/8,Settled,7\n"
    assert plan(CLEAN + rows, "A-3", "17", "INV/7") == ["release"] * 3


def test_only_a_lone_readable_doubt_is_settled():
    assert plan(CLEAN, "A-1", "a-1", "B", "B") == ["leave"] * 4
    assert plan(CLEAN, "A-1", doubt("A-1", state=State.IN_FLIGHT)) == ["leave"]
    assert plan(CLEAN + "7,Settled,p\n", "7", "007") == ["leave"] * 2
    assert plan(CLEAN + "A-1,Refused,p0\n", "A-1") == ["complete"]
    for odd in ({"reopened_at": NOON}, {"remembered": None}, {"remembered": {}}):
        assert plan(CLEAN, doubt("A-1", **odd), doubt("B", **odd)) == ["leave"] * 2
    for odd in ({"policy": None}, {"late_status": 201}, {"state": State.LAPSED}):
        assert plan(CLEAN, doubt("A-1", **odd), doubt("B", **odd)) == ["complete", "leave"]


def test_only_a_deadline_within_the_span_is_released():
    doubts = [doubt(f"B{n}", deadline_at=NOON + n * HOUR) for n in (-2, 0, 2)]
    assert plan(CLEAN, *doubts) == ["release", "release", "leave"]
    assert plan(CLEAN, *doubts, release_after=NOON - HOUR) == ["leave", "release", "leave"]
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
