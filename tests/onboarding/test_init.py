"""What `init` writes is loaded, and asked which rule a request gets."""

import json
import resource
import subprocess
from typing import Annotated

import pytest
import yaml
from fastapi import Depends, FastAPI, Header
from fastapi.security import APIKeyCookie
from pydantic import BaseModel

from proxy.config import load
from proxy.config.files import PRESET_FILES
from proxy.onboarding import openapi
from proxy.onboarding.files import BadInput
from proxy.onboarding.init import generate_config
from proxy.rules.routing import match
from tests.rig import COMMAND, run

UPSTREAM = "http://127.0.0.1:9000"
KEY = {"name": "Idempotency-Key", "in": "header", "required": True}
KEYED = {"post": {"parameters": [KEY]}}


def api(paths, **more):
    return {"openapi": "3.1.0", "info": {"title": "Shop"}, "paths": paths, **more}


def with_body(schema, kind="application/json"):
    return {"post": {"requestBody": {"content": {kind: {"schema": schema}}}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


class Written:
    def __init__(self, folder, content=None, preset=None, upstream=UPSTREAM):
        source = None if content is None else folder / "openapi"
        if source:
            source.write_bytes(content if type(content) is bytes else json.dumps(content).encode())
        self.text, notes = generate_config(upstream, preset, source)
        (folder / "proxy.yaml").write_text(self.text)
        self.settings, self.notes = load(folder / "proxy.yaml"), " ".join(notes)
        assert not self.settings.warnings  # such as a route that another hides

    def rule(self, path, method="POST"):
        found = match(self.settings.rules, method, path)
        return found.rule if found and not found.rule.is_fallback else None

    def key(self, path, method="POST"):
        rule = self.rule(path, method)
        return " ".join(map(str, rule.key_scheme.key)), rule.required

    def scope(self, path):
        return set(map(str, self.rule(path).key_scheme.scope))


@pytest.mark.parametrize("preset", [None, *sorted(PRESET_FILES)])
def test_it_passes_check_with_any_preset(tmp_path, preset):
    assert "enforce" in {rule.mode for rule in Written(tmp_path, preset=preset).settings.rules}
    written = Written(tmp_path, api({"/own/pay": KEYED}), preset)
    assert "header:idempotency-key" in written.key("/own/pay")[0]


def test_a_presets_own_routes_are_not_hidden(tmp_path):
    written = Written(tmp_path, api({"/v2/things": {"post": {}}}), "stripe")
    assert written.rule("/v2/things").name == "/v2/**"


def test_servers_give_base_paths(tmp_path):
    variables = {"host": {"default": "a.example"}, "v": {"default": "v1", "enum": ["v1", "v2"]}}
    paths = {
        "/pay": KEYED,
        "/old": KEYED | {"servers": [{"url": "/legacy/"}]},
        "/own": {"put": {"servers": [{"url": "b.example/x"}]}, "get": {}},
    }
    servers = [{"url": "https://{host}/api/{v}", "variables": variables}]
    written = Written(tmp_path, api(paths, servers=servers))
    names = {rule.name for rule in written.settings.rules}
    assert names == {"/api/v1/pay", "/api/v2/pay", "/legacy/old", "/x/own", "unmatched"}
    assert written.rule("/x/own", "PUT").methods == {"PUT"}


def test_the_upstreams_own_path_is_not_doubled(tmp_path):
    description = api({"/pay": KEYED}, servers=[{"url": "/v3"}])
    assert Written(tmp_path, description, upstream=f"{UPSTREAM}/v3").rule("/pay")


@pytest.mark.parametrize(
    ("template", "path"),
    [
        ("/pay/{id}:capture", "/pay/7:capture"),
        ("/pay/{id}.json", "/pay/7.json"),
        ("/pay/{id}{format}", "/pay/7"),
        ("/{order.id}/{order id}/{1}/{é}", "/a/b/c/d"),
        ("/pay/:id/refund", "/pay/7/refund"),
        ("/files/{proxy+}", "/files/a/b"),
        ("/Orders({id})/$ref", "/Orders(7)/$ref"),
        ("/pay?beta=true", "/pay"),
        ("/a b/*/über/{", "/a%20b/*/%C3%BCber/%7B"),
    ],
)
def test_odd_paths_match_their_requests(tmp_path, template, path):
    assert Written(tmp_path, api({template: KEYED})).rule(path)


def test_a_narrow_route_comes_before_one_that_would_hide_it(tmp_path):
    own = with_body({"properties": {"idempotencyKey": {}, "amount": {}}})
    paths = {"/{a}/{b}": KEYED, "/pay/{id}": KEYED, "/pay/{id}:void": own, "/pay/all": own}
    written = Written(tmp_path, api(paths))
    assert written.key("/pay/7") == ("header:idempotency-key", True)
    assert written.key("/pay/all") == written.key("/pay/7:void") == ("body:idempotencyKey", False)


def test_the_order_of_paths_and_the_spelling_of_a_number_change_nothing(tmp_path):
    def written(order, longest):
        body = with_body({"properties": {"idempotency_key": {"maxLength": longest}, "amount": {}}})
        return Written(tmp_path, api(dict(order([("/a", KEYED), ("/b", body)])))).text

    assert "max_key_length: 300" in written(list, 300)
    assert written(reversed, 300.0) == written(list, 300)


def test_keys_in_bodies(tmp_path):
    schemas = {
        "Keyed": {"properties": {"idempotency_key": {}}, "required": ["idempotency_key"]},
        "Node": {"properties": {"next": ref("Node")}, "oneOf": [ref("Leaf")]},
        "Leaf": {"allOf": [ref("Node")]},
    }
    paths = {
        "/all": with_body({"allOf": [ref("Node"), ref("Keyed")]}),
        "/any": with_body({"oneOf": [ref("Node"), ref("Keyed")]}),
        "/form": with_body(ref("Keyed"), "application/x-www-form-urlencoded"),
        "/nested": with_body({"properties": {"meta": ref("Keyed"), "far": {"$ref": "far.json"}}}),
        "/upload": with_body({}, "multipart/form-data"),
    }
    written = Written(tmp_path, api(paths, components={"schemas": schemas}))
    assert written.key("/all") == written.key("/form") == ("body:idempotency_key", True)
    assert written.key("/any") == ("body:idempotency_key", False)
    assert written.key("/nested") == ("body:meta.idempotency_key", False)
    assert written.rule("/upload").mode == "off"
    assert "far.json" in written.notes


@pytest.mark.parametrize(
    "flag",
    [
        {"type": "boolean", "nullable": True},
        {"type": ["boolean", "null"]},
        {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        {"allOf": [ref("Flag")]},
        ref("Flag"),
    ],
)
def test_a_flag_is_not_taken_for_the_key(tmp_path, flag):
    body = {"properties": {"idempotent": flag, "amount": {}}}
    paths = {
        "/body": with_body(body),
        "/nested": with_body({"properties": {"options": body}}),
        "/query": {"post": {"parameters": [{"name": "idempotent", "in": "query", "schema": flag}]}},
        "/both": with_body({"properties": {"idempotent": flag, "idempotency_key": {}}}),
    }
    written = Written(tmp_path, api(paths, components={"schemas": {"Flag": {"type": "boolean"}}}))
    assert {written.key(path) for path in paths} == {("body:idempotency_key", False)}


def oauth(token_url):
    return {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": token_url}}}


@pytest.mark.parametrize("preset", [None, "stripe"])
def test_token_endpoints_are_off(tmp_path, preset):
    grant = with_body({"properties": {"grant_type": {}}}, "application/x-www-form-urlencoded")
    issuing = {"/oauth/token": KEYED, "/login": KEYED, "/get-token": grant}
    others = {"/pay": KEYED, "/tokens": KEYED, "/grants": grant, "/session": KEYED}
    schemes = {
        "relative": oauth("login"),
        "undescribed": oauth("https://api.example/v1/issue"),
        "elsewhere": oauth("https://id.example/v1/session"),
    }
    more = {
        "servers": [{"url": "https://api.example/v1"}],
        "components": {"securitySchemes": schemes},
    }
    written = Written(tmp_path, api(issuing | others, **more), preset)
    assert {written.rule(f"/v1{path}").mode for path in (*issuing, "/issue")} == {"off"}
    assert {written.rule(f"/v1{path}").mode for path in others} == {"enforce"}
    assert "/v1/oauth/token" in written.notes


def test_a_token_endpoint_stays_off_among_folded_routes_under_the_upstreams_path(tmp_path):
    paths = {f"/v1/things{n}": KEYED for n in range(100)} | {"/v1/oauth2/token": KEYED}
    description = api(paths, components={"securitySchemes": {"outside": oauth("/token")}})
    written = Written(tmp_path, description, upstream=f"{UPSTREAM}/v1")
    assert (written.rule("/oauth2/token").mode, written.rule("/things7").mode) == ("off", "enforce")


def test_an_order_like_field_is_remembered(tmp_path):
    def post(**members):
        return {"post": KEYED["post"] | with_body({"properties": members})["post"]}

    string = {"type": "string"}
    paths = {
        "/both": post(reference=string, orderId={"type": ["integer", "null"]}),
        "/reference": post(merchant_reference=string, order={"type": "object"}),
        "/orders/{order_id}/pay": KEYED,
        "/none": post(sort_order=string, card_number=string, reference={"type": "array"}),
        "/remote": {"post": KEYED["post"] | with_body({"$ref": "far.json"})["post"]},
    }
    written = Written(tmp_path, api(paths))
    rules = [rule for rule in written.settings.rules if rule.remember]
    assert {rule.name: str(rule.remember["order"]) for rule in rules} == {
        "/both": "body:orderId",
        "/reference": "body:merchant_reference",
        "/orders/{order_id}/pay": "path:order_id",
    }


def test_remembering_does_not_cost_a_large_api_its_required_keys(tmp_path):
    paths = {f"/things{n}/{{order_id}}": {"post": {}} for n in range(100)} | {"/pay": KEYED}
    written = Written(tmp_path, api(paths))
    assert written.rule("/pay").required
    assert len(written.settings.rules) == 3
    assert "Add `remember`" in written.notes


def test_a_lasting_header_is_not_taken_for_the_key(tmp_path):
    def post(name):
        return {"post": {"parameters": [KEY | {"name": name}]}}

    paths = {"/a": post("X-Payment-Key"), "/b": post("X-Tenant-Key"), "/c": post("X-Api-Key")}
    written = Written(tmp_path, api(paths))
    assert written.key("/a") == ("header:x-payment-key", True)
    assert written.key("/b") == written.key("/c") == ("header:x-payment-key", False)
    assert written.scope("/c") == {"header:x-api-key"}
    assert "by its name alone" in written.notes


def test_a_parameters_place_is_read_in_any_case_and_an_unknown_one_is_noted(tmp_path):
    def post(place):
        return {"post": {"parameters": [KEY | {"in": place}]}}

    written = Written(tmp_path, api({"/a": post("Header"), "/b": post("headers")}))
    assert (written.rule("/a").required, written.rule("/b").required) == (True, False)
    assert "no `in: headers`" in written.notes


def test_security_schemes_of_every_kind(tmp_path):
    schemes = {
        "query": {"type": "apiKey", "in": "query", "name": "token"},
        "cookie": {"type": "apiKey", "in": "cookie", "name": "SID"},
        "signed": {"type": "apiKey", "in": "header", "name": "X-Signature"},
        "oidc": {"type": "openIdConnect"},
        "mtls": {"type": "mutualTLS"},
    }
    unused = {"unused": {"type": "apiKey", "in": "header", "name": "X-Unused"}}
    security, components = [{name: []} for name in schemes], {"securitySchemes": schemes | unused}
    written = Written(tmp_path, api({"/pay": KEYED}, security=security, components=components))
    assert written.scope("/pay") == {"query:token", "cookie:SID", "header:authorization"}
    assert all(word in written.notes for word in ("X-Signature", "mtls", "authorize:"))
    assert "jwt" not in written.notes  # It would lock out the callers who use another scheme.


@pytest.mark.parametrize(
    ("refund_security", "advice"),
    [
        ([{"oauth": []}, {"bearer": [], "key": []}], "Better: `jwt:` with `scope: jwt:sub`"),
        ([{"oauth": []}, {"key": []}], "always need one: POST /pay"),
        ([{"oauth": []}, {}], "always need one: POST /pay"),
        ([{"key": []}], "always need one: POST /pay"),
        ([], "always need one: POST /pay"),
    ],
)
def test_jwt_is_advised_only_where_every_caller_has_a_token(tmp_path, refund_security, advice):
    schemes = {
        "oauth": oauth("https://id.example/token"),
        "bearer": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"},
        "key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
    }
    paths = {"/pay": KEYED, "/refund": {"post": KEYED["post"] | {"security": refund_security}}}
    more = {"security": [{"oauth": []}], "components": {"securitySchemes": schemes}}
    notes = Written(tmp_path, api(paths, **more)).notes
    assert advice in notes
    assert "/refund" not in notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("as_json", [False, True])
def test_openapi_2_as_people_save_it(tmp_path, encoding, as_json):
    content = """\
swagger: 2.0
info: {title: Café, version: 0000-00-00}
basePath: /v1
securityDefinitions: {basic: {type: basic}}
x-key: &key {name: idempotency_key, required: true}
paths:
  /form: {post: {parameters: [{<<: *key, in: formData}, {name: amount, in: formData}]}}
  /json: {post: {parameters: [{in: body, schema: {properties: {idempotency_key: {}, a: {}}}}]}}
"""
    if as_json:
        content = json.dumps(yaml.safe_load(content.replace("0000-00-00", "a")), indent=1)
    written = Written(tmp_path, content.replace("\n", "\r\n").encode(encoding))
    assert written.key("/v1/form") == ("body:idempotency_key", True)
    assert written.key("/v1/json") == ("body:idempotency_key", False)
    assert written.scope("/v1/form") == {"header:authorization"}


def test_what_fastapi_generates(tmp_path):
    class Order(BaseModel):
        amount: int

    app = FastAPI(dependencies=[Depends(APIKeyCookie(name="session"))])

    @app.post("/orders/{order_id}/pay")
    def pay(order_id: int, order: Order, idempotency_key: Annotated[str, Header()]): ...

    written = Written(tmp_path, app.openapi())
    assert written.key("/orders/7/pay") == ("header:idempotency-key", True)
    assert written.scope("/orders/7/pay") == {"cookie:session"}


def test_hundreds_of_like_routes_become_one(tmp_path):
    paths = {f"/v1/things{n}/{{id}}": {"post": {}, "delete": {}} for n in range(300)}
    paths |= {"/v1/pay/{id}": KEYED, "/v1/pay/search": {"post": {}}}
    written = Written(tmp_path, api(paths))
    assert len(written.settings.rules) == 4
    assert written.rule("/v1/things7/1", "DELETE").name == "/v1/**"
    assert written.rule("/v1/pay/7").required
    assert not written.rule("/v1/pay/search").required


def test_folding_leaves_the_descriptions_own_wildcard_as_it_is(tmp_path):
    paths = {f"/v1/things{n}": {"post": {}} for n in range(40)} | {"/v1/{proxy+}": KEYED}
    written = Written(tmp_path, api(paths))
    assert written.rule("/v1/any/other").required
    assert not written.rule("/v1/things7").required


def test_the_descriptions_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    odd = "${SECRET} # [x]: 'y\""
    schemes = {
        "a\nworkers: 9": {"type": "x\u2028workers: 9"},
        "query": {"type": "apiKey", "in": "query", "name": odd},
        "broken": {"type": "apiKey", "in": "query", "name": "a\nworkers: 9"},
    }
    description = api({"/${SECRET}/a\nb: c": KEYED}, components={"securitySchemes": schemes})
    description["info"]["title"] = "${UNSET}\rworkers: 9\x85workers: 9\x1b"
    written = Written(tmp_path, description)
    assert written.settings.workers == 1
    assert written.scope("/$7/a%0Ab:%20c") == {f"query:{odd}"}


def test_odd_names_are_only_text(tmp_path):
    members = f"{{!!int 1: {{}}, !!null '': {{}}, ? {'dedup' * 100_000}: {{}}, dedup_id: {{}}}}"
    content = yaml.safe_dump(api({"/pay": with_body({"properties": "HERE"})}))
    written = Written(tmp_path, content.replace("HERE", members).encode())
    assert written.key("/pay") == ("body:dedup_id", False)


BOMB = "openapi: 3.0.0\nx0: &a0 [a, a]\n" + "".join(
    f"x{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (api({"/a": {"$ref": "#/paths/~1b"}, "/b": {"$ref": "#/paths/~1a"}}), "is circular"),
        (api({"/a": with_body({"$ref": "common.yaml#/Order"})}), "is remote"),
        (api({"/a": with_body(ref("Gone"))}), "points at nothing"),
        (api({"/a": {"get": {}}}), "no POST"),
        (BOMB.encode(), "aliases expanded"),
        (b"a: " + b"[" * 300 + b"]" * 300, "levels of nesting"),
        (b"a: " + b"[" * 100_000, "nesting"),
        (b'{"a": ' * 100_000, "levels of nesting"),
        (b'{"openapi": "3.0.0",\n}', "openapi:2: not valid JSON"),
        (b"a: b\n\tc: d", r"openapi:2: expected OpenAPI.* in '\\tc: d'"),
        (b"\x89PNG\r\n\x1a\n", "control character"),
        (b"name,amount", "no OpenAPI"),
        (b"", "no OpenAPI"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_description_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(BadInput, match=cause):
        Written(tmp_path, content)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with pytest.raises(BadInput, match="at most 32 MiB"):
        Written(tmp_path, b" " * (openapi.MAX_BYTES + 1))


def init_with_1_gib(folder, content):
    (source := folder / "openapi").write_text(content)
    return subprocess.run(
        [COMMAND, "init", "--upstream", UPSTREAM, "--openapi", source],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
        capture_output=True,
        text=True,
    )


def yaml_with(values):
    filler = "".join(f"  name{n:07}: some text\n" for n in range(values // 2))
    return yaml.safe_dump(api({"/pay": KEYED})) + "x-filler:\n" + filler


def test_the_most_yaml_that_is_allowed_fits_in_1_gib(tmp_path):
    result = init_with_1_gib(tmp_path, yaml_with(openapi.MAX_VALUES - 100))
    assert result.returncode == 0, result.stderr
    assert "- path: /pay" in result.stdout


def test_29_mib_of_yaml_is_refused_before_it_fills_the_memory(tmp_path):
    result = init_with_1_gib(tmp_path, yaml_with(2_450_000))
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "at most 1,000,000 values in YAML" in result.stderr


async def test_no_file_is_overwritten(tmp_path):
    (file := tmp_path / "proxy.yaml").write_text("mine")
    result = await run("init", "--upstream", UPSTREAM, "--output", file)
    assert (result.returncode, file.read_text()) == (2, "mine")
    assert "exists already" in result.stderr


def test_the_order_of_security_schemes_changes_nothing(tmp_path):
    def written(names):
        schemes = {name: {"type": "apiKey", "in": "header", "name": name} for name in names}
        return Written(tmp_path, api({"/pay": KEYED}, components={"securitySchemes": schemes})).text

    assert written(["X-Shop", "X-User"]) == written(["X-User", "X-Shop"])
