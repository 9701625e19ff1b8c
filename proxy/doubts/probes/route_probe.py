"""One route's probe at work on one doubt: asking, believing or not, and settling."""

import time
from collections.abc import Callable
from functools import partial

from proxy.doubts.probes.borrowed import Borrowed
from proxy.doubts.probes.controls import Controls
from proxy.doubts.probes.endpoints import Endpoint, Troubled
from proxy.doubts.probes.known_payments import KnownPayments
from proxy.doubts.probes.queries import Inquiry, Unaskable, inquiry_for
from proxy.doubts.probes.readings import Reading
from proxy.rules.probe import Probe
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.store.decisions import Decision
from proxy.store.doubts import Doubt
from proxy.telemetry.logs import log

_MIN_BACK_OFF_S, _MAX_BACK_OFF_S = 1.0, 300.0


class RouteProbe:
    def __init__(
        self, store: Store, rules: tuple[Rule, ...], rule: Rule, probe: Probe, endpoint: Endpoint
    ) -> None:
        self.route, self.probe, self.endpoint = rule.name, probe, endpoint
        self._store, self._rule = store, rule
        payments = partial(KnownPayments, store, rules, rule, probe)
        self._controls = Controls(rule.name, endpoint, payments) if probe.control else None

    async def examine(
        self,
        doubt: Doubt,
        borrowed: Borrowed | None = None,
        answered: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """Tells `answered` at once whether the endpoint was well. Raises Unavailable."""
        store = self._store
        if (terms := doubt.policy) is None:
            await store.doubts.note_probe(
                doubt, "not asked: the record cannot be read", _MAX_BACK_OFF_S
            )
            return
        age_s = terms.deadline_s + doubt.past_deadline_s
        again_in_s = min(max(age_s / 2, _MIN_BACK_OFF_S), _MAX_BACK_OFF_S)
        try:
            reading = await self._believed(doubt, borrowed, answered)
        except Unaskable as error:
            reading = Reading("unclear", f"not asked: {error}")
        except Troubled as error:
            answered(False)
            reading = Reading("unclear", str(error))

        verdict, note, payment = reading
        decision = Decision(doubt.id, doubt.attempt, "probe", note, unless_reopened=True)
        is_settled = False
        if payment is not None:
            is_settled = await store.decisions.complete(decision, payment, terms.ttl_s)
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

    async def _believed(
        self, doubt: Doubt, borrowed: Borrowed | None, answered: Callable[[bool], None]
    ) -> Reading:
        """What may be acted on. Whatever may not be is "unclear"."""
        inquiry = inquiry_for(self._rule, self.probe, doubt)
        if borrowed:
            inquiry = inquiry._replace(
                borrowed=borrowed.headers, caveat=inquiry.caveat or borrowed.caveat
            )
        asked_at = time.monotonic()
        reading = await self.endpoint.ask(inquiry)
        answered(True)
        if reading.verdict in ("found", "unclear"):
            return reading
        if objection := self._objection(doubt, inquiry):
            return Reading("unclear", f"{reading.note}, {objection}")
        if reading.verdict == "failed" or self._controls is None:
            return reading

        controls = self._controls
        proof = await (
            controls.of_caller(inquiry, borrowed.is_callers)
            if borrowed
            else controls.shared(inquiry.framing)
        )
        if proof.objection:
            return Reading("unclear", proof.objection)
        # The endpoint may have been mended between the question and the control. That is ruled out
        # by a control before the question too, or else by asking again.
        return reading if proof.passing_since <= asked_at else await self.endpoint.ask(inquiry)

    def _objection(self, doubt: Doubt, inquiry: Inquiry) -> str | None:
        """Why it does not follow that the request had no effect."""
        if (early_s := self._early_s(doubt)) is None:
            return "which frees nothing without absent_after"
        if inquiry.caveat:
            return f"but {inquiry.caveat}"
        return "but the request could still take effect" if early_s >= 0 else None

    def _early_s(self, doubt: Doubt) -> float | None:
        absent_after = self.probe.absent_after
        return None if absent_after is None else absent_after - doubt.past_deadline_s
