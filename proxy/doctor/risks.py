"""Rules that are valid, but can charge twice, show a stranger an answer, or leave a key stuck."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from proxy.config import Settings
from proxy.core.transitions import Event
from proxy.doctor import caller_risks
from proxy.doctor.findings import Finding, counted, listed, note, ok, warning
from proxy.messages import Response
from proxy.rules.classify import classify
from proxy.rules.rule import Rule
from proxy.rules.selectors import Selector

_REQUEST_ID = Selector("header", "x-request-id")
_SHORT_TTL_S = 3600
_ANY_SIZE = 1024


def examine(settings: Settings) -> Iterator[Finding]:
    """One finding for each risk, naming the routes that have it."""
    for text in settings.warnings:
        yield warning("configuration", f"{text}.", "Correct it, or remove what has no effect.")
    rules = [rule for rule in settings.rules if rule.mode != "off"]
    if not rules:
        yield warning("routes", "Every route is off.", "Set mode: shadow or enforce on one.")
        return
    yield ok("routes", f"{counted(len(rules), 'route')} checked.")
    names: dict[Finding, list[str]] = defaultdict(list)
    for rule in rules:
        risks = (caller_risks.examine(rule), _keys(rule), _doubt(rule, settings.drain))
        for finding in chain(*risks, _freeing(rule)):
            names[finding].append(rule.name)
    for finding in sorted(names, key=lambda finding: finding.level != "warning"):
        yield finding._replace(message=f"On {listed(names[finding])}: {finding.message}")


def _keys(rule: Rule) -> Iterator[Finding]:
    if rule.mode == "shadow":
        yield note(
            "shadow",
            "duplicates are counted, and still reach the backend.",
            "When idempotency_shadow_total shows no surprise, set mode: enforce.",
        )
    if _REQUEST_ID in rule.key_scheme.key:
        yield warning(
            "request-id-key",
            "X-Request-Id is a key. Gateways replace or invent it, and then every retry is new.",
            "Use Idempotency-Key, or check that the caller's own value arrives: send one request "
            "twice from outside, and look for Idempotent-Replayed.",
        )
    if not rule.required and not rule.is_fallback:
        yield note(
            "key-optional",
            "a request with no key is forwarded unguarded.",
            "Set required: true once every caller sends a key.",
        )
    if rule.policy.ttl_s < _SHORT_TTL_S and rule.policy.on_doubt != "expire":
        yield warning(
            "short-ttl",
            "ttl is under an hour, and a retry that comes after it is charged again.",
            "Set ttl above the longest time for which a caller retries.",
        )


def _doubt(rule: Rule, drain_s: float) -> Iterator[Finding]:
    on_doubt = rule.policy.on_doubt
    if on_doubt != "hold":
        premise = "the backend deduplicates" if on_doubt == "retry" else "the route moves no money"
        yield note(
            f"on-doubt-{on_doubt}",
            f"on_doubt: {on_doubt} forwards a key again although its outcome is unknown.",
            f"Keep it only if {premise}. Otherwise set on_doubt: hold.",
        )
    elif rule.is_fallback:
        yield note(
            "unmatched",
            "it takes no probe, so its doubts stay until an operator settles them.",
            "When idempotency_requests_total shows requests here, give their paths a route.",
        )
    elif rule.probe is None:
        yield warning(
            "no-probe",
            "there is no probe, so a key whose answer is lost stays in doubt until an operator "
            "settles it.",
            "Add a probe (docs/doubt.md), or alert on idempotency_in_doubt and settle by hand.",
        )
        if rule.doubt_statuses.has_server_errors:
            yield warning(
                "server-errors",
                "doubt_statuses has server_errors and there is no probe, so a 5xx holds its key "
                "until a person decides.",
                "Add a probe, or free the errors that prove no charge with `outcomes`.",
            )
    if on_doubt == "hold" and _frees(rule, 504):
        yield warning(
            "504-frees-key",
            "a 504 from the backend frees the key, although the charge may still go through.",
            "Add 504 to doubt_statuses, unless the backend's 504 always means no charge.",
        )
    if drain_s < rule.policy.deadline_s:
        yield note(
            "short-drain",
            "drain is shorter than deadline, so a restart can leave a slow payment in doubt.",
            "Raise drain, or lower deadline to what the backend needs.",
        )


def _freeing(rule: Rule) -> Iterator[Finding]:
    frees = any(_frees(rule, status) for status in (500, 502, 503))
    if frees and rule.policy.on_doubt != "retry":
        yield warning(
            "5xx-frees-key",
            "a 5xx frees the key. If the backend, or a gateway before it, answers one after "
            "the charge, the retry is charged again.",
            "Set doubt_statuses: [server_errors], unless a 5xx always means no charge.",
        )
    if (probe := rule.probe) and probe.absent_after is not None and not probe.control:
        yield warning(
            "probe-control",
            "the probe frees a key on `not found` with no control, so a wrong path, host or token "
            "would free paid keys.",
            "Set probe.control: true.",
        )


def _frees(rule: Rule, status: int) -> bool:
    """Whether it does so by the status alone. An outcome that reads more has proof of its own."""
    return classify(rule, Response(status, [], b""), _ANY_SIZE) is Event.NO_EFFECT
