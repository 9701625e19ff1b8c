"""What `verify` found, the fixes that it suggests, and how both are printed."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import parse_qsl

import typer

from proxy.config.loader import SettingsWithOrigins
from proxy.errors import NoResponse, printable
from proxy.messages import Response, joined
from proxy.onboarding.files import to_yaml
from proxy.onboarding.http_file import KEY, Sample
from proxy.rules.probe import Probe
from proxy.rules.routing import match

Through = Literal["backend", "rules"]

_HEADINGS = {"backend": "Straight at the backend", "rules": "Through these rules"}
_INDENT = " " * 10
_MAX_DEPTH = 8  # How deep in a body the key is looked for. Arbitrary.


class Reply(NamedTuple):
    """What a caller got."""

    status: int | None = None
    kind: str = ""  # "replayed", or the code of one of the proxy's errors
    detail: str = ""

    @classmethod
    def of(cls, result: Response | NoResponse) -> Self:
        if isinstance(result, NoResponse):
            return cls()
        if joined(result.headers, b"idempotent-replayed"):
            return cls(result.status, "replayed")
        if result.body.startswith(b'{"type": "urn:idempotency-proxy:'):
            problem = json.loads(result.body)
            return cls(result.status, problem["code"], problem["detail"])
        return cls(result.status)

    def __str__(self) -> str:
        return f"{self.status} {self.kind}".strip() if self.status else "no response"


@dataclass(frozen=True)
class Advice:
    why: str
    yaml: str | None = None  # The suggested fix.
    place: str | None = None  # FILE:LINE


@dataclass
class Case:
    """The result of one case. Its fields are part of the output of `verify --json`."""

    name: str
    title: str
    through: Through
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

    @property
    def likeness(self) -> str:
        """A phrase to put after the number of responses that were stored."""
        if self.stored < 2:
            return ""
        return ", with different responses" if self.differed else ", with the same response"

    def fail(self, error: str, advice: Advice) -> None:
        self.fault = error
        self.advice.append(advice)


class SampleRefused(Exception):
    """The rules or the backend refused the sample, so repeating it would prove nothing."""

    def __init__(self, advice: Advice) -> None:
        self.advice = advice


class Report:
    """Prints each case as it ends, and each piece of advice only once."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json  # If so, the text goes to stderr.
        self._cases: list[Case] = []
        self._advised: set[Advice] = set()
        self.refusal: Advice | None = None

    @property
    def exit_status(self) -> int:
        return 1 if any(case.failed for case in self._cases) else 2 if self.refusal else 0

    def add(self, case: Case) -> None:
        if not self._cases or case.through != self._cases[-1].through:
            self._say(f"\n{_HEADINGS[case.through]}", bold=True)
        self._cases.append(case)
        word, color = ("note", "yellow") if case.advice else ("ok", "green")
        if case.failed or case.is_repeated:
            word, color = ("FAILED", "red") if case.failed else ("repeated", "yellow")
        self._say(typer.style(f" {word}".ljust(len(_INDENT)), fg=color) + case.title)
        counts = f"{case.sent} sent, {case.reached} reached the backend, {case.stored} accepted"
        replies = (f"{each} (x{n})" if n > 1 else each for each, n in Counter(case.replies).items())
        self._say(f"{_INDENT}{counts}{case.likeness}")
        self._say(f"{_INDENT}the caller got: {', '.join(replies)}")
        for advice in case.advice:
            if advice not in self._advised:
                self._advise(advice, _INDENT)

    def conclude(self) -> None:
        if self.refusal:
            self._say("")
            self._advise(self.refusal, "")
        self._say(f"\n{self._verdict()}", bold=True)
        if self.exit_status < 2:
            self._say('"Accepted" means that it gave a response that the rule stores.')
        if self._as_json:
            members = {
                "passed": self.exit_status == 0,
                "verdict": self._verdict(),
                "refusal": self.refusal and asdict(self.refusal),
                "cases": [asdict(case) | {"failed": case.failed} for case in self._cases],
            }
            typer.echo(json.dumps(members, indent=2))

    def _verdict(self) -> str:
        """The closing sentence. It says "accepted", since a response does not prove a charge."""
        if self.exit_status == 2:
            return "Nothing is proved: the sample was refused."
        without, within = self._worst_case("backend"), self._worst_case("rules")
        times = _times(without.stored) + without.likeness
        start = f"Without the proxy your backend accepted one payment {times}"
        if within.stored == 1 and any(each.failed and each.is_repeated for each in self._cases):
            return f"{start}. These rules did not guard it: only the backend refused the copies."
        errors = ", and ".join(dict.fromkeys(each.fault for each in self._cases if each.fault))
        end = f" But {errors}." if errors else ""
        return f"{start}; with these rules, {_times(within.stored)}.{end}"

    def _worst_case(self, through: Through) -> Case:
        cases = (each for each in self._cases if each.through == through and each.callers == 1)
        return max(cases, key=lambda each: each.stored)

    def _advise(self, advice: Advice, indent: str) -> None:
        self._advised.add(advice)
        self._say(textwrap.indent(textwrap.fill(printable(advice.why), 88), indent))
        if line := "  ".join(filter(None, (advice.yaml, advice.place and f"# {advice.place}"))):
            self._say(f"{indent}  {printable(line)}", fg="cyan")

    def _say(self, text: str, **style: Any) -> None:
        typer.secho(text, err=self._as_json, **style)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


class Advisor:
    """Explains why a case went wrong, and suggests the line of YAML that would fix it."""

    def __init__(self, loaded: SettingsWithOrigins, sample: Sample) -> None:
        self._sample = sample
        found = match(loaded.settings.rules, sample.method, sample.path)
        self.rule = found.rule if found else None
        self._layers = loaded.layers_of(found.rule) if found else None
        self._file = loaded.layered_rules[0].layers[1].document  # That of the user's `defaults`.

    def for_unguarded(self) -> Advice:
        sample, rule = self._sample, self.rule
        if rule and rule.mode == "off":
            return self._advice("This request's route is off.", "mode: enforce")
        if rule and not rule.is_fallback:
            return self._for_key_elsewhere()
        path, key = to_yaml(sample.path.replace(KEY, "{key}")), _key_selector(self._sample)
        route = f"- {{path: {path}, methods: [{sample.method}], key: {key}}}"
        return Advice("No route guards this request. Add one under `routes`.", route)

    def for_new_credential(self) -> Advice:
        if self.rule and not self.rule.credentials_change:
            why = "These rules take each credential for an account of its own."
            return self._advice(why, "credentials_change: true")
        return self._advice(
            "The new credential made it another caller's key. Take the caller from a verified "
            "token, as in {jwt: {jwks_url: URL}, scope: jwt:sub}, or refuse a key that is already "
            "in use.",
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
        return self._advice("The first response had expired when the retry came.", "ttl: 24h")

    def for_false_negative_probe(self, probe: Probe, note: str) -> Advice:
        why = f"The probe did not find a payment that was made: {note}."
        if probe.absent_after is not None and not probe.control:
            why += " If it stays so, `absent_after` frees the key and a retry is charged again."
            return self._advice(why, "control: true  # under probe", "probe")
        return self._advice(f"{why} Check what it asks, and with which credential.", None, "probe")

    def for_false_positive_probe(self) -> Advice:
        why = (
            "The probe found a payment that never reached the backend. "
            "Have it ask for this payment alone, and say which responses mean paid."
        )
        return self._advice(why, "outcomes: [{body: {status: paid}, then: store}]", "probe")

    def for_shared_response(self, header: str) -> Advice | None:
        if self.rule is None or self.rule.vouched_selectors:
            return None
        for each in self.rule.key_scheme.scope:
            if header.lower() == ("cookie" if each.source == "cookie" else each.name):
                return None
        why = f"`scope` does not read {header}, so any caller with this key gets the response."
        return self._advice(why, f"scope: {self._selector_of(header)}")

    def for_other_caller(self, header: str) -> Advice:
        why = f"Another {header} was shown the response, so `scope` does not tell the two apart."
        return self.for_shared_response(header) or self._advice(why, None, "scope")

    def for_proxys_refusal(self, reply: Reply) -> Advice:
        _, code, detail = reply
        if not detail:
            return Advice(f"The rules did not forward the sample, which got {reply}.")
        why = f"The rules refuse the sample with {code}: {detail}"
        if code in ("key_missing", "key_reused"):
            return self._for_key_elsewhere(f"{why} ")
        if code == "key_invalid" and "longer" in detail:
            return self._advice(why, "max_key_length: 255")
        if code == "key_invalid" and "UUID" in detail:
            return self._advice(f"{why} Let {KEY} stand alone, or take any key.", "format: any")
        if code == "scope_missing" and "Cookie" in self._sample.headers:
            return self._advice(why, f"scope: {self._selector_of('Cookie')}")
        return Advice(why)

    def for_backends_refusal(self, result: Response | NoResponse) -> Advice:
        if isinstance(result, NoResponse):
            return Advice(f"The backend gave no response: {result}.")
        status = result.status
        why = f"The backend answered the sample with {status}, which the rule does not store."
        if status < 400 and not (self.rule and status in self.rule.store_statuses):
            why += " If that is how it says paid, a retry would be charged again."
            statuses = "2xx" if status < 300 else f"2xx, {status}"
            return self._advice(why, f"store_statuses: [{statuses}]")
        return Advice(
            f"{why} Check its credential and its body, and put {KEY} in any value that must be new "
            "for each payment."
        )

    def _for_key_elsewhere(self, start: str = "") -> Advice:
        why = f"{start}The rule does not look where the sample has {KEY}."
        return self._advice(why, f"key: {_key_selector(self._sample)}")

    def _advice(self, why: str, yaml: str | None, field: str = "") -> Advice:
        """Point at the line of the user's file that sets the field, or else at the route."""
        field = field or (yaml or "").partition(":")[0]
        if self._layers is None:
            return Advice(why, yaml)
        origin, route = self._layers.origin(field), self._layers.route
        if origin and origin.document is self._file:
            return Advice(why, yaml, str(origin.place(field)))
        if route.document is self._file:
            return Advice(why, yaml, str(route.place()))
        return Advice(f"{why} Set it in `defaults`, or on a route of your own.", yaml)

    def _selector_of(self, header: str) -> str:
        if header.lower() != "cookie":
            return to_yaml(f"header:{header}")
        names = re.findall(r"(?:^|;) *([\w.-]+)=", self._sample.headers.get("Cookie", ""))
        return to_yaml(f"cookie:{names[0] if len(names) == 1 else 'NAME'}")


def _key_selector(sample: Sample) -> str:
    """A selector, as YAML, for the likeliest of the places where the sample has its key."""
    body: Any = dict(parse_qsl(sample.body))
    with suppress(ValueError, RecursionError):
        body = json.loads(sample.body)
    parts = {
        "header": dict(sample.headers),
        "body": body,
        "query": dict(parse_qsl(sample.target.partition("?")[2])),
        "path": {"key": sample.path},
    }
    places = [f"{source}:{name}" for source in parts for name in _names_with_key(parts[source])]
    places.sort(key=lambda each: "idempoten" not in each.lower())
    return to_yaml(next(filter(str.isprintable, places), "header:Idempotency-Key"))


def _names_with_key(value: Any, names: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(value, str) and KEY in value and names:
        yield ".".join(names)
    elif isinstance(value, dict | list) and len(names) < _MAX_DEPTH:
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _names_with_key(member, (*names, str(name)))
