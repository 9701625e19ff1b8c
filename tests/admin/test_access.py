"""Who may call the API, and what holds for all of its endpoints."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

from proxy.admin import api
from tests.admin.desk import WHY, Desk
from tests.rig import TOKEN, request

BOB = "bobs-token-which-is-long-enough"


def endpoints(record):
    return [
        (
            route.method,
            f"/api{route.path}".format(id=record),
            WHY if route.method == "POST" else None,
        )
        for route in api.routes
    ]


async def test_every_endpoint_needs_a_token(desk):
    record = await desk.put("key")
    before = await desk.snapshot()
    for method, target, body in endpoints(record):
        for token in (None, "wrong", TOKEN[:-1], TOKEN + "x", "caf\udce9"):
            reply = await desk.api(method, target, body, token=token)
            assert (reply.status, reply.header("WWW-Authenticate")) == (401, "Bearer")
    for scheme, status in (("Basic", 401), ("bearer", 200)):
        headers = {"Authorization": f"{scheme} {TOKEN}"}
        assert (await request(desk.port, "GET", "/api/audit", headers)).status == status
    assert await desk.snapshot() == before


async def test_a_reload_changes_who_is_let_in(desk):
    desk.reload(admin={"tokens": {"bob": BOB}})
    assert (await desk.api("GET", "/api/overview")).status == 401
    assert (await desk.api("GET", "/api/overview", token=BOB)).json["operator"] == "bob"


async def test_with_no_tokens_there_is_no_api_and_no_console(desk):
    desk.reload(admin={})
    for method, target, body in [
        *endpoints("x"),
        ("GET", "/", None),
        ("GET", "/static/app.js", None),
    ]:
        for token in (None, "", TOKEN):
            reply = await desk.call(method, target, body, token=token)
            assert reply.status == 404
            assert "admin.tokens" in reply.json["detail"]
    assert (await desk.call("GET", "/healthz")).status == 200


async def test_a_wrong_path_or_method_is_a_problem_too(desk):
    assert (await desk.call("GET", "/api/record")).code == "not_found"
    reply = await desk.call("GET", f"/api/records/{await desk.put('key')}/release")
    assert (reply.status, reply.code, reply.header("Allow")) == (405, "method_not_allowed", "POST")
    assert (await desk.call("GET", "/static/..%2Fapi.py")).status == 404


async def test_without_the_database_it_is_503_until_that_is_back(link, tmp_path):
    async with Desk(link.url, tmp_path) as desk:
        record = await desk.put("key")
        await link.stop()
        assert (await desk.api("GET", "/api/records")).code == "database_unavailable"
        assert (await desk.decide("release", record)).status == 503
        assert (await desk.get("overview"))["doubts"] is None
        await link.start()
        assert (await desk.get("overview"))["doubts"]["count"] == 1


async def test_the_rules_are_shown_without_their_secrets(desk):
    route = {
        "path": "/payments",
        "ttl": "never",
        "store_statuses": ["2xx", 303],
        "authorize": {"path": "/whoami?token=secret-1"},
        "probe": {
            "path": "/secret-2/{key}",
            "headers": {"X-Key": "secret-3"},
            "absent_after": "1m",
        },
        "errors": {"key_missing": {"headers": {"X-Note": "secret-4"}}},
    }
    desk.reload(routes=[route])
    rule, _ = (await desk.get("rules"))["rules"]
    assert "secret" not in json.dumps(rule)
    assert (rule["has_probe"], rule["absent_after_seconds"]) == (True, 60)
    assert (rule["store_statuses"], rule["ttl_seconds"]) == (["2xx", "303"], None)


async def test_the_openapi_document_is_current_and_lists_exactly_the_endpoints(desk):
    """Desk.api holds each answer in these tests to it."""
    document = await desk.get("openapi.json")
    in_docs = Path(__file__).parents[2] / "docs" / "openapi.json"
    assert json.loads(in_docs.read_text()) == document, api.__doc__
    documented = {(verb.upper(), path) for path, item in document["paths"].items() for verb in item}
    assert documented == {(route.method, f"/api{route.path}") for route in api.routes}
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
