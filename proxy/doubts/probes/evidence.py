"""Probing one doubt: ask the endpoint, test what it says, and settle the record.

A wrong "found" shows a caller somebody else's payment, and a wrong "not found" charges twice. So
every finding passes through `RouteProbe._tested_finding` before it is acted on. A new test of the
evidence belongs there, in readings.py if it needs nothing but the response, or in controls.py if it
sends a request of its own.
"""

import json
import time
from decimal import Decimal
from typing import Any

from proxy.bodies.json_paths import member
from proxy.doubts.probes.controls import Controls, ProbedRoute
from proxy.doubts.probes.endpoints import Endpoint
from proxy.doubts.probes.queries import Borrowed, CannotProbe, Lookup, lookup_for
from proxy.doubts.probes.readings import Finding
from proxy.messages import Response
from proxy.rules.probe import ANSWER_PLACEHOLDER, ITEM, Answer
from proxy.store.decisions import Decision
from proxy.store.doubts import Doubt
from proxy.telemetry.logs import log
from proxy.templates import CannotFill, encode_json, fill_body, fill_headers, fill_json, names_in

_MIN_BACK_OFF_S, _MAX_BACK_OFF_S = 1.0, 300.0  # Arbitrary, and promised in docs/doubt.md.


class RouteProbe:
    def __init__(self, route: ProbedRoute, endpoint: Endpoint) -> None:
        self.route, self.endpoint = route, endpoint
        self._controls = Controls(route, endpoint) if route.probe.control else None

    async def examine(self, doubt: Doubt, borrowed: Borrowed | None = None) -> None:
        """Settles the doubt, or notes why not and when to probe it again. Raises Unavailable."""
        store, probe, policy = self.route.store, self.route.probe, doubt.policy
        if policy is None:
            note = "not asked: the record cannot be read"
            await store.doubts.note_probe(doubt, note, _MAX_BACK_OFF_S)
            return
        try:
            finding = await self._tested_finding(doubt, borrowed)
            if finding.payment and probe.answer:
                finding = finding._replace(payment=_filled(probe.answer, finding.payment, doubt))
        except CannotProbe as error:
            finding = Finding("unclear", f"not asked: {error}")
        except CannotFill as error:
            finding = Finding("unclear", f"the backend has the payment, but for its answer {error}")

        note = finding.note
        decision = Decision(doubt.id, doubt.attempt, "probe", note)
        about = {"route": self.route.rule.name, "key": doubt.key, "reason": note}
        if finding.payment:
            if await store.decisions.complete(decision, finding.payment, policy.ttl_s):
                log.info("a probe settled a doubt", action="complete", **about)
        elif finding.verdict == "absent":
            if await store.decisions.release(decision):
                log.info("a probe settled a doubt", action="release", **about)
                return
            note += ", but the record could not be released"

        age_s = policy.deadline_s + doubt.past_deadline_s
        again_in_s = min(max(age_s / 2, _MIN_BACK_OFF_S), _MAX_BACK_OFF_S)
        if probe.absent_after is not None and doubt.past_deadline_s <= probe.absent_after:
            again_in_s = min(again_in_s, probe.absent_after - doubt.past_deadline_s)
        await store.doubts.note_probe(doubt, note, again_in_s)

    def close(self) -> None:
        self.endpoint.close()
        if self._controls:
            self._controls.close()

    async def _tested_finding(self, doubt: Doubt, borrowed: Borrowed | None) -> Finding:
        """A finding that may be acted on, or else an "unclear" that says why not."""
        rule, probe = self.route.rule, self.route.probe
        lookup = lookup_for(rule, probe, doubt, self.route.upstream)._replace(borrowed=borrowed)
        asked_at = time.monotonic()
        finding = await self.endpoint.ask_about_doubt(lookup)
        if finding.verdict in ("absent", "failed"):
            if probe.absent_after is None:
                return finding.doubted("which frees nothing without absent_after")
            if caveat := lookup.caveat or (borrowed and borrowed.caveat):
                return finding.doubted(f"but {caveat}")
            if doubt.past_deadline_s <= probe.absent_after:
                return finding.doubted("but the request could still take effect")
        if finding.payment and (rivals := await self._rivals_of(doubt, lookup)):
            note = "the backend's payment is that of this request under another credential"
            return Finding("absent" if any(rivals) else "unclear", note)
        if finding.verdict == "unclear" or self._controls is None:
            return finding
        return await self._controls.test(finding, lookup, asked_at)

    async def _rivals_of(self, doubt: Doubt, lookup: Lookup) -> list[bool]:
        """A proxy can die before it has given back a claim that it never forwarded.

        The payment that a probe then finds was made under another credential, and has its own
        record. That cannot be so if it was found by this attempt. And under `on_doubt: retry` the
        doubt is better completed, since a retry would otherwise be forwarded.
        """
        if "attempt" in lookup.values[0] or (doubt.policy and doubt.policy.on_doubt == "retry"):
            return []
        return await self.route.store.doubts.rivals_of(doubt)


def _filled(answer: Answer, item: Response, doubt: Doubt) -> Response:
    """The probe's own `answer`, which a retry gets in place of the item. Raises CannotFill."""
    try:
        document = json.loads(item.body, parse_float=Decimal)
    except (ValueError, ArithmeticError):
        raise CannotFill("the item has a number that is too large to read") from None
    values: dict[str, Any] = doubt.placeholders()
    for name in names_in([answer.headers, answer.body], ANSWER_PLACEHOLDER):
        first, *path = name.split(".")
        if first == ITEM and name not in values:
            values[name] = member(document, path)
        if values.get(name) is None:
            raise CannotFill(f"there is no value for {{{name}}}")

    try:
        headers, body = fill_headers(answer.headers, values), b""
        if answer.body is not None and answer.content_type is None:
            headers["Content-Type"] = "application/json"
        if answer.is_text:
            body = fill_body(answer.body, values, answer.content_type or "").encode()
        elif answer.body is not None:
            body = encode_json(fill_json(answer.body, values))
        fields = [(name.encode(), value.strip().encode()) for name, value in headers.items()]
    except UnicodeError:
        raise CannotFill("a value is not valid text") from None
    return Response(item.status, fields, body)
