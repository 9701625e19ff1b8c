"""Why a case went wrong, and the line of YAML that cures it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from proxy.config.layers import Stack
from proxy.config.loader import Traced
from proxy.messages import Response
from proxy.onboarding.findings import Advice
from proxy.onboarding.samples import KEY, Sample
from proxy.onboarding.scalars import spelled
from proxy.rules.routing import match
from proxy.rules.selectors import Selector

_MAX_DEPTH = 8
_STABLE_SCOPE = "{jwt: {jwks_url: URL}, scope: jwt:sub}"


class Cures:
    def __init__(self, traced: Traced, sample: Sample) -> None:
        rules, self._sample = traced.settings.rules, sample
        found = match(rules, sample.method, sample.path)
        self.rule = found.rule if found else None
        self._stack: Stack | None = traced.stacks[rules.index(found.rule)] if found else None
        self._file = traced.stacks[0].layers[1].document if traced.stacks else None

    def for_unguarded(self) -> Advice:
        sample, rule = self._sample, self.rule
        if rule and rule.mode == "off":
            return self._advice("This request's route is off.", "mode: enforce")
        if rule and not rule.is_fallback:
            return self._for_key_elsewhere()
        path, key = spelled(sample.path.replace(KEY, "{key}")), spelled(self._key_place())
        route = f"- {{path: {path}, methods: [{sample.method}], key: {key}}}"
        return Advice("No route guards this request. Add one under `routes`.", route)

    def for_new_credential(self) -> Advice:
        return self._advice(
            "The new credential made it another caller's key. Take the caller from a verified "
            f"token, as in {_STABLE_SCOPE}, or refuse a key that is already in use.",
            "unique_keys: always",
        )

    def for_freed_key(self, *, was_in_doubt: bool) -> Advice:
        rule = self.rule
        assert rule
        if was_in_doubt and rule.policy.on_doubt != "hold":
            why = (
                f"With `on_doubt: {rule.policy.on_doubt}`, a payment whose outcome is unknown is "
                "sent again. That is safe only if the backend itself deduplicates."
            )
            return self._advice(why, "on_doubt: hold")
        if was_in_doubt and rule.probe and rule.probe.absent_after is not None:
            why = (
                "The probe freed the key of a payment that was made. Mend what it asks, give the "
                "backend longer with `absent_after`, and have the probe prove itself."
            )
            return self._advice(why, "control: true  # under probe", "probe")
        return self._advice("The first answer had expired when the retry came.", "ttl: 24h")

    def for_blind_probe(self, note: str | None) -> Advice:
        assert self.rule
        assert self.rule.probe
        why = f"The probe did not find a payment that was made: {note or 'it was not asked'}."
        if self.rule.probe.absent_after is not None and not self.rule.probe.control:
            why += " If it stays so, `absent_after` frees the key and a retry is charged again."
            return self._advice(why, "control: true  # under probe", "probe")
        return self._advice(f"{why} Check what it asks, and with which credential.", None, "probe")

    def for_credulous_probe(self) -> Advice:
        why = (
            "The probe found a payment that never reached the backend, and its retry was told so. "
            "Have it ask for this payment alone, and say which answers mean paid."
        )
        return self._advice(why, "outcomes: [{body: {status: paid}, then: store}]", "probe")

    def for_shared_answer(self, header: str) -> Advice | None:
        if self.rule is None or self.rule.vouched_selectors:
            return None
        read = {
            "cookie" if each.source == "cookie" else each.name
            for each in self.rule.key_scheme.scope
        }
        if header.lower() in read:
            return None
        why = f"`scope` does not read {header}, so any caller with this key is shown the answer."
        return self._advice(why, f"scope: {self._selector_of(header)}")

    def for_proxys_refusal(self, code: str, detail: str) -> Advice:
        why = f"The rules refuse the sample with {code}: {detail}"
        if code in ("key_missing", "key_reused"):
            return self._for_key_elsewhere(f"{why} ")
        if code == "key_invalid" and "longer" in detail:
            return self._advice(why, "max_key_length: 255")
        if code == "key_invalid" and "UUID" in detail:
            return self._advice(f"{why} Let {KEY} stand alone, or take any key.", "format: any")
        if code == "scope_missing" and self._sample.header("Cookie"):
            return self._advice(why, f"scope: {self._selector_of('Cookie')}")
        return Advice(why)

    def for_backends_refusal(self, answer: Response) -> Advice:
        why = (
            f"The backend answered the sample with {answer.status}, which the rule does not store."
        )
        if 300 <= answer.status < 400:
            why += " If that is how it says paid, a retry would be charged again."
            return self._advice(why, f"store_statuses: [2xx, {answer.status}]")
        return Advice(
            f"{why} Check its credential and its body, and put {KEY} in any value that must be new "
            "for each payment."
        )

    def _for_key_elsewhere(self, start: str = "") -> Advice:
        why = f"{start}The rule does not look where the sample has {KEY}."
        return self._advice(why, f"key: {spelled(self._key_place())}")

    def _advice(self, why: str, yaml: str | None, field: str = "") -> Advice:
        """At the line of the file that sets the field, or else at that of the route."""
        field = field or (yaml or "").partition(":")[0]
        if self._stack is None:
            return Advice(why, yaml)
        origin, route = self._stack.origin(field), self._stack.route
        if origin and origin.document is self._file:
            return Advice(why, yaml, str(origin.place(field)))
        if route.document is self._file:
            return Advice(why, yaml, str(route.place()))
        return Advice(f"{why} Set it in `defaults`, or on a route of your own.", yaml)

    def _selector_of(self, header: str) -> str:
        if header.lower() != "cookie":
            return spelled(f"header:{header}")
        names = re.findall(r"(?:^|;) *([\w.-]+)=", self._sample.header("Cookie") or "")
        return spelled(f"cookie:{names[0] if len(names) == 1 else 'NAME'}")

    def _key_place(self) -> str:
        places = [str(each) for each in _key_places(self._sample) if each.name.isprintable()]
        places.sort(key=lambda each: "idempoten" not in each.lower())
        return next(iter(places), "header:Idempotency-Key")


def _key_places(sample: Sample) -> Iterator[Selector]:
    yield from (Selector("header", name) for name, value in sample.headers if KEY in value)
    members: Any = dict(parse_qsl(sample.body))
    with suppress(ValueError, RecursionError):
        members = json.loads(sample.body)
    yield from (Selector("body", ".".join(names)) for names in _holders(members, ()))
    query = parse_qsl(sample.target.partition("?")[2])
    yield from (Selector("query", name) for name, value in query if KEY in value)
    if KEY in sample.path:
        yield Selector("path", "key")


def _holders(value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(value, str) and KEY in value and names:
        yield names
    elif isinstance(value, dict | list) and len(names) < _MAX_DEPTH:
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _holders(member, (*names, str(name)))
