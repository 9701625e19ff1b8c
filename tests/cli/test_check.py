"""The `check` command."""

import re

import pytest
import typer
from typer.testing import CliRunner

from proxy.admin import rules
from proxy.admin.operators import Operator
from proxy.cli.commands import check
from proxy.config import ConfigError, load

RULES = """\
    upstream: {url: "http://127.0.0.1:9000"}
    preset: spolly
    defaults:
      ttl: ${RETENTION}
    routes:
      - {path: /v1/ping, mode: off}
      - name: refunds
        path: /v1/payments/{id}/refund
        errors: {key_missing: {status: 428}}
        probe:
          path: /find?key={key}&token=hunter2
          headers: {Authorization: Bearer hunter2}
      - path: /v1/payments/7/refund
"""


@pytest.fixture
def run(write, tmp_path, monkeypatch):
    monkeypatch.setenv("RETENTION", "77h")
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(check)
    write(RULES)
    return lambda *arguments: CliRunner().invoke(app, arguments)


def rows(result):
    assert result.exit_code == 0, result.output
    return [re.split(r"  +", line.strip()) for line in result.stdout.splitlines()[1:]]


def test_it_lists_routes_and_warnings(run):
    result = run("--config", "rules.yaml")
    assert rows(result) == [
        ["POST", "/v1/ping", "off"],
        ["POST", "/v1/payments/{id}/refund", "enforce"],
        ["POST", "/v1/payments/7/refund", "enforce"],
        ["POST", "/v1/**", "enforce"],
        ["DELETE,PATCH,PUT", "/v1/ping", "off"],
        ["DELETE,PATCH,POST,PUT", "unmatched, with a key", "enforce"],
    ]
    assert re.fullmatch(r"warning: rules.yaml:13: .* hidden .* rules.yaml:7\n", result.stderr)


def test_it_shows_where_each_value_came_from(run):
    result = run("--config", "rules.yaml", "post", "https://api.test/V1/payments/p%31/refund?a=/b")
    shown = {name: rest for name, *rest in rows(result)}
    assert "matches the route refunds, and is guarded" in result.stdout
    assert shown["path:id"] == ["p1", "the request"]
    assert shown["ttl"] == ["${RETENTION}", "defaults, rules.yaml:4"]
    assert shown["timeout"] == ["30s", "built-in default"]
    assert shown["errors.key_missing"] == ["{status: 428}", "route, rules.yaml:9"]
    assert shown["errors.key_reused"][1].startswith("defaults, preset spolly, line ")
    assert shown["probe.path"][0] == "/find?key={key}&token=..."
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("POST", "/v1/ping", "matches the route /v1/ping, and streams through unguarded"),
        ("POST", "/v2/refunds", "matches no route"),
        ("GET", "/v1/refunds", "The path has a route for POST"),
        ("PUT", "/v1/ping", "matches the route /v1/ping, and streams through unguarded"),
    ],
)
def test_it_says_when_a_request_is_unguarded(run, method, path, expected):
    assert expected in run("--config", "rules.yaml", method, path).stdout


def test_flags_alone_will_do(run):
    assert ["ttl", "5s"] in [
        row[:2] for row in rows(run("--preset", "tonder", "POST", "/checkout/v1/sessions"))
    ]
    implied = rows(run("--upstream", "http://backend", "PATCH", "/anything"))
    assert ["required", "false", "the rule for no routes"] in implied
    assert isinstance(run().exception, ConfigError)


@pytest.mark.parametrize("arguments", [["rules.yaml"], ["POST", "pay"], ["/pay", "POST"]])
def test_half_a_request_is_a_usage_error(run, arguments):
    assert run("--config", "rules.yaml", *arguments).exit_code == 2


async def test_it_explains_the_defaults_and_shows_no_secret(run, write, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    file = write("""\
        upstream: {url: "http://127.0.0.1:9000"}
        preset: stripe
        defaults:
          also_look_up: {namespace: header:X-Shop}
          jwt: {secret: hunter2, issuer: "${file:secret}"}
        routes:
          - path: /pay
            lookup: /keys/{key}
            probe: {method: POST, path: /find, body: {password: hunter2, by: "{key}"}}
          - path: /refund
            jwt: {jwks_url: "https://id/keys?token=hunter2"}
            probe: {database_url: "postgresql://me:hunter2@db/shop", sql: "SELECT {key}"}
    """)
    results = [run("-c", "rules.yaml", "POST", path) for path in ("/pay", "/refund", "/other")]
    assert not any("hunter2" in result.output for result in results)
    for row in (
        ["unique_keys", "uuids", "built-in default"],
        ["probe.control", "true", "built-in default"],
        ["probe.body", "(not shown) with {key}", "route, rules.yaml:9"],
        ["also_look_up.namespace", "header:X-Shop", "defaults, rules.yaml:4"],
        ["wait", "10s", "defaults, preset stripe, line 10"],
    ):
        assert row in rows(results[0])
    assert "as the route unmatched" in results[2].stdout
    assert ["probe", "none", "unmatched: guard"] in rows(results[2])
    assert "lookup of the route /pay" in run("-c", "rules.yaml", "GET", "/keys/a").stdout

    view = await rules.show(Operator("alice", "read", None, load(file, {})))
    shown = view.model_dump_json(exclude={"rules": {"__all__": {"jwt": {"issuer"}}}})
    assert "hunter2" not in shown
    assert '"doubt_statuses":["server_errors"]' in shown
