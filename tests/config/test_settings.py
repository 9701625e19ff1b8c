"""Everything but rules: defaults, values, and what beats what."""

import base64
import pickle
from pathlib import Path

import pytest
from pydantic import ValidationError

from proxy.config import Address, ConfigError, load
from proxy.core.records import NEVER_S

KEY = bytes(range(224, 256))
TOKEN = "0123456789012345"


def test_defaults():
    settings = load(None, {"upstream": "http://backend:9000/"})
    assert settings.model_dump(exclude={"rules", "listen", "admin"}) == {
        "unmatched": "guard",
        "notify": (),
        "retention": {"audit": NEVER_S, "events": 7 * 86400},
        "files": (),
        "tls": None,
        "workers": 1,
        "watch": False,
        "drain": 300,
        "upstream": {"url": "http://backend:9000", "host": "keep"}
        | {"connect_timeout": 5, "keepalive": 1}
        | dict.fromkeys(["ca_file", "cert_file", "key_file"]),
        "database": {"timeout": 5, "lease": 15, "migrate": True, "pooler": False}
        | dict.fromkeys(["url", "data_dir"]),
        "limits": {"request_body": 10 << 20, "response_body": 10 << 20, "header": 64 << 10}
        | {"read_timeout": 30, "in_flight": 2048, "buffered": 256 << 20}
        | {"recent_claims": 100_000},
        "encryption": {"keys": ()},
        "log": {"format": "auto", "level": "info"},
        "warnings": (),
    }
    assert (str(settings.listen), str(settings.admin.listen)) == (
        "127.0.0.1:8080",
        "127.0.0.1:8081",
    )
    assert settings.admin.tokens == {}


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("drain", "0s", 0),
        ("drain", "500ms", 0.5),
        ("drain", "1.5 s", 1.5),
        ("drain", "1h30m", 5400),
        ("drain", "24H", 86400),
        ("limits.buffered", "1B", 1),
        ("limits.buffered", "1.5 KiB", 1536),
        ("limits.buffered", "4.1MB", 4_100_000),
        ("limits.in_flight", "1", 1),
        ("watch", "Yes", True),
        ("listen", "'[::1]:0'", Address("::1", 0)),
        ("upstream.url", "HTTPS://[::1]:8443", "https://[::1]:8443"),
        ("upstream.url", "https://api/checkout/v71/", "https://api/checkout/v71"),
        ("upstream.url", "unix:///run/api.sock", "unix:/run/api.sock"),
        ("database.url", "postgres://u:p%40@a:1,[::1]:2/d", "postgres://u:p%40@a:1,[::1]:2/d"),
        ("database.url", "postgresql://u@/d?host=/run/pg", "postgresql://u@/d?host=/run/pg"),
    ],
)
def test_values(loaded, field, text, value):
    nested = field.replace(".", ":\n  ")
    found = loaded(f"{nested}: {text}", {} if field == "upstream.url" else {"upstream": "http://b"})
    for name in field.split("."):
        found = getattr(found, name)
    assert found == value


@pytest.mark.parametrize(
    ("field", "text", "expected"),
    [
        ("drain", "30", "with a unit"),
        ("drain", "1M", "with a unit"),
        ("drain", "-1s", "with a unit"),
        ("drain", "40000d", "100 years"),
        ("database.lease", "0s", "at least 1ms"),
        ("limits.header", "64K", "with a unit"),
        ("limits.header", "0B", "from 1B"),
        ("workers", "true", "whole number"),
        ("workers", "[1]", "not a list"),
        ("listen", "::1:8080", "host:port"),
        ("listen", "localhost:65536", "host:port"),
        ("listen", "127.0.0.256:80", "host:port"),
        ("listen", "127.0.0.1:8081", "to differ"),
        ("upstream.url", "localhost:9000", "http://host:port"),
        ("upstream.url", "http://backend/api?a=1", "no query"),
        ("upstream.url", "http://backend:0", "port from 1"),
        ("upstream.url", "unix:api.sock", "unix:/path"),
        ("database.url", "", "empty"),
        ("database.url", "''", "empty"),
        ("database.url", "mysql://db/payments", "postgresql://"),
        ("encryption.keys", "", "write []"),
        ("preset", "../presets/spolly", "therius or tonder"),
    ],
)
def test_bad_values(refused, field, text, expected):
    nested = field.replace(".", ":\n  ")
    said = refused(f"{nested}: {text}", {} if field == "upstream.url" else {"upstream": "http://b"})
    assert said.startswith(f"{field.count('.') + 1}: {field}: expected")
    assert expected in said


def test_an_ipv6_address_prints_in_brackets():
    assert str(Address("::1", 80)) == "[::1]:80"


def test_flags_beat_variables_which_beat_the_file(loaded, monkeypatch):
    monkeypatch.setenv("IDEMPOTENCY_PROXY_WORKERS", "2")
    monkeypatch.setenv("IDEMPOTENCY_PROXY_LISTEN", "variable:2")
    monkeypatch.setenv("IDEMPOTENCY_PROXY_ADMIN_LISTEN", "")
    settings = loaded(
        "{workers: 1, listen: 'file:1', admin: {listen: 'file:1'}, upstream: {url: '${UNSET}'}}",
        {"workers": 3, "listen": None, "upstream": "http://flag"},
    )
    assert (settings.workers, settings.listen.host) == (3, "variable")
    assert (settings.admin.listen.host, settings.upstream.url) == ("file", "http://flag")


def test_a_flag_for_a_preset_whose_variable_is_unset_loses_no_rule(loaded):
    flags = {"preset": "stripe-webhooks", "upstream": "http://b"}
    assert [rule.path.text for rule in loaded("preset: ${UNSET}", flags).rules] == ["/**"]


def test_an_error_names_its_flag_or_variable(refused, monkeypatch):
    monkeypatch.setenv("IDEMPOTENCY_PROXY_DATABASE_URL", "")
    flag, variable = refused("watch: true", {"upstream": "ftp://b"}).splitlines()
    assert flag.startswith("--upstream: expected")
    assert variable.startswith("IDEMPOTENCY_PROXY_DATABASE_URL: expected")


def test_only_commands_that_call_the_backend_need_one(write):
    file = write("database: {url: 'postgres://db/payments'}")
    assert load(file, needs_upstream=False).database.url == "postgres://db/payments"
    with pytest.raises(ConfigError, match=r"upstream\.url: missing.*--upstream"):
        load(file)


def test_paths_start_at_the_file_and_a_flags_at_the_working_folder(loaded, tmp_path):
    (tmp_path / "a.pem").touch()
    text = "{tls: {cert_file: a.pem, key_file: a.pem}, database: {data_dir: data}}"
    settings = loaded(text)
    assert settings.tls.cert_file == tmp_path / "a.pem"
    assert settings.database.data_dir == tmp_path / "data"
    flags = {"upstream": "http://b", "data_dir": "data"}
    assert loaded(text, flags).database.data_dir == Path.cwd() / "data"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("url: 'http://b', ca_file: a.pem", "ca_file: expected only beside an https:// url"),
        ("url: 'https://b', key_file: a.pem", "key_file: expected only beside a cert_file"),
        ("url: 'https://b', ca_file: b.pem", "ca_file: expected a readable file"),
    ],
)
def test_certificates_that_would_not_be_used_are_refused(refused, tmp_path, fields, expected):
    (tmp_path / "a.pem").touch()
    assert expected in refused(f"upstream: {{{fields}}}", {})


def test_secrets_load_exactly_and_stay_out_of_repr(loaded, monkeypatch):
    monkeypatch.setenv("KEY", base64.b64encode(KEY).decode() + "\n")
    settings = loaded(f"""
        admin: {{tokens: {{alice: {TOKEN}}}}}
        database: {{url: "postgres://u:hunter2@db/d"}}
        encryption: {{keys: ["${{KEY}}", {base64.urlsafe_b64encode(KEY).decode()}]}}
        defaults: {{probe: {{path: "/{{key}}", headers: {{Authorization: hunter2}}}}}}
    """)
    assert (settings.admin.tokens["alice"].token, settings.encryption.keys) == (TOKEN, (KEY, KEY))
    assert [each for each in (TOKEN, "hunter2", repr(KEY)) if each in repr(settings)] == []


def test_settings_are_frozen_comparable_and_picklable(loaded):
    settings = loaded("{preset: therius, limits: {header: 65536B}}")
    copy = pickle.loads(pickle.dumps(settings))
    assert copy.limits == loaded("watch: true").limits != loaded("limits: {header: 1B}").limits
    assert [rule.key_scheme for rule in copy.rules] == [rule.key_scheme for rule in settings.rules]
    with pytest.raises(ValidationError, match="frozen"):
        settings.limits.header = 1


def test_an_upstream_that_is_the_proxy_gets_a_warning(loaded):
    [warning] = loaded("listen: 0.0.0.0:9000").warnings
    assert "forward to itself" in warning
