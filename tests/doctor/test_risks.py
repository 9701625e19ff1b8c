"""Each risky rule is one change from a rule that `doctor` has nothing to say about."""

import pytest

from proxy.doctor import risks
from tests.rig.production import Findings, settings_from

JWT = {"jwks_url": "https://id.example/keys", "audience": "payments"}
SOUND = {
    "path": "/shops/{shop}/payments",
    "authorize": {"path": "/whoami"},
    "scope": "auth:X-Account-Id",
    "remember": {"account": "auth:X-Account-Id", "order": "body:reference"},
    "probe": {"path": "/accounts/{account}/orders/{order}"},
}


def examine(folder, *routes):
    return Findings(risks.examine(settings_from(folder, routes=routes, unmatched="pass")))


@pytest.mark.parametrize(
    ("change", "warnings", "notes"),
    [
        ({}, "", ""),
        ({"scope": []}, "no-scope", ""),
        ({"scope": "path:shop", "scope_required": True}, "forgeable-scope", ""),
        ({"scope": "header:X-Shop", "scope_required": True}, "", "trusted-scope"),
        ({"scope": "header:Authorization"}, "", "credential-scope scope-optional"),
        ({"key": ["header:Idempotency-Key", "header:X-REQUEST-ID"]}, "request-id-key", ""),
        ({"required": False}, "", "key-optional"),
        ({"ttl": "5m"}, "short-ttl", ""),
        ({"ttl": "5s", "on_doubt": "expire", "probe": None}, "", "on-doubt-expire"),
        ({"on_doubt": "retry"}, "", "on-doubt-retry"),
        ({"probe": None}, "no-probe server-errors", ""),
        ({"probe": {"path": "/orders/{order}?key={key}"}}, "probe-caller", ""),
        ({"probe": {"path": "/attempts/{attempt}"}}, "", ""),
        ({"doubt_statuses": []}, "504-frees-key 5xx-frees-key", ""),
        ({"deadline": "10m"}, "", "short-drain"),
        ({"mode": "shadow"}, "", "shadow"),
        ({"mode": "off", "scope": []}, "routes", ""),
        ({"store_statuses": [402]}, "configuration", ""),
        ({"doubt_statuses": [504]}, "5xx-frees-key", ""),
        ({"doubt_statuses": [504], "probe": None}, "no-probe 5xx-frees-key", ""),
        (
            {"doubt_statuses": [], "outcomes": [{"status": 504, "then": "doubt"}]},
            "5xx-frees-key",
            "",
        ),
        ({"scope": "auth_body:user.id"}, "", ""),
        ({"scope": "jwt:sub", "jwt": JWT}, "", ""),
        ({"jwt": {"jwks_url": "http://id.example"}}, "jwt-audience jwks-in-the-clear", ""),
        ({"unique_keys": "always"}, "unique-keys", ""),
        ({"unique_keys": "uuids", "key": "body:order"}, "", "unique-keys"),
        ({"probe": {"path": "/a/{attempt}", "absent_after": "10m"}}, "", ""),
        (
            {"probe": {"path": "/a/{attempt}", "absent_after": "10m", "control": False}},
            "probe-control",
            "",
        ),
        ({"probe": {"path": "/o/{order}", "headers": {"X-Account": "{account}"}}}, "", ""),
        ({"probe": {"path": "/o/{order}", "method": "POST", "body": ["{account}"]}}, "", ""),
        ({"probe": {"path": "/o/{order}", "borrow": ["Authorization"]}}, "", ""),
        ({"probe": {"path": "/o/{order}", "borrow": ["Accept"]}}, "probe-caller", ""),
        ({"probe": {"path": "/k/{key}"}, "unique_keys": "uuids", "format": "uuid"}, "", ""),
    ],
)
def test_a_risk_is_named(tmp_path, change, warnings, notes):
    findings = examine(tmp_path, SOUND | change)
    assert findings.at("warning") == set(warnings.split())
    assert findings.at("note") == set(notes.split())


def test_routes_with_one_risk_share_a_finding(tmp_path):
    findings = examine(tmp_path, SOUND, *({"path": f"/r{number}"} for number in range(12)))
    assert findings["no-probe"].message.startswith("On /r0, /r1, ")
    assert "/r9 and 2 more:" in findings["no-probe"].message


def test_statuses_that_free_a_key_are_named(tmp_path):
    def warnings(**fields):
        return Findings(risks.examine(settings_from(tmp_path, **fields))).at("warning")

    assert warnings(routes=[SOUND]) == set()
    assert "5xx-frees-key" in warnings(preset="therius", defaults={"doubt_statuses": []})
    cured = {"doubt_statuses": ["server_errors"]}
    assert "5xx-frees-key" not in warnings(preset="therius", defaults=cured)
