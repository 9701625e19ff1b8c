"""Probing one doubt: ask the endpoint, test what it says, and settle the record.

A wrong "found" shows a caller somebody else's payment, and a wrong "not found" charges twice. So
every finding passes through `RouteProbe._check` before it is acted on. A new test of the evidence
belongs there, or in readings.py if it needs nothing but the response.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from proxy.core import digests
from proxy.doubts.probes.answers import answer_for
from proxy.doubts.probes.controls import Controls, KnownPayments
from proxy.doubts.probes.endpoints import Endpoint, EndpointError
from proxy.doubts.probes.queries import CannotProbe, Lookup, lookup_for
from proxy.doubts.probes.readings import Finding
from proxy.engine.request import GuardedRequest
from proxy.rules.probe import Probe
from proxy.rules.rule import Rule
from proxy.rules.selectors import Selector
from proxy.store import Store
from proxy.store.decisions import Decision
from proxy.store.doubts import Doubt, Paid
from proxy.telemetry.logs import log
from proxy.templates import CannotFill

_MIN_BACK_OFF_S, _MAX_BACK_OFF_S = 1.0, 300.0  # Arbitrary, and promised in docs/doubt.md.


class Borrowed(NamedTuple):
    """What a waiting retry lends to a probe with `borrow`. It is never stored or logged."""

    headers: tuple[tuple[bytes, bytes], ...]
    caveat: str | None  # why "not found" would prove nothing
    is_callers: Callable[[Paid], bool]


def borrow_from(retry: GuardedRequest, probe: Probe) -> Borrowed:
    sent, scope = retry.request.headers, retry.identity.scope
    headers = tuple(
        (name.encode(), value.encode(errors="surrogateescape"))
        for name in probe.borrow
        for value in sent.getall(name, ())
    )
    # If the retry lacks a header of the scope, so did the payment, since they have the same scope.
    of_scope = retry.rule.key_scheme.scope_parts.values()
    lacking = [
        name
        for name in probe.borrow
        if not sent.get(name) and Selector("header", name.lower()) not in of_scope
    ]

    def is_callers(paid: Paid) -> bool:
        if paid.owner is not None:
            return paid.owner == digests.owner(scope, paid.key)
        return paid.id == digests.record_id(scope, paid.key)

    return Borrowed(headers, f"the retry had no {lacking[0]}" if lacking else None, is_callers)


class RouteProbe:
    def __init__(
        self,
        store: Store,
        rules: tuple[Rule, ...],
        rule: Rule,
        probe: Probe,
        endpoint: Endpoint,
        upstream: str,
    ) -> None:
        self.route, self.probe, self.endpoint = rule.name, probe, endpoint
        self._store, self._rule, self._upstream = store, rule, upstream
        payments = partial(KnownPayments, store, rules, rule, probe, upstream)
        self._controls = Controls(rule, endpoint, payments) if probe.control else None

    async def examine(self, doubt: Doubt, borrowed: Borrowed | None = None) -> None:
        """Settles the doubt, or notes why not and when to probe it again. Raises Unavailable."""
        store = self._store
        if (policy := doubt.policy) is None:
            await store.doubts.note_probe(
                doubt, "not asked: the record cannot be read", _MAX_BACK_OFF_S
            )
            return
        age_s = policy.deadline_s + doubt.past_deadline_s
        again_in_s = min(max(age_s / 2, _MIN_BACK_OFF_S), _MAX_BACK_OFF_S)
        try:
            finding = await self._ask(doubt, borrowed)
        except CannotProbe as error:
            finding = Finding("unclear", f"not asked: {error}")
        except EndpointError as error:
            finding = Finding("unclear", str(error))
        except CannotFill as error:
            finding = Finding("unclear", f"the backend has the payment, but for its answer {error}")

        verdict, note, payment = finding.verdict, finding.note, finding.payment
        decision = Decision(doubt.id, doubt.attempt, "probe", note)
        is_settled = False
        if payment is not None:
            is_settled = await store.decisions.complete(decision, payment, policy.ttl_s)
        elif verdict == "absent":
            if not (is_settled := await store.decisions.release(decision)):
                note += ", but the record could not be released"
        elif (early_s := self._early_s(doubt)) is not None and early_s >= 0:
            again_in_s = min(again_in_s, early_s)
        if is_settled:
            log.info("a probe settled a doubt", route=self.route, key=doubt.key, found=verdict)
        if payment is not None or not is_settled:
            await store.doubts.note_probe(doubt, note, again_in_s)

    def close(self) -> None:
        self.endpoint.close()
        if self._controls:
            self._controls.close()

    async def _ask(self, doubt: Doubt, borrowed: Borrowed | None) -> Finding:
        lookup = lookup_for(self._rule, self.probe, doubt, self._upstream)
        if borrowed:
            lookup = lookup._replace(
                borrowed=borrowed.headers, caveat=lookup.caveat or borrowed.caveat
            )
        asked_at = time.monotonic()
        finding = await self.endpoint.ask_about_doubt(lookup)
        finding = await self._check(finding, doubt, lookup, borrowed, asked_at)
        if finding.payment and self.probe.answer:
            known = {**(doubt.remembered or {}), "key": doubt.key, "attempt": doubt.attempt}
            return finding._replace(payment=answer_for(self.probe.answer, finding.payment, known))
        return finding

    async def _check(
        self,
        finding: Finding,
        doubt: Doubt,
        lookup: Lookup,
        borrowed: Borrowed | None,
        asked_at: float,
    ) -> Finding:
        """Returns the finding if it may be acted on, and otherwise an "unclear" that says why."""
        if finding.verdict == "unclear":
            return finding
        if finding.verdict != "found" and (objection := self._objection(doubt, lookup)):
            return Finding("unclear", f"{finding.note}, {objection}")
        if (controls := self._controls) is None:
            return finding

        tests = []
        if finding.verdict == "absent" or lookup.context.upstream:
            is_callers = borrowed.is_callers if borrowed else None
            tests.append(partial(controls.find_known, lookup, is_callers))
        if finding.payment or finding.operation:
            tests.append(partial(controls.miss_decoy, lookup))
        passing_since = 0.0
        for test in tests:
            if (result := await test()).objection:
                return Finding("unclear", result.objection)
            passing_since = max(passing_since, result.passing_since)
        if passing_since <= asked_at:
            return finding

        # The endpoint may have been broken when we asked, and repaired before the controls. They
        # had not passed before we asked, so we ask again. A new kind of finding is not yet tested.
        again = await self.endpoint.ask(lookup)
        is_same = (again.verdict, bool(again.operation)) == (
            finding.verdict,
            bool(finding.operation),
        )
        if is_same or again.verdict == "unclear":
            return again
        return Finding("unclear", "the backend's answer changed while it was being tested")

    def _objection(self, doubt: Doubt, lookup: Lookup) -> str | None:
        """Why "not found" does not show that the payment had no effect, or None if it does."""
        if (early_s := self._early_s(doubt)) is None:
            return "which frees nothing without absent_after"
        if lookup.caveat:
            return f"but {lookup.caveat}"
        return "but the request could still take effect" if early_s >= 0 else None

    def _early_s(self, doubt: Doubt) -> float | None:
        """How long until "not found" may be believed. None if it never may."""
        absent_after = self.probe.absent_after
        return None if absent_after is None else absent_after - doubt.past_deadline_s
