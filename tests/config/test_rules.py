"""How routes, defaults and presets become rules."""

import json

import pytest

from proxy.config.files import PRESET_FILES
from proxy.core.records import NEVER_S, RecordPolicy
from proxy.rules.routing import match
from proxy.rules.sections import ErrorStyle


def names(selectors):
    return [str(selector) for selector in selectors]


def test_built_in_defaults(loaded):
    rule, _ = loaded("routes: [{path: /pay}]").rules
    assert (rule.name, rule.mode, rule.methods, rule.required) == (
        "/pay",
        "enforce",
        {"POST"},
        True,
    )
    assert names(rule.key_scheme.key) == ["header:idempotency-key", "header:x-idempotency-key"]
    assert names(rule.key_scheme.scope) == [
        "header:authorization",
        "header:x-api-key",
        "header:api-key",
    ]
    assert rule.policy == RecordPolicy("canonical", (), 86400, 300, "hold")
    assert (rule.wait, rule.timeout, rule.max_key_length, rule.key_scheme.format) == (
        10,
        30,
        255,
        "any",
    )
    assert rule.store_statuses == {*range(200, 300), 302, 303}
    assert (rule.doubt_statuses, rule.doubt_statuses.has_server_errors) == (set(), True)


def test_every_field(loaded):
    rule, _ = loaded("""
        routes:
          name: 2024
          path: /shops/{shop}/pay
          mode: Shadow
          methods: [put, Patch]
          key: body:id
          required: no
          format: uuid
          max_key_length: 5000
          scope: auth:X-Account
          scope_required: true
          namespace: path:shop
          compare: none
          ignore: meta.sent_at
          ttl: never
          wait: 1m
          timeout: 2s
          deadline: 1s
          store_statuses: [201, 3XX]
          doubt_statuses: []
          on_doubt: retry
          replay_merge: {a: true, b: "true", c: [1, 0.5, null], d: {e: 2024-01-01, f: off}}
          errors: {in_progress: {status: 429, code: 7, type: busy, headers: {X-Retry: false}}}
          remember: {order: body:reference}
          probe: {path: "/find?o={order}", headers: {X-V: 1.10}, pick: 0, absent_after: 0s}
          authorize: {path: /whoami}
    """).rules
    assert (rule.name, rule.mode, rule.methods) == ("2024", "shadow", {"PUT", "PATCH"})
    assert names([*rule.key_scheme.key, *rule.key_scheme.scope_parts.values()]) == [
        "body:id",
        "auth:x-account",
        "path:shop",
    ]
    assert (rule.required, rule.scope_required, rule.max_key_length) == (False, True, 5000)
    assert rule.policy == RecordPolicy("none", ("meta.sent_at",), NEVER_S, 1, "retry")
    assert (rule.wait, rule.timeout, rule.key_scheme.format) == (60, 2, "uuid")
    assert (rule.store_statuses, rule.doubt_statuses) == ({201, *range(300, 400)}, set())
    assert json.dumps(rule.replay_merge) == (
        '{"a": true, "b": "true", "c": [1, 0.5, null], "d": {"e": "2024-01-01", "f": "off"}}'
    )
    style = {"status": 429, "code": "7", "type": "busy", "headers": {"X-Retry": "false"}}
    assert {code: dict(each) for code, each in rule.errors.items()} == {"in_progress": style}
    probe = rule.probe
    assert (probe.path, probe.headers, probe.pick) == ("/find?o={order}", {"X-V": "1.10"}, "0")
    assert (probe.status, probe.absent_after, probe.host, probe.control) == (
        200,
        0,
        "payment",
        True,
    )
    assert (str(rule.remember["order"]), rule.authorize.path) == ("body:reference", "/whoami")


@pytest.mark.parametrize("text", ["# nothing yet", "routes:", "routes: []", "defaults:\nadmin:"])
def test_with_no_routes_every_keyed_write_is_guarded(loaded, text):
    [rule] = loaded(text).rules
    assert (rule.path.text, rule.required) == ("/**", False)
    assert rule.methods == {"POST", "PATCH", "PUT", "DELETE"}


def test_defaults_apply_with_no_routes(loaded):
    rule, _ = loaded("defaults: {required: true, methods: put}").rules
    assert (rule.required, rule.methods) == (True, {"PUT"})


def test_a_route_beats_your_defaults_which_beat_the_presets(loaded):
    mine, purchase, *_, usage, _ = loaded("""
        preset: therius
        defaults: {ttl: 1h}
        routes: [{path: /mine, ttl: 2h}]
    """).rules
    assert [rule.policy.ttl_s for rule in (mine, purchase, usage)] == [7200, 3600, NEVER_S]
    assert mine.key_scheme.format == "uuid4"


def test_errors_merge_by_code(loaded):
    mine, *_ = loaded("""
        preset: spolly
        defaults: {errors: {key_missing: {code: mine}}}
        routes: [{path: /pay, errors: {key_reused: {status: 409}}}]
    """).rules
    assert mine.errors == {
        "key_missing": ErrorStyle(code="mine"),
        "key_invalid": ErrorStyle(code="idempotencia_invalida"),
        "key_reused": ErrorStyle(status=409),
    }


def test_a_route_can_opt_out_of_defaults(loaded):
    off, plain = loaded("""
        unmatched: pass
        defaults: {probe: {path: "/find/{key}"}, namespace: path:shop}
        routes: [{path: /health, mode: off}, {path: "/{shop}", probe: null}]
    """).rules
    assert (off.mode, plain.probe) == ("off", None)


@pytest.mark.parametrize("name", sorted(PRESET_FILES))
def test_each_preset_loads_with_no_warning(loaded, name):
    settings = loaded(f"preset: {name}")
    assert settings.warnings == ()
    for rule in settings.rules:
        path = rule.path.shape.replace("*", "x")
        assert any(match(settings.rules, each, path).rule is rule for each in rule.methods)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("key: Idempotency-Key", "such as header:Idempotency-Key"),
        ("key: []", "at least one"),
        ("key: heder:X-Key", "did you mean header:?"),
        ("key: [header: X-Key]", "remove the space"),
        ("key: body:a, body:b", "put several in [ ]"),
        ("key: body:$.id", "no $."),
        ("key: header:authorization", "no credential"),
        ("key: auth:X-Account", "a part of the request"),
        ("remember: {who: header:X-Api-Key}", "no credential"),
        ("remember: {who: header:Cookie}", "no credential"),
        ("remember: {key: body:id}", "other than key and attempt"),
        ("scope:", "write [] for none"),
        ("scope: auth:X-Account", "add authorize"),
        ("namespace: path:ID", "did you mean path:id?"),
        ("methods: [psot]", "did you mean POST?"),
        ("methods: POST, PUT", "put several in [ ]"),
        ("ttl: 0s", "at least 1ms"),
        ("ttl: nevr", "did you mean never?"),
        ("ignore: body:sent_at", "member names alone"),
        ("store_statuses: [1xx]", "from 200 to 599"),
        ("doubt_statuses: 600", "from 200 to 599"),
        ("replay_merge: {a: .nan}", "JSON"),
        ("replay_merge: {a: 0.10000000000000001}", "JSON"),
        ("replay_merge: [a]", "name: value pairs"),
        ("errors: {key_mising: {}}", "did you mean key_missing?"),
        ("errors: {key_missing: {status: 200}}", "from 400 to 599"),
        ("errors: {key_missing: {headers: {Content-Length: 0}}}", "end-to-end"),
        ('errors: {key_missing: {headers: {A: "b\\r\\nC: d"}}}', "line break"),
        ("errors: {key_missing: {headers: {A: 1, a: 2}}}", "each header once"),
        ("probe: {path: /latest}", "would settle every payment"),
        ("probe: {path: '/find/{id}'}", "add it to remember"),
        ("probe: {path: '/{key}', answer: {body: ['{item}', '{id}']}}", "its answer has {id}"),
        ("probe: {path: '/find/{key}/{a b}'}", "no space"),
        ("probe: {path: '/find/{{key}}'}", "braces only around a name"),
        ("probe: {path: '//elsewhere/{key}'}", "a single /"),
        ("probe: {path: 'http://elsewhere/{key}'}", "a single /"),
        ("probe: {path: '/{key}', headers: {Connection: close}}", "end-to-end"),
        ("authorize: {path: '/who#ami'}", "no space or #"),
        ("authorize: {path: '/who/{id}'}", "a fixed path"),
        ("authorize: {}", "authorize.path: missing"),
        ("scope_required: true\n    scope: []", "every request would be refused"),
        ("max_key_length: 32\n    format: uuid", "fit a UUID"),
        ("requried: true", "did you mean required?"),
        ("pooler: true", "belongs under database"),
    ],
)
def test_a_mistake_is_one_error_on_its_line(refused, line, expected):
    [said] = refused("routes:\n  - path: /pay/{id}\n    " + line).splitlines()
    assert said.startswith(f"3: routes[0].{line.partition(':')[0]}")
    assert expected in said


@pytest.mark.parametrize("path", ["pay", "/pay/:id", "/pay?a=1", "/(pay|refund)", "/pay$", "/a,/b"])
def test_a_path_that_would_match_nothing_is_refused(refused, path):
    assert refused(f"routes:\n  path: {path}").startswith("2: routes.path: expected")


def test_a_default_that_does_not_suit_a_route_names_both(refused):
    said = refused(
        "defaults: {scope: path:shop}\nroutes:\n- path: /{shop}\n- path: /pay\nunmatched: pass"
    )
    assert said.startswith("1: defaults.scope: expected path:")
    assert said.endswith("(for the route at 4)")


def test_an_invalid_field_raises_no_second_error_elsewhere(refused):
    said = refused("routes: [{path: /pay, scope: auth:X-Account, authorize: /whoami}]")
    assert said.startswith("1: routes[0].authorize:")
    assert "\n" not in said


@pytest.mark.parametrize(
    ("routes", "hidden"),
    [
        ("{path: /v1/**}, {path: /V1/pay/}", True),
        ("{path: /pay/*, mode: off}, {path: '/pay/{id}'}", True),
        ("{path: /a}, {path: /*, methods: put}, {path: /a, methods: [post, put]}", True),
        ("{path: /v1/pay}, {path: /v1/**}", False),
        ("{path: /v1/*}, {path: /v1/*/**}", False),
        ("{path: /a}, {path: /a, methods: [post, put]}", False),
    ],
)
def test_a_hidden_route_gets_a_warning(loaded, routes, hidden):
    warnings = loaded(f"routes: [{routes}]").warnings
    assert ["hidden by an earlier one" in warning for warning in warnings] == [True] * hidden


@pytest.mark.parametrize(
    ("fields", "expected"),
    [("compare: bytes, ignore: a", "no effect"), ("store_statuses: 402", "add 2xx")],
)
def test_a_field_that_misleads_gets_a_warning(loaded, fields, expected):
    [warning] = loaded(f"defaults: {{{fields}}}").warnings
    assert expected in warning
