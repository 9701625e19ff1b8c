"""A short drill, its control, and the judge of both."""

import re
import sys
from pathlib import Path

import pytest

from tests import rig
from tests.drill import faults, judge
from tests.drill.callers import Answer, Payment
from tests.drill.faults import kinds_for
from tests.drill.stage import RELEASE_2

KINDS = kinds_for()


async def drill(*options):
    """Its exit status, and the first number of each row of its tables."""
    ran = await rig.run(
        *("-m", "tests.drill", *options),
        command=sys.executable,
        cwd=Path(__file__).parents[2],
        timeout=600,
    )
    print(ran.stdout, ran.stderr)
    rows = re.findall(r"^ *([a-z].*?)  +([\d,]+)", ran.stdout, re.MULTILINE)
    return ran.returncode, {name: int(number.replace(",", "")) for name, number in rows}


async def test_every_kind_of_fault_leaves_each_payment_charged_once_and_settled():
    status, rows = await drill("--payments", 3000, "--faults", len(KINDS))
    assert status == 0
    assert [rows[kind.name] for kind in KINDS] == [1] * len(KINDS)
    assert rows["charges"] == 3000
    assert rows["completed by a probe"] > 0
    assert rows["freed by a probe"] > 0
    assert rows["doubts announced"] >= rows["completed by a probe"] + rows["freed by a probe"]
    assert rows["caller_changed"] > 0
    assert rows["two tokens on a key that is no UUID"] > 0
    assert rows["left in doubt"] == 0
    assert rows["changes of key scheme"] == 4


async def test_a_failover_and_a_restore_that_lose_commits_charge_nobody_twice():
    status, rows = await drill("--payments", 400, "--faults", 2, "--lossy")
    assert status == 0
    assert (rows[faults.LOSSY_FAILOVER.name], rows[faults.RESTORE.name]) == (1, 1)
    assert rows["charges"] == 400
    assert rows["losses that the proxies reported"] > 0
    assert rows["left in doubt"] == 0


async def test_a_forwarder_with_no_protection_fails_the_drill():
    kinds = len(kinds_for(unprotected=True))
    status, rows = await drill("--payments", 100 * kinds, "--faults", kinds, "--unprotected")
    assert status == 1
    assert rows["faults"] == kinds
    assert rows[judge.CHARGED_TWICE] >= rows["charged twice by a plain retry"] > 0


def test_release_2_suffers_faults_through_the_first_half_and_is_ended_in_the_second():
    plan = list(enumerate(faults.plan(300, 1, KINDS)))
    its_own = [(number, each.kind) for number, each in plan if each.target == RELEASE_2]
    assert {kind.ends_release_2 for number, kind in its_own if number < 150} == {False}
    assert any(kind.ends_release_2 for _, kind in its_own)


@pytest.mark.parametrize(
    ("ledger", "answers", "must_settle", "failed"),
    [
        ([b"1"], [("paid", b"1"), ("replayed", b"1")], True, set()),
        ([b"1"], [("outcome_unknown", None)], False, set()),
        ([b"1"], [("outcome_unknown", None)], True, {judge.UNSETTLED}),
        ([b"1"], [("in_progress", None)], False, {judge.LOST, judge.UNSETTLED}),
        ([b"1", b"2"], [("replayed", b"1")], True, {judge.CHARGED_TWICE}),
        ([b"1"], [("paid", b"1"), ("replayed", b"1 ")], True, {judge.OTHER_BYTES}),
        ([], [("replayed", b"1")], True, {judge.OTHER_BYTES}),
        ([b'"a"'], [("replayed", b'"a"', "b")], True, {judge.ANOTHERS}),
        ([b"1"], [("caller_changed", None), ("replayed", b"1")], True, {judge.STRANGE}),
        ([b"1"], [("key_reused", None), ("replayed", b"1")], True, {judge.STRANGE}),
    ],
)
def test_each_of_the_judges_checks_can_fail(ledger, answers, must_settle, failed):
    payment = Payment("key", "retries", answers=[Answer(0, 0, *answer) for answer in answers])
    found = judge.violations([payment], {"key": ledger}, must_settle=must_settle)
    assert {check for check, payments in found.items() if payments} == failed
