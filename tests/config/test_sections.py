"""`jwt`, `outcomes`, `cors`, `probe`, `lookup`, `notify` and `${file:}`."""

import pytest

from proxy.config import ConfigError

WHSEC = "whsec_" + "c2lnbmluZy1zZWNyZXQtZm9yLXRoZS10ZXN0cyEh"
SQL = "database_url: 'postgresql://db/shop', sql:"


def route(fields):
    return f"routes: [{{path: '/{{shop}}/pay', {fields}}}]"


def test_sections_become_a_rules_values(loaded, tmp_path):
    (tmp_path / "keys.json").write_text("{}")
    settings = loaded("""
        routes:
          - path: /pay
            jwt: {jwks_file: keys.json, audience: shop, from: cookie:token}
            cors: {origins: ["HTTPS://Shop.example:443/", "http://app:3000"], credentials: yes}
            outcomes:
              - status: [200, 201]
                headers: {Location: "/a*"}
                body: {a.0: [1, x], b: null}
                then: free
            probe:
              method: post
              url: https://ledger/api/
              body: {by: "{key}", most: 1}
              outcomes: {text: declined, then: store, as: 402}
    """)
    [rule, _], keys = settings.rules, tmp_path / "keys.json"
    jwt, cors, [outcome] = rule.jwt, rule.cors, rule.outcomes
    assert (jwt.jwks_file, jwt.audience, str(jwt.source)) == (keys, ("shop",), "cookie:token")
    assert (cors.origins, cors.credentials) == (("https://shop.example", "http://app:3000"), True)
    assert dict(outcome) == {
        "status": {200, 201},
        "headers": {"Location": ("/a*",)},
        "body": {"a.0": ("1", "x"), "b": (None,)},
        "text": None,
        "then": "free",
    }
    probe = rule.probe
    assert (probe.method, probe.url, probe.path) == ("POST", "https://ledger/api", "")
    assert probe.body == {"by": "{key}", "most": 1}
    assert [(o.then, o.text, o.store_as) for o in probe.outcomes] == [("store", "declined", 402)]
    assert settings.files == (keys,)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("scope: jwt:sub", "add jwt:"),
        ("also_look_up: {scope: jwt:sub}", "add jwt:"),
        ("remember: {user: auth_body:id}", "add authorize:"),
        ("jwt: {secret: a, from: cookie:t}, remember: {who: cookie:t}", "holds the token"),
        ("jwt: {secret: a, from: header:X-T}, key: header:x-t", "holds the token"),
        ("key: jwt:jti", "names a caller"),
        ("jwt: {audience: a}", "exactly one of"),
        ("jwt: {secret: a, jwks_url: 'https://id/keys'}", "exactly one of"),
        ("jwt: {secret: a, from: query:token}", "header:NAME or cookie:NAME"),
        ("jwt: {secret: a, form: header:A}", "did you mean from?"),
        ("doubt_statuses: [server_error]", "did you mean server_errors?"),
        ("store_statuses: [server_errors]", "a class such as 2xx"),
        ("scope_required: with_cookie", "did you mean with_cookies?"),
        ("cors: {origins: '*', credentials: true}", "any site could read"),
        ("cors: {origins: 'https://*.shop.example'}", "no wildcard"),
        ("cors: {origins: 'https://shop.example/pay'}", "no path"),
        ("error_body: {a: ['{cod}']}", "did you mean {code}?"),
        ("error_body: {a: {code}}", "quotes around a placeholder"),
        ("outcomes: [{status: 200}]", "then: missing"),
        ("outcomes: [{status: [], then: free}]", "at least one"),
        ("outcomes: [{text: '', then: free}]", "expected some text"),
        ("replay_echo: query:id", "body:NAME or header:NAME"),
        ("replay_echo: header:Content-Length", "framed"),
        ("key: 'query:**'", "for scope and namespace"),
        ("namespace: host:port", "expected host:name"),
        ("outcomes: [{then: store, as: 402}]", "unknown field"),
        ("lookup: /keys", "with {key}"),
        ("lookup: '/keys/{key}', scope: path:shop", "no such name"),
        ("lookup: '/keys/{key}', also_look_up: {namespace: body:a}", "a GET has no body"),
        ("probe: {path: /find}", "one response would settle every payment"),
        ("probe: {path: /find, headers: {A: 'fixed'}}", "one response would settle"),
        ("probe: {pick: a}", "path is missing"),
        ("probe: {path: /find, body: {a: '{key}'}}", "add method: POST"),
        ("probe: {path: /find, method: POST, body: {a: '{kye}'}}", "did you mean {key}?"),
        ("probe: {url: 'http://ledger/{key}'}", "{name} in the URL"),
        ("probe: {path: '/{key}', borrow: a, headers: {A: b}}", "not both"),
        ("probe: {path: '/{key}', outcomes: {then: free, as: 402}}", "only beside then: store"),
        ("probe: {sql: 'SELECT {key}'}", "together"),
        (f"probe: {{{SQL} 'SELECT {{key}}', path: /a}}", "no path beside sql"),
        (f"probe: {{{SQL} 'SELECT {{order}}'}}", "add it to remember"),
        (f"probe: {{{SQL} \"SELECT '{{key}}'\"}}", "write it bare"),
    ],
)
def test_errors(refused, fields, expected):
    [error] = refused(route(fields)).splitlines()
    assert expected in error


@pytest.mark.parametrize(
    "fields",
    [
        "probe: {path: /find, headers: {X-Key: '{key}'}}",
        f"probe: {{{SQL} \"SELECT a #>> '{{id}}' FROM p WHERE k = {{key}}\"}}",
        "lookup: '/{shop}/keys/{key}', scope: [path:shop, query:till]",
        "scope: [], scope_required: with_cookies",
    ],
)
def test_no_error(loaded, fields):
    assert loaded(route(fields)).warnings == ()


def test_only_an_unknown_name_typed_in_a_header_is_refused(refused, monkeypatch):
    monkeypatch.setenv("TOKEN", "a{secret}")
    text = route(
        """probe: {path: '/{key}', headers: {A: '{"a": 1}', B: '${TOKEN}', C: '{shop}'}}"""
    )
    assert "its headers have {shop}" in refused(text)
    assert "secret" not in refused(text)


def test_one_lookup_cannot_serve_routes_that_find_records_differently(loaded, refused):
    text = "routes:\n- {path: /a, lookup: '/k/{key}'}\n- {path: /b, lookup: '/K/{key}', %s}"
    assert len(loaded(text % "ttl: 1h").rules) == 3  # with `unmatched`
    assert "finds records in another way" in refused(text % "scope: header:X-Shop")


def test_notify_and_retention(loaded, refused):
    settings = loaded(f"""
        notify:
          - {{url: "https://shop/hooks?a=1", secret: {WHSEC}}}
          - {{url: "https://pager", secret: {WHSEC[6:]}, events: doubt.opened}}
        retention: {{audit: 365d, events: 1h}}
    """)
    assert [(each.url, each.secret, len(each.events)) for each in settings.notify] == [
        ("https://shop/hooks?a=1", WHSEC, 3),
        ("https://pager", WHSEC, 1),
    ]
    assert (settings.retention.audit, settings.retention.events) == (365 * 86400, 3600)
    assert WHSEC not in repr(settings)
    for bad in ("whsec_hunter2", "hunter2-is-long-but-is-not-base64!"):
        said = refused(f"notify: {{url: 'https://shop', secret: {bad}}}")
        assert "openssl rand" in said
        assert "hunter2" not in said
    assert "each url once" in refused(f"notify: [&a {{url: 'https://a', secret: {WHSEC}}}, *a]")


@pytest.mark.parametrize(
    ("content", "value"),
    [(b"a${b}\n", "a${b}"), (b"\xef\xbb\xbfa\r\n", "a"), (b" a\n\n", " a\n"), (b"a", "a")],
)
def test_a_file_gives_its_text_less_a_final_newline(loaded, tmp_path, content, value):
    (file := tmp_path / "the secret").write_bytes(content)
    settings = loaded(route(f"jwt: {{secret: '${{file:the secret}}|${{file:{file}}}'}}"))
    assert (settings.rules[0].jwt.secret, settings.files) == (f"{value}|{value}", (file,))


def test_a_variable_named_file_keeps_its_default(loaded):
    assert loaded("drain: ${file:-7s}").drain == 7


@pytest.mark.parametrize(
    ("content", "expected"),
    [(None, "No such file"), (b"\xff", "UTF-8"), (b"x" * 2**20 + b"x", "over 1 MiB")],
    ids=["missing", "binary", "huge"],
)
def test_a_file_that_cannot_be_used_is_named(refused, tmp_path, content, expected):
    if content:
        (tmp_path / "drain").write_bytes(content)
    [error] = refused("drain: ${file:drain}").splitlines()
    assert "the file drain" in error
    assert expected in error


@pytest.mark.parametrize(
    "field", ["ttl", "scope", "lookup", "mode", "doubt_statuses", "name", "key", "methods"]
)
def test_no_error_quotes_a_files_text(refused, tmp_path, field):
    (tmp_path / "secret").write_text("hunter2\x01")
    assert "hunter2" not in refused(route(f"{field}: '${{file:secret}}'"))


GOOD = "upstream:\n  url: http://a  # ours\nroutes:\n  - path: /pay\n    scope: cookie:id # é\n"


@pytest.mark.parametrize("at", [at for at, each in enumerate(GOOD) if each == " "])
def test_a_no_break_space_changes_nothing_or_is_named(loaded, at):
    def scope(text):
        return loaded(text, {}).rules[0].key_scheme.scope

    try:
        assert scope(f"{GOOD[:at]}\xa0{GOOD[at + 1 :]}") == scope(GOOD)
    except ConfigError as error:
        named = [each.place.line for each in error.diagnostics if "U+00A0" in each.message]
        assert named == [GOOD.count("\n", 0, at) + 1]


@pytest.mark.parametrize("text", [f"```yaml\n{GOOD}```\n", f"{GOOD}```", f"~~~\n{GOOD}~~~\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pasted_fence_is_named(refused, text, encoding):
    assert "Markdown code fence" in refused(text.encode(encoding))


def test_a_no_break_space_in_quotes_or_a_comment_is_not_blamed(refused):
    assert "no-break" not in refused("defaults: {error_body: {a: 'Oui\xa0!'}, ttl: 1}  # a\xa0b")


def test_only_ignoring_a_body_field_has_no_effect_on_bytes(loaded):
    text = "defaults: {compare: bytes, ignore: [%s], replay_echo: [body:id, header:X-Id]}"
    assert loaded(text % "query:nonce").warnings == ()
    assert "has no effect" in loaded(text % "query:nonce, sent_at").warnings[0]
