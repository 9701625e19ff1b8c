"""Finds rules that are valid, but can charge twice, leak a response or leave a key in doubt.

Each check takes one rule. Its messages start in lower case, because `examine` puts the names of the
affected routes in front of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from urllib.parse import urlsplit

from proxy.config import Settings
from proxy.core.transitions import Event
from proxy.doctor.findings import Finding, counted, listed, note, ok, warning
from proxy.messages import Response
from proxy.rules.classify import classify
from proxy.rules.probe import Probe
from proxy.rules.rule import Rule
from proxy.rules.sections import Jwt
from proxy.rules.selectors import VOUCHED, Selector
from proxy.templates import names_in

_REQUEST_ID = Selector("header", "x-request-id")
_SHORT_TTL_S = 3600  # Arbitrary. Callers that queue their retries often take longer.
_ANY_SIZE = 1024  # `classify` needs a size limit, which an empty body never reaches.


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
        for finding in (*_callers(rule), *_keys(rule), *_doubt(rule, settings.drain)):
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
            "there is no probe, so a key whose response is lost stays in doubt until an operator "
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
    if on_doubt != "retry" and any(_frees(rule, status) for status in (500, 502, 503)):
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
    """Whether this status alone frees the key, whatever the response's headers and body say."""
    return classify(rule, Response(status, [], b""), _ANY_SIZE) is Event.NO_EFFECT


_SHORTEST_SECRET = 32  # RFC 7518, section 3.2


def _callers(rule: Rule) -> Iterator[Finding]:
    """Risks in how the rule tells one caller from another."""
    yield from _scope(rule)
    yield from _unique_keys(rule)
    if rule.jwt:
        yield from _token(rule.jwt)
    if rule.probe and rule.key_scheme.scope and not _names_the_caller(rule, rule.probe):
        yield warning(
            "probe-caller",
            "the probe does not say whose payment it asks for, so one caller could be given "
            "another's.",
            "Put {attempt} in it, or a remembered value from jwt:, auth: or the scope; or borrow "
            "the caller's credential.",
        )


def _scope(rule: Rule) -> Iterator[Finding]:
    sources = {selector.source for selector in rule.key_scheme.scope}
    if not rule.key_scheme.scope:
        yield warning(
            "no-scope",
            "there is no scope, so any caller who sends another's request gets its response.",
            "Set scope to what identifies a caller, such as header:Authorization. With webhooks, "
            "which have one sender, accept this check.",
        )
    elif sources.intersection(VOUCHED):
        return
    elif rule.key_scheme.credentials:
        is_checked = rule.credentials_change and rule.compare != "none"
        result = "gets caller_changed in place of its response"
        if not is_checked and rule.key_scheme.unique_keys != "always":
            result = "can be charged again"
        yield note(
            "credential-scope",
            "the scope is a credential. A retry with a refreshed token is a new caller, and "
            f"{result}.",
            "If tokens change between retries, use jwt and a jwt: scope, or authorize and an auth: "
            "scope.",
        )
    elif "header" in sources:
        yield note(
            "trusted-scope",
            "the scope is a header that the proxy takes on trust.",
            "Make sure that it is a secret, or that a gateway overwrites what callers send in it.",
        )
    else:
        yield warning(
            "forgeable-scope",
            "the scope comes from the path, query or body, where a caller can name another.",
            "Move it to namespace, and set scope to a credential, or a jwt: or auth: selector.",
        )
    if rule.key_scheme.scope and rule.scope_required is not True:
        cookie = " and no cookie" if rule.scope_required else ""
        yield note(
            "scope-optional",
            f"requests that have no scope value{cookie} all count as one caller.",
            "Set scope_required: true, unless anonymous requests are expected.",
        )


def _unique_keys(rule: Rule) -> Iterator[Finding]:
    scheme = rule.key_scheme
    has_header_key = any(each.source == "header" for each in scheme.key)
    if scheme.scope and scheme.unique_keys == "always" and scheme.format == "any":
        yield warning(
            "unique-keys",
            "unique_keys: always lets the first caller who sends a key such as order-1 take it "
            "from all others, who get caller_changed.",
            "Use unique_keys: uuids, unless one sequence gives every caller's keys.",
        )
    elif scheme.scope and scheme.unique_keys == "uuids" and not has_header_key:
        yield note(
            "unique-keys",
            "the key comes from the request's data. If it holds a UUID that callers share, such as "
            "a product's, all but the first get caller_changed.",
            "For such keys, set unique_keys: never.",
        )


def _token(check: Jwt) -> Iterator[Finding]:
    if not check.audience:
        yield warning(
            "jwt-audience",
            "jwt has no audience, so a token that the issuer made for another service can fetch "
            "its subject's stored responses.",
            "Set jwt.audience to what the backend demands.",
        )
    if check.secret is not None and len(check.secret) < _SHORTEST_SECRET:
        yield warning(
            "jwt-secret",
            "jwt.secret is so short that it can be guessed from one token.",
            f"Use {_SHORTEST_SECRET} random characters or more.",
        )
    url = urlsplit(check.jwks_url or "")
    if url.scheme == "http" and url.hostname not in ("localhost", "127.0.0.1", "::1"):
        yield warning(
            "jwks-in-the-clear",
            "jwks_url is not https, so whoever is on the way can add a key and be any caller.",
            "Use https or jwks_file, unless a mesh encrypts that connection.",
        )


def _names_the_caller(rule: Rule, probe: Probe) -> bool:
    """Whether the probe sends something that limits its result to this caller's payments."""
    scheme = rule.key_scheme
    identifying = {"attempt"} | {
        name
        for name, selector in rule.remember.items()
        if selector.source in VOUCHED or selector in scheme.scope
    }
    if scheme.unique_keys == "always" or (scheme.unique_keys == "uuids" and scheme.format != "any"):
        identifying.add("key")  # no two callers have the same
    credentials = {
        "cookie" if each.source == "cookie" else each.name
        for each in rule.tenant_selectors
        if each.source in ("header", "cookie")
    }
    used = names_in([probe.path, probe.headers, probe.body, probe.sql])
    return bool(identifying.intersection(used) or credentials & {*map(str.lower, probe.borrow)})
