"""Ways of telling callers apart that can charge twice or show a stranger an answer."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from proxy.doctor.findings import Finding, note, warning
from proxy.rules.probe import Probe
from proxy.rules.rule import Rule
from proxy.rules.sections import Jwt
from proxy.rules.selectors import VOUCHED, Selector
from proxy.templates import names_in

_CREDENTIALS = {Selector("header", name) for name in ("authorization", "x-api-key", "api-key")}
_SHORTEST_SECRET = 32  # RFC 7518, section 3.2
_AFTER_A_REFRESH = {
    "never": "is charged again",
    "uuids": "gets caller_changed if its key holds a UUID, or else is charged again",
    "always": "gets caller_changed in place of its answer",
}


def examine(rule: Rule) -> Iterator[Finding]:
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
            "there is no scope, so any caller who sends another's request gets its answer.",
            "Set scope to what identifies a caller, such as header:Authorization. With webhooks, "
            "which have one sender, accept this check.",
        )
    elif sources.intersection(VOUCHED):
        return
    elif "cookie" in sources or _CREDENTIALS.intersection(rule.key_scheme.scope):
        yield note(
            "credential-scope",
            "the scope is a credential. A retry with a refreshed token is a new caller, and "
            f"{_AFTER_A_REFRESH[rule.key_scheme.unique_keys]}.",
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
    keying = rule.key_scheme
    if keying.scope and keying.unique_keys == "always" and keying.format == "any":
        yield warning(
            "unique-keys",
            "unique_keys: always lets the first caller who sends a key such as order-1 take it "
            "from all others, who get caller_changed.",
            "Use unique_keys: uuids, unless one sequence gives every caller's keys.",
        )
    elif keying.scope and keying.unique_keys == "uuids" and _has_key_in_data(rule):
        yield note(
            "unique-keys",
            "the key comes from the request's data. If it holds a UUID that callers share, such as "
            "a product's, all but the first get caller_changed.",
            "For such keys, set unique_keys: never.",
        )


def _has_key_in_data(rule: Rule) -> bool:
    return all(each.source != "header" for each in rule.key_scheme.key)


def _token(check: Jwt) -> Iterator[Finding]:
    if not check.audience:
        yield warning(
            "jwt-audience",
            "jwt has no audience, so a token that the issuer made for another service can fetch "
            "its subject's stored answers.",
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
    keying = rule.key_scheme
    telling = {"attempt"} | {
        name
        for name, selector in rule.remember.items()
        if selector.source in VOUCHED or selector in keying.scope
    }
    if keying.unique_keys == "always" or (keying.unique_keys == "uuids" and keying.format != "any"):
        telling.add("key")  # no two callers have the same
    credentials = {
        "cookie" if each.source == "cookie" else each.name
        for each in rule.tenant_selectors
        if each.source in ("header", "cookie")
    }
    asked_by = names_in([probe.path, probe.headers, probe.body, probe.sql])
    return bool(telling.intersection(asked_by) or credentials & {*map(str.lower, probe.borrow)})
