"""The defaults, `unmatched` and `also_look_up`: which rules a file comes to."""

import pytest

from proxy.config import load
from proxy.rules.keys import KeyScheme
from proxy.rules.routing import match, match_lookup
from tests.config.conftest import UPSTREAM
from tests.rig.production import ROOT

WRITES = {"POST", "PATCH", "PUT", "DELETE"}
PAY = "routes: [{name: pay, path: /pay, probe: {path: '/find/{key}'}}]\n"


def decided(rule):
    scheme, probe = rule.key_scheme, rule.probe
    return (
        sorted(rule.store_statuses - set(range(200, 300))),
        sorted(rule.doubt_statuses),
        rule.doubt_statuses.has_server_errors,
        (scheme.key_spelling, scheme.unique_keys, rule.scope_required),
        (probe.host, probe.control),
    )


def spelled(selectors):
    return [str(each) for each in selectors]


def test_the_defaults(loaded):
    settings = loaded(PAY)
    assert settings.unmatched == "guard"
    assert decided(settings.rules[0]) == (
        [302, 303],
        [],
        True,
        ("lenient", "uuids", "with_cookies"),
        ("payment", True),
    )


def test_edition_2_changes_nothing(loaded, monkeypatch):
    plain = decided(loaded(PAY).rules[0])
    ways = [loaded(PAY + "edition: 2"), loaded(PAY, UPSTREAM | {"edition": 2})]
    monkeypatch.setenv("IDEMPOTENCY_PROXY_EDITION", "2\n")
    assert [decided(each.rules[0]) for each in (*ways, loaded(PAY))] == [plain] * 3


def test_any_other_edition_is_refused_with_the_way_out(refused, monkeypatch):
    messages = [
        refused("edition: 1"),
        refused("edition: 3"),
        refused("defaults: {also_look_up: {edition: 1}}"),
        refused("routes: [{path: /pay, also_look_up: {edition: 2, scope: []}}]"),
        refused(PAY, UPSTREAM | {"edition": 1}),
    ]
    monkeypatch.setenv("IDEMPOTENCY_PROXY_EDITION", "1")
    for message in (*messages, refused(PAY)):
        assert "delete this line" in message
        assert "3.0.0 section of CHANGELOG.md" in message


def test_the_changelogs_lines_restore_the_old_defaults(loaded):
    section = (ROOT / "CHANGELOG.md").read_text().partition("## 3.0.0")[2]
    lines = section.partition("```yaml\n")[2].partition("```")[0]
    probe = "{path: '/{key}', host: upstream, control: false}"
    [rule] = loaded(f"{lines}routes: [{{path: /pay, probe: {probe}}}]").rules
    assert decided(rule) == ([], [504], False, ("exact", "never", False), ("upstream", False))


def test_what_a_file_or_a_preset_sets_beats_the_defaults(loaded):
    rule = loaded("""
        preset: spolly
        defaults: {doubt_statuses: [504], scope_required: false}
        routes: [{path: /pay, probe: {path: "/{key}", control: false}}]
    """).rules[0]
    assert decided(rule)[1:] == ([504], False, ("lenient", "never", False), ("payment", False))


@pytest.mark.parametrize("own", ["url: 'http://ledger'", "headers: {host: ledger}"])
def test_a_probe_with_a_host_of_its_own_keeps_it(loaded, own):
    text = f"routes: [{{path: /pay, probe: {{path: '/{{key}}', {own}}}}}]"
    assert loaded(text).rules[0].probe.sends_payments_host is False


def test_unmatched_takes_defaults_but_no_probe_format_or_request_id(loaded):
    rules = loaded("""
        preset: stripe
        defaults:
          key: [header:X-Request-Id, header:X-Key, query:key]
          methods: [PUT]
          required: true
          format: uuid4
          ttl: 1h
          probe: {path: "/{key}"}
    """).rules
    rule = match(rules, "PATCH", "/pay.json").rule
    assert (rule.name, rule.is_fallback, rule.methods) == ("unmatched", True, WRITES)
    assert spelled(rule.key_scheme.key) == ["header:x-key", "header:*idempotency-key"]
    assert rule.key_scheme.format == "any"
    assert (rule.required, rule.probe, rule.policy.ttl_s) == (False, None, 3600)
    assert "header:stripe-account" in spelled(rule.key_scheme.namespace)


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("routes: [{path: /a}]\nunmatched: pass", None),
        ("routes: [{path: /a, mode: off}]", "enforce"),
        ("routes: [{path: /a, mode: shadow}, {path: /b, mode: off}]", "shadow"),
        ("routes: [{path: /a, mode: shadow}, {path: /b}]", "enforce"),
        ("routes: [{path: /a, mode: enforce}]\ndefaults: {mode: shadow}", "shadow"),
        ("routes: [{path: /a, mode: enforce}]\ndefaults: {mode: off}", None),
        ("routes: [{path: /a}]\ndefaults: {key: [header:X-Request-Id, body:key]}", None),
        ("routes: [{path: /**, methods: [POST, PATCH]}]", "enforce"),
        ("routes: [{path: /**, methods: [POST, PATCH, PUT, DELETE]}]", None),
        ("routes: [{path: /a}, {path: /**, mode: off}]", None),
        ("defaults: {}", None),  # the rule for no routes takes everything
    ],
)
def test_the_mode_of_unmatched(loaded, text, mode):
    settings = loaded(text)
    assert [rule.mode for rule in settings.rules if rule.is_fallback] == [mode] * bool(mode)
    assert settings.warnings == ()


def test_unmatched_takes_nothing_from_a_route_that_is_off(loaded):
    rules = loaded(
        "unmatched: guard\nroutes: [{path: '/files/{name}', mode: off}, {path: /pay}]"
    ).rules
    paths = ("/files/a%2Fb", "/files/../x", "/x/..%2Fpay")
    assert [match(rules, "POST", path).rule.name for path in paths] == [
        "/files/{name}",
        "unmatched",
        "/pay",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "defaults: {scope: path:shop}\nroutes: [{path: '/{shop}/pay'}]",
        "defaults: {key: path:id}\nroutes: [{path: '/pay/{id}'}]",
        "defaults: {also_look_up: {scope: path:shop}}\nroutes: [{path: '/{shop}/pay'}]",
        "defaults: {scope: auth:X-Id}\nroutes: [{path: /pay, authorize: {path: /me}}]",
        "routes: [{path: /pay, name: unmatched}]",
    ],
)
def test_some_files_must_let_unmatched_pass(loaded, refused, text):
    assert refused(text).endswith("set unmatched: pass")
    assert len(loaded(f"unmatched: pass\n{text}").rules) == 1


def test_looking_up_the_same_records_is_nothing(loaded):
    for other in ("{scope: [header:B, header:A]}", "null"):
        text = f"defaults: {{scope: [header:A, header:B], also_look_up: {other}}}"
        rule = loaded(text).rules[0]
        assert rule.schemes == (rule.key_scheme,)


def test_also_look_up_takes_the_rules_fields_that_it_does_not_set(loaded):
    text = "defaults: {also_look_up: {scope: [], key: [body:k, header:K]}}\n"
    pay, unmatched = (rule.schemes[1] for rule in loaded(text + PAY).rules)
    assert (pay.scope, pay.unique_keys, spelled(pay.key)) == ((), "uuids", ["body:k", "header:k"])
    assert spelled(unmatched.key) == ["header:k"]


def test_among_many_routes_the_first_match_wins(write):
    routes = [f"{{path: '/r{n}/{{id}}:go', lookup: '/k{n}/{{key}}.json'}}" for n in range(40)]
    routes.insert(20, "{path: '/*/{id}', name: middle}")
    rules = load(write(f"routes: [{', '.join(routes)}]"), UPSTREAM).rules
    early, late = match(rules, "POST", "/R19/A:go"), match(rules, "POST", "/r20/A:go")
    assert (early.rule, early.path_values["id"], late.rule.name) == (rules[19], "A", "middle")
    found = match_lookup(rules, "/k7/Key%2F1.json")
    assert (found.rule, found.path_values) == (rules[7], {"key": "Key/1"})
    assert match_lookup(rules, "/k7/key") is None


def test_a_route_that_is_off_keeps_only_unmatched_off_its_other_methods(loaded):
    settings = loaded("""
        routes:
          - {path: /files, mode: off}
          - {path: /listed, mode: off, methods: [POST]}
          - {path: /files, methods: [DELETE], name: later}
    """)
    requests = [("PUT", "/files"), ("DELETE", "/files"), ("PUT", "/listed")]
    found = [match(settings.rules, *each).rule for each in requests]
    assert [(rule.name, rule.mode) for rule in found] == [
        ("/files", "off"),
        ("later", "enforce"),
        ("unmatched", "enforce"),
    ]
    assert settings.warnings == ()


def test_with_no_routes_a_required_key_is_not_required_of_a_put(loaded):
    rules = loaded("defaults: {required: true}").rules
    assert [match(rules, each, "/a").rule.required for each in ("POST", "PUT")] == [True, False]


def test_only_catch_all_rules_read_any_key_header_and_their_stored_scheme_says_so(loaded):
    rules = [*loaded(PAY).rules, *loaded("routes:").rules, *loaded("preset: github-webhooks").rules]
    stored = [KeyScheme.from_stored(rule.stored_schemes[0]) for rule in rules]
    assert [each.reads_any_key_header for each in stored] == [False, True, True, False, False]
