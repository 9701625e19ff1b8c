"""What `verify` found, the fixes that it suggests, and how both are printed."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl

import typer

from proxy.config.layers import LayeredRule
from proxy.config.loader import SettingsWithOrigins
from proxy.errors import printable
from proxy.messages import Response
from proxy.onboarding.files import to_yaml
from proxy.onboarding.http_file import KEY, Sample
from proxy.rules.routing import match
from proxy.rules.selectors import Selector


class Advice(NamedTuple):
    why: str
    yaml: str | None = None  # The suggested fix.
    place: str | None = None  # FILE:LINE


@dataclass
class Case:
    """The result of one case. Its fields are part of the output of `verify --json`."""

    name: str
    title: str
    through: Literal["backend", "rules"]
    sent: int
    reached: int  # How many copies reached the backend.
    stored: int  # How many of those got a response that the rule stores.
    differed: bool  # Whether those responses differed from each other.
    unguarded: bool  # Whether a copy passed the rules with no claim on its key.
    replies: list[str]  # What the caller got, in order.
    advice: list[Advice] = field(default_factory=list)
    callers: int = 1  # How many customers sent it. Each may pay once.
    fault: str | None = None  # What went wrong, other than a repeated payment.

    @property
    def is_repeated(self) -> bool:
        """Rules that guard nothing count as this even if the backend itself refused the copies."""
        return (self.reached if self.unguarded else self.stored) > self.callers

    @property
    def failed(self) -> bool:
        return self.through == "rules" and (self.is_repeated or self.fault is not None)

    def fail(self, fault: str, advice: Advice) -> None:
        self.fault = fault
        self.advice.append(advice)


class SampleRefused(Exception):
    """The rules or the backend refused the sample, so repeating it would prove nothing."""

    def __init__(self, advice: Advice) -> None:
        self.advice = advice


@dataclass
class Report:
    cases: list[Case] = field(default_factory=list)
    refusal: Advice | None = None

    @property
    def exit_status(self) -> int:
        return 1 if any(case.failed for case in self.cases) else 2 if self.refusal else 0

    @property
    def verdict(self) -> str:
        """The closing sentence. It says "accepted", since a response does not prove a charge."""
        if self.exit_status == 2:
            return "Nothing is proved: the sample was refused."
        without, within = (
            max(
                (each for each in self.cases if each.through == through and each.callers == 1),
                key=lambda each: each.stored,
            )
            for through in ("backend", "rules")
        )
        start = f"Without the proxy your backend accepted one payment {_times(without.stored)}"
        if without.stored > 1:
            start += ", with different answers" if without.differed else ", with the same answer"
        if within.stored == 1 and any(each.failed and each.is_repeated for each in self.cases):
            return f"{start}. These rules did not guard it: only the backend refused the copies."
        faults = ", and ".join(dict.fromkeys(each.fault for each in self.cases if each.fault))
        end = f" But {faults}." if faults else ""
        return f"{start}; with these rules, {_times(within.stored)}.{end}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


_MAX_DEPTH = 8  # How deep in a body the key is looked for. Arbitrary.
_STABLE_SCOPE = "{jwt: {jwks_url: URL}, scope: jwt:sub}"


class Advisor:
    """Explains why a case went wrong, and suggests the line of YAML that would fix it."""

    def __init__(self, loaded: SettingsWithOrigins, sample: Sample) -> None:
        rules, self._sample = loaded.settings.rules, sample
        found = match(rules, sample.method, sample.path)
        self.rule = found.rule if found else None
        self._stack: LayeredRule | None = (
            loaded.layered_rules[rules.index(found.rule)] if found else None
        )
        self._file = loaded.layered_rules[0].layers[1].document if loaded.layered_rules else None

    def for_unguarded(self) -> Advice:
        sample, rule = self._sample, self.rule
        if rule and rule.mode == "off":
            return self._advice("This request's route is off.", "mode: enforce")
        if rule and not rule.is_fallback:
            return self._for_key_elsewhere()
        path, key = to_yaml(sample.path.replace(KEY, "{key}")), to_yaml(self._key_place())
        route = f"- {{path: {path}, methods: [{sample.method}], key: {key}}}"
        return Advice("No route guards this request. Add one under `routes`.", route)

    def for_new_credential(self) -> Advice:
        if self.rule and not self.rule.credentials_change:
            why = "These rules take each credential for an account of its own."
            return self._advice(why, "credentials_change: true")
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

    def for_false_negative_probe(self, note: str) -> Advice:
        assert self.rule
        assert self.rule.probe
        why = f"The probe did not find a payment that was made: {note}."
        if self.rule.probe.absent_after is not None and not self.rule.probe.control:
            why += " If it stays so, `absent_after` frees the key and a retry is charged again."
            return self._advice(why, "control: true  # under probe", "probe")
        return self._advice(f"{why} Check what it asks, and with which credential.", None, "probe")

    def for_false_positive_probe(self) -> Advice:
        why = (
            "The probe found a payment that never reached the backend. "
            "Have it ask for this payment alone, and say which answers mean paid."
        )
        return self._advice(why, "outcomes: [{body: {status: paid}, then: store}]", "probe")

    def for_shared_response(self, header: str) -> Advice | None:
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

    def for_other_caller(self, header: str) -> Advice:
        why = f"Another {header} was shown the answer, so `scope` does not tell the two apart."
        return self.for_shared_response(header) or self._advice(why, None, "scope")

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

    def for_backends_refusal(self, response: Response) -> Advice:
        status = response.status
        why = f"The backend answered the sample with {status}, which the rule does not store."
        if 300 <= status < 400:
            why += " If that is how it says paid, a retry would be charged again."
            return self._advice(why, f"store_statuses: [2xx, {status}]")
        return Advice(
            f"{why} Check its credential and its body, and put {KEY} in any value that must be new "
            "for each payment."
        )

    def _for_key_elsewhere(self, start: str = "") -> Advice:
        why = f"{start}The rule does not look where the sample has {KEY}."
        return self._advice(why, f"key: {to_yaml(self._key_place())}")

    def _advice(self, why: str, yaml: str | None, field: str = "") -> Advice:
        """Point at the line of the user's file that sets the field, or else at the route."""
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
            return to_yaml(f"header:{header}")
        names = re.findall(r"(?:^|;) *([\w.-]+)=", self._sample.header("Cookie") or "")
        return to_yaml(f"cookie:{names[0] if len(names) == 1 else 'NAME'}")

    def _key_place(self) -> str:
        places = [str(each) for each in _key_places(self._sample) if each.name.isprintable()]
        places.sort(key=lambda each: "idempoten" not in each.lower())
        return next(iter(places), "header:Idempotency-Key")


def _key_places(sample: Sample) -> Iterator[Selector]:
    """A selector for each place where the sample has its key."""
    yield from (Selector("header", name) for name, value in sample.headers if KEY in value)
    members: Any = dict(parse_qsl(sample.body))
    with suppress(ValueError, RecursionError):
        members = json.loads(sample.body)
    yield from (Selector("body", ".".join(names)) for names in _members_with_key(members, ()))
    query = parse_qsl(sample.target.partition("?")[2])
    yield from (Selector("query", name) for name, value in query if KEY in value)
    if KEY in sample.path:
        yield Selector("path", "key")


def _members_with_key(value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(value, str) and KEY in value and names:
        yield names
    elif isinstance(value, dict | list) and len(names) < _MAX_DEPTH:
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members_with_key(member, (*names, str(name)))


_HEADINGS = {"backend": "Straight at the backend", "rules": "Through these rules"}
_INDENT = " " * 10


class ProgressPrinter:
    """Prints each case as it ends, and each piece of advice only once."""

    def __init__(self, *, to_stderr: bool) -> None:
        self._to_stderr, self._through = to_stderr, ""
        self._advised: set[Advice] = set()

    def show(self, case: Case) -> None:
        if case.through != self._through:
            self._through = case.through
            self._say(typer.style(f"\n{_HEADINGS[case.through]}", bold=True))
        word, color = ("note", "yellow") if case.advice else ("ok", "green")
        if case.failed or case.is_repeated:
            word, color = ("FAILED", "red") if case.failed else ("repeated", "yellow")
        self._say(typer.style(f" {word}".ljust(len(_INDENT)), fg=color) + case.title)
        counts = f"{case.sent} sent, {case.reached} reached the backend, {case.stored} accepted"
        if case.stored > 1:
            counts += ", with different answers" if case.differed else ", with the same answer"
        replies = (f"{each} (x{n})" if n > 1 else each for each, n in Counter(case.replies).items())
        self._say(f"{_INDENT}{counts}\n{_INDENT}the caller got: {', '.join(replies)}")
        for advice in case.advice:
            if advice not in self._advised:
                self._advised.add(advice)
                self._advise(advice, _INDENT)

    def conclude(self, report: Report) -> None:
        if report.refusal:
            self._say("")
            self._advise(report.refusal, "")
        self._say(typer.style(f"\n{report.verdict}", bold=True))
        if report.exit_status < 2:
            self._say('"Accepted" means that it gave an answer that the rule stores.')

    def _advise(self, advice: Advice, indent: str) -> None:
        self._say(textwrap.indent(textwrap.fill(printable(advice.why), 88), indent))
        if line := "  ".join(filter(None, (advice.yaml, advice.place and f"# {advice.place}"))):
            self._say(typer.style(f"{indent}  {printable(line)}", fg="cyan"))

    def _say(self, text: str) -> None:
        typer.echo(text, err=self._to_stderr)


def report_as_json(report: Report) -> dict[str, Any]:
    cases = [
        asdict(case) | {"failed": case.failed, "advice": [each._asdict() for each in case.advice]}
        for case in report.cases
    ]
    refusal = report.refusal and report.refusal._asdict()
    passed = report.exit_status == 0
    return {"passed": passed, "verdict": report.verdict, "refusal": refusal, "cases": cases}
