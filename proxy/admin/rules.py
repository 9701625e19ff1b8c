"""The rules in force, as operators see them.

Fields are named one by one. Whatever could hold a secret is left out: configured headers, URLs,
what `probe` and `authorize` ask, and the secret of `jwt`.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from proxy.admin.views import View
from proxy.core.records import NEVER_S, Compare, OnDoubt
from proxy.rules.keys import KeyFormat, KeyScheme, KeySpelling, UniqueKeys
from proxy.rules.outcomes import Outcome, Then
from proxy.rules.probe import Probe
from proxy.rules.rule import Mode, Rule, ScopeRequired
from proxy.rules.sections import Jwt


class KeyingView(View):
    key: list[str]
    format: KeyFormat
    key_spelling: KeySpelling
    scope: list[str]
    namespace: list[str]
    unique_keys: UniqueKeys


class OutcomeView(View):
    status: list[str] | None = Field(description="Null for any.")
    headers: dict[str, list[str]]
    body: dict[str, list[str | None]]
    text: str | None
    then: Then
    store_as: int | None = Field(description="A probe's `as`.")


class JwtView(View):
    keys: Literal["jwks_url", "jwks_file", "secret"] = Field(description="Which of these is set.")
    issuer: str | None
    audience: list[str]
    source: str = Field(description="Its `from`.")


class CorsView(View):
    origins: list[str]
    credentials: bool


class ProbeView(View):
    asks: Literal["backend", "url", "sql"]
    method: str | None = Field(description="Null for `sql`.")
    host: Literal["upstream", "payment"]
    borrow: list[str]
    pick: str | None
    outcomes: list[OutcomeView]
    status: int
    control: bool
    rate: int | None


class RuleView(KeyingView):
    """Each field is the configuration's of the same name."""

    name: str
    path: str
    methods: list[str]
    mode: Mode
    is_fallback: bool = Field(description="It is `unmatched`: for keyed requests with no route.")
    required: bool
    max_key_length: int
    scope_required: ScopeRequired
    also_look_up: KeyingView | None
    compare: Compare
    ignore: list[str]
    ttl_seconds: float | None = Field(description="Null for `never`.")
    wait_seconds: float
    timeout_seconds: float
    deadline_seconds: float
    store_statuses: list[str]
    doubt_statuses: list[str]
    on_doubt: OnDoubt
    outcomes: list[OutcomeView]
    replay_merge: dict[str, Any]
    error_body: dict[str, Any]
    cors: CorsView | None
    lookup: str | None
    ask_unencoded: bool
    remember: dict[str, str]
    jwt: JwtView | None
    probe: ProbeView | None
    has_authorize: bool
    has_probe: bool
    absent_after_seconds: float | None


class Rules(View):
    rules: list[RuleView] = Field(description="In the order in which they are tried.")


def describe(rules: Iterable[Rule]) -> Rules:
    return Rules(rules=[_view(rule) for rule in rules])


def _view(rule: Rule) -> RuleView:
    cors = rule.cors
    return RuleView(
        name=rule.name,
        path=rule.path.text,
        methods=sorted(rule.methods),
        mode=rule.mode,
        is_fallback=rule.is_fallback,
        **dict(_keying(rule.key_scheme)),
        required=rule.required,
        max_key_length=rule.max_key_length,
        scope_required=rule.scope_required,
        also_look_up=_keying(rule.schemes[1]) if len(rule.schemes) > 1 else None,
        compare=rule.policy.compare,
        ignore=list(rule.policy.ignore),
        ttl_seconds=None if rule.policy.ttl_s >= NEVER_S else rule.policy.ttl_s,
        wait_seconds=rule.wait,
        timeout_seconds=rule.timeout,
        deadline_seconds=rule.policy.deadline_s,
        store_statuses=rule.store_statuses.spelled(),
        doubt_statuses=rule.doubt_statuses.spelled(),
        on_doubt=rule.policy.on_doubt,
        outcomes=[_outcome(each) for each in rule.outcomes],
        replay_merge=dict(rule.replay_merge),
        error_body=dict(rule.error_body),
        cors=CorsView(origins=sorted(cors.origins), credentials=cors.credentials) if cors else None,
        lookup=rule.lookup.text if rule.lookup else None,
        ask_unencoded=rule.ask_unencoded,
        jwt=_jwt(rule.jwt) if rule.jwt else None,
        probe=_probe(rule.probe) if rule.probe else None,
        remember={name: str(selector) for name, selector in rule.remember.items()},
        has_authorize=rule.authorize is not None,
        has_probe=rule.probe is not None,
        absent_after_seconds=rule.probe.absent_after if rule.probe else None,
    )


def _keying(keying: KeyScheme) -> KeyingView:
    return KeyingView(
        key=[str(each) for each in keying.key],
        format=keying.format,
        key_spelling=keying.key_spelling,
        scope=[str(each) for each in keying.scope],
        namespace=[str(each) for each in keying.namespace],
        unique_keys=keying.unique_keys,
    )


def _outcome(outcome: Outcome) -> OutcomeView:
    return OutcomeView(
        status=None if outcome.status is None else outcome.status.spelled(),
        headers={name.lower(): list(values) for name, values in outcome.headers.items()},
        body={path: list(values) for path, values in outcome.body.items()},
        text=outcome.text,
        then=outcome.then,
        store_as=getattr(outcome, "store_as", None),
    )


def _jwt(check: Jwt) -> JwtView:
    return JwtView(
        keys="jwks_url" if check.jwks_url else "jwks_file" if check.jwks_file else "secret",
        issuer=check.issuer,
        audience=list(check.audience),
        source=str(check.source),
    )


def _probe(probe: Probe) -> ProbeView:
    return ProbeView(
        asks="sql" if probe.sql else "url" if probe.url else "backend",
        method=None if probe.sql else probe.method,
        host="payment" if probe.sends_payments_host else "upstream",
        borrow=list(probe.borrow),
        pick=probe.pick,
        outcomes=[_outcome(each) for each in probe.outcomes],
        status=probe.status,
        control=probe.control,
        rate=probe.rate,
    )
