"""Files as people save them, variables, limits, and secrets in messages."""

import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from proxy.config import ConfigError, load
from proxy.config.files import ConfigFile

CLEAN = "# cobrança\nroutes:\n  - name: cobrança\n    path: /pay\n    ttl: 5s\n"
SECRET = "hunter2-hunter2-hunter2"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{CLEAN}---\n",
        '{\n\t"routes": [{"name": "cobran\\u00e7a", "path": "/pay", "ttl": "5s"}]\n}',
        "x-a: &a {ttl: 5s, path: /a}\nx-b: &b {ttl: 9s, name: cobrança}\n"
        "routes: [{path: /pay, <<: [*a, *b]}]",
    ],
)
def test_files_as_people_save_them(loaded, content):
    rule, _ = loaded(content).rules
    assert (rule.name, rule.path.text, rule.policy.ttl_s) == ("cobrança", "/pay", 5)


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        (b"", "", "the file is empty"),
        (CLEAN.encode("cp1252"), "1:", "save the file as UTF-8"),
        ("routes:\n\t- path: /pay", "2:", "spaces in place of tabs"),
        ("routes: [", "1:", "not valid YAML"),
        ("admin:\n  tokens: {alice: ${TOKEN}}", "2:", "in quotes"),
        ("defaults:\n  key: header: X-Key", "2:", "no space after its colon"),
        ("defaults:\n\xa0\xa0ttl: 5s", "2:", "no-break space"),
        ("watch: true\n---\nwatch: false", "3:", "one YAML document"),
        ("- path: /pay", "1:", "such as upstream: and routes:"),
        ("watch: !!python/object/apply:os.getcwd []", "1:", "no YAML tag"),
        ("defaults: {<<: 5}", "1:", "<<: *name"),
        ('drain: "\\UFFFFFFFF"', "1:", "not valid YAML"),
        ("drain: ${WITH SPACE}", "1:", "expected ${NAME}"),
        ("drain: ${A:-${B}}", "1:", "expected ${NAME}"),
        ('drain: "\\e[2J"', "1:", r'"\x1b[2J"'),
    ],
)
def test_an_unreadable_file_says_why(refused, content, line, expected):
    said = refused(content)
    assert said.startswith(line)
    assert expected in said


@pytest.mark.parametrize(("name", "why"), [("absent.yaml", "No such file"), ("", "Is a directory")])
def test_a_missing_file(tmp_path, name, why):
    with pytest.raises(ConfigError, match=why):
        load(tmp_path / name)


def test_all_errors_come_at_once_in_line_order(refused):
    said = refused("""\
        routes:
          - path: /pay
            path: /again
            ttl: ${NOT_SET_ANYWHERE}
            scope: auth:X-Account
            compare: byte
        workers: many
        preset: spoly
    """)
    assert [line.split(": ")[:2] for line in said.splitlines()] == [
        ["3", "routes[0].path"],
        ["4", "routes[0].ttl"],
        ["5", "routes[0].scope"],
        ["6", "routes[0].compare"],
        ["7", "workers"],
        ["8", "preset"],
    ]
    assert "NOT_SET_ANYWHERE is not set" in said


def test_variables_are_text_that_any_field_can_read(loaded, monkeypatch):
    for name, value in {"N": "3", "ON": "true", "EMPTY": "", "ODD": "a: [b] # ${N}"}.items():
        monkeypatch.setenv(name, value)
    found = loaded("""
        workers: ${N}
        watch: "${ON}"
        drain: ${EMPTY:-2}${NOT_SET_ANYWHERE:-s}  # ${NOT_SET_ANYWHERE}
        routes:
          - path: /pay
            name: ${ODD} $${N} $N
    """)
    assert (found.workers, found.watch, found.drain) == (3, True, 2)
    assert found.rules[0].name == "a: [b] # ${N} ${N} $N"


@pytest.mark.parametrize(
    "template",
    [
        "admin: {tokens: {alice: hunter2}}",
        "admin: {tokens: {alice: SECRET, bob: SECRET}}",
        "admin: {tokens: {SECRET: alice}}",
        "admin: {tokens: {alice:SECRET}}",
        "admin: {tokens: [SECRET]}",
        "admin: {SECRET}",
        "admin: {tokens: {alice: *SECRET}}",
        "admin: {tokens: {alice: !SECRET }}",
        "admin: {tokens: {alice: !SECRET!x }}",
        "admin: {tokens: {alice: 'SECRET}}",
        "admin: {tokens: {alice: SECRET, alice: SECRET}}",
        "encryption: {keys: [SECRET]}",
        "encryption: {key: SECRET}",
        "database: postgres://u:SECRET@db/d",
        "database: {url:postgres://u:SECRET@db/d}",
        "database: {url: 'postgres://u:SECRET/x@db/d'}",
        "database: {url: 'postgres://u:x@SECRET@db/d'}",
        "tls: {cert_file: SECRET, key_file: SECRET}",
        'defaults: {probe: {path: "/{key}", headers: {Authorization: "SECRET\\n"}}}',
        "defaults: {probe: {path: '/{key}', headers: {Authorization Bearer SECRET}}}",
        "defaults: {probe: {path: '/x?token=SECRET'}}",
        "defaults: {probe: {path: '/{${V}}'}}",
        "defaults: {ttl: '${V}', key: '${V}', mode: '${V}', scope: 'path:${V}'}",
        "routes: [{path: '/a*${V}'}]",
        "preset: ${V}",
    ],
)
def test_no_message_holds_a_secret(refused, monkeypatch, template):
    monkeypatch.setenv("V", SECRET)
    assert "hunter2" not in refused(template.replace("SECRET", SECRET))


def bomb(first, level):
    levels = (f"x-{n + 1}: &a{n + 1} {level.replace('*', f'*a{n}')}" for n in range(25))
    return "\n".join([f"x-0: &a0 {first}", *levels])


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        pytest.param("#" * (1 << 20) + "\n", "1 MiB", id="size"),
        pytest.param("routes: " + "[" * 40 + "]" * 40, "32 levels", id="depth"),
        pytest.param("routes:\n" + "- " * 100_000, "32 levels", id="parser's depth"),
        pytest.param("routes: &a [*a]", "32 levels", id="cycle"),
        pytest.param("defaults: &a {<<: *a}", "32 levels", id="merge cycle"),
        pytest.param(bomb("[]", "[*, *, *]"), "aliases expanded", id="aliases"),
        pytest.param(bomb("{}", "{<<: [*, *, *]}"), "aliases expanded", id="merges"),
        pytest.param(bomb("a" * 10_000, "[*, *]"), "aliases expanded", id="long text"),
    ],
)
def test_limits(refused, content, limit):
    assert limit in refused(content)


SCHEMA = ConfigFile.model_json_schema()
SCALARS = st.none() | st.sampled_from(
    [
        "",
        "/pay",
        "/{key}",
        "5s",
        "1",
        "2",
        "true",
        "path:id",
        "auth:a",
        "off",
        "stripe",
        "${UNSET}",
        "\0",
    ]
)
ANYTHING = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["path", "[key]", "key_missing", ""]), inner, max_size=2)
    ),
    max_leaves=4,
)


def fields_of(model, **nested):
    def pair(name):
        return st.tuples(st.just(name), nested.get(name, ANYTHING))

    pairs = st.sampled_from(list(model["properties"])).flatmap(pair)
    return st.lists(pairs, max_size=4).map(dict)


SECTIONS = {"probe": "Probe", "jwt": "Jwt", "also_look_up": "KeySchemeFields"}
SECTIONS |= {"cors": "Cors", "outcomes": "Outcome"}
RULE = fields_of(
    SCHEMA["$defs"]["RouteFields"],
    **{name: fields_of(SCHEMA["$defs"][model]) | ANYTHING for name, model in SECTIONS.items()},
)
ROUTE = RULE.map(lambda fields: {"path": "/pay", **fields})


@settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(fields_of(SCHEMA), RULE | ANYTHING, ROUTE | st.lists(ROUTE | ANYTHING, max_size=2))
def test_any_shape_gives_rules_or_errors(loaded, top, defaults, routes):
    with contextlib.suppress(ConfigError):
        assert loaded(json.dumps({"defaults": defaults, "routes": routes, **top})).rules
