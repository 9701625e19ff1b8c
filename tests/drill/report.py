"""The tables, and the evidence when something went wrong."""

import statistics
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from tests.drill.faults import ALL_KINDS
from tests.drill.judge import CHARGED_TWICE

_STORIES_PER_CHECK = 20


def show(result, options):
    print(f"\n{'Fault':<38}{'Times':>8}{'Payments hit':>14}")
    for kind in ALL_KINDS:
        if hits := [fault.hit for fault in result.faults if fault.kind is kind and fault.hit]:
            print(f"{kind.name:<38}{len(hits):>8}{sum(hits):>14,}")
    outcomes = Counter(answer.outcome for each in result.payments for answer in each.answers)
    _table("Answers to callers", outcomes.most_common())
    _table("Run", _figures(result, options))
    _table("Violations: payments that were", [(c, len(p)) for c, p in result.violations.items()])
    print()
    for complaint in result.complaints:
        print(f"Also: {complaint}")
    as_it_must = options.unprotected and result.violations[CHARGED_TWICE] and not result.complaints
    if options.keep_logs or not (result.passed or as_it_must):
        print(
            f"The logs, the faults and the worst payments' stories are in {_save_evidence(result)}"
        )
    if as_it_must:
        print("FAILED, as a forwarder with no protection must")
    else:
        print("PASSED" if result.passed else "FAILED")


def _figures(result, options):
    payments, doubts = len(result.payments), result.doubts

    def share(count):
        return f"{count:,} ({count / payments:.2%})"

    yield "payments", payments
    yield "faults", sum(fault.hit > 0 for fault in result.faults)
    yield "charges", sum(map(len, result.ledger.values()))
    yield "slowest charge, since its sending", f"{result.slowest_charge_s:.1f} s"
    if options.unprotected:
        twice = result.violations[CHARGED_TWICE]
        yield "charged twice by a plain retry", sum(each.habit == "retries" for each in twice)
    else:
        yield "changes of key scheme", result.scheme_changes
        changing = sum(each.needs_account_check for each in result.payments)
        yield "two tokens on a key that is no UUID", changing
        if options.release_2_command and not options.release_2:
            yield "payments that release 2 served", result.served_by_release_2
        if options.lossy:
            yield "losses that the proxies reported", result.losses_noticed
        if not options.citus:
            yield "ever in doubt", share(len(doubts.open | doubts.ended.keys()))
        yield "left in doubt", share(len(doubts.open))
        if not options.lossy:
            yield "doubts announced", result.announced
    if options.probes:
        yield "completed by a probe", doubts.audited["complete"]
        yield "freed by a probe", doubts.audited["release"]
        if seconds := [doubts.seconds(key) for key in doubts.ended]:
            yield "median time in doubt", f"{statistics.median(seconds):.1f} s"
            yield "longest time in doubt", f"{max(seconds):.1f} s"
    yield "duration", f"{result.seconds:.0f} s"


def _table(title, rows):
    print(f"\n{title}")
    for name, value in rows:
        text = f"{value:,}" if isinstance(value, int) else value
        print(f"  {name}  {text:>{56 - len(name)}}")


def _save_evidence(result):
    folder = Path(tempfile.mkdtemp(prefix="drill-"))
    lines, doubts = [], result.doubts
    doubted = [payment for payment in result.payments if payment.key in doubts.ended]
    doubted.sort(key=lambda payment: doubts.seconds(payment.key), reverse=True)
    for check, payments in {**result.violations, "among the longest in doubt": doubted}.items():
        for payment in payments[:_STORIES_PER_CHECK]:
            lines.append(f"\n{payment.key} ({payment.habit}) was {check}")
            lines.append(f"  ledger: {result.ledger.get(payment.key)}")
            lines += [
                f"  in doubt from {_clock(began)} to {_clock(ended)}: {note}"
                for began, ended, note in doubts.ended.get(payment.key, ())
            ]
            lines += [
                f"  {_clock(answer.at)} proxy {answer.via}: {answer.outcome} {answer.receipt or ''}"
                for answer in payment.answers
            ]
    (folder / "payments.txt").write_text("\n".join(lines))
    faults = [
        f"{_clock(fault.began_at)} to {_clock(fault.ended_at)} {fault.kind.name} ({fault.target})\n"
        for fault in result.faults
    ]
    (folder / "faults.txt").write_text("".join(faults))
    for number, log in enumerate(result.logs):
        (folder / f"proxy-{number}.log").write_text(log)
    return folder


def _clock(seconds):
    return datetime.fromtimestamp(seconds, UTC).time().isoformat("milliseconds")
