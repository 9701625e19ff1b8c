"""The endpoints under /api, and the OpenAPI document that describes them.

Both come from the table `_ENDPOINTS`. Each row names a function that takes the `Operator`, then the
id in the path if there is one, then perhaps a model called `given`, which is parsed from the query
of a GET or the body of a POST. The function's annotations give the schemas, and its docstring the
summary.

To renew the copy in the docs: python -m proxy.admin.api > docs/openapi.json
"""

import asyncio
import codecs
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from proxy.admin import overview, rules
from proxy.admin.access import OPERATOR
from proxy.admin.inputs import ERRORS, Bulk, Input, OperatorError
from proxy.admin.operators import Operator
from proxy.admin.views import Problem, View
from proxy.http.internals import HttpProcessingError

_MAX_BULK_BYTES = 8 * 2**20  # room for 1,000 completions of 8 KiB each

_SCHEMAS = "#/components/schemas/{model}"
_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_TOKEN = "One of `admin.tokens`. Under `admin.jwt`, also a JWT wherever its `from` says."
# The error codes of each kind of endpoint. Any endpoint can give those of the guard.
_OF_THE_GUARD = ("unauthorized", "forbidden", "authorizer_unavailable")
_READING = ("database_unavailable",)
_LISTING = (*_READING, "invalid")
_POSTING = (*_LISTING, "request_timeout", "body_too_large")
_DECIDING = (*_POSTING, "not_found", "wrong_state")
_RELEASING = (*_DECIDING, "force_required")


@dataclass
class _Endpoint:
    method: str
    path: str
    name: str
    function: Callable[..., Awaitable[View | dict[str, Any]]]
    errors: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        annotations = self.function.__annotations__
        self.accepts: type[Input] | None = annotations.get("given")
        self.returns = None if annotations["return"] == dict[str, Any] else annotations["return"]

    async def respond(self, request: web.Request) -> web.Response:
        arguments: list[object] = [request[OPERATOR], *request.match_info.values()]
        if self.accepts:
            parse = _parse_body if self.method == "POST" else _parse_query
            arguments.append(await parse(request, self.accepts))
        view = await self.function(*arguments)
        return web.json_response(view.model_dump(mode="json") if isinstance(view, View) else view)

    def described(self) -> dict[str, Any]:
        operation: dict[str, Any] = {"operationId": self.name, "summary": self.function.__doc__}
        if "{id}" in self.path:
            operation["parameters"] = [_ID]
        if self.method == "POST":
            operation["requestBody"] = {"required": True, **_content("json", self.accepts)}
        elif self.accepts:
            fields = self.accepts.model_json_schema()["properties"]
            operation["parameters"] = [
                {"name": name, "in": "query", "schema": schema} for name, schema in fields.items()
            ]
        responses = {"200": {"description": "Success", **_content("json", self.returns)}}
        codes = (*_OF_THE_GUARD, *self.errors)
        for status in sorted({ERRORS[code][0] for code in codes}):
            meaning = " or ".join(f"`{code}`" for code in codes if ERRORS[code][0] == status)
            responses[str(status)] = {"description": meaning, **_content("problem+json", Problem)}
        return {**operation, "responses": responses}


async def _show_document(_: Operator) -> dict[str, Any]:
    """This document"""
    return document()


_ENDPOINTS = [
    _Endpoint("GET", "/records", "listRecords", Operator.records, _LISTING),
    _Endpoint("GET", "/records/{id}", "getRecord", Operator.record, (*_READING, "not_found")),
    _Endpoint("POST", "/records/{id}/release", "release", Operator.release, _RELEASING),
    _Endpoint("POST", "/records/{id}/complete", "complete", Operator.complete, _DECIDING),
    _Endpoint("POST", "/records/{id}/erase", "erase", Operator.erase, _DECIDING),
    _Endpoint("POST", "/records/{id}/reopen", "reopen", Operator.reopen, _DECIDING),
    _Endpoint("POST", "/decisions", "decideMany", Operator.decide_many, _POSTING),
    _Endpoint("GET", "/audit", "listAudit", Operator.audit, _LISTING),
    _Endpoint("GET", "/losses", "listLosses", Operator.losses, _READING),
    _Endpoint("POST", "/resume", "resume", Operator.resume, _POSTING),
    _Endpoint("GET", "/overview", "getOverview", overview.show),
    _Endpoint("GET", "/rules", "listRules", rules.show),
    _Endpoint("GET", "/openapi.json", "getDocument", _show_document),
]
routes = [web.route(each.method, each.path, each.respond) for each in _ENDPOINTS]


async def _parse_query(request: web.Request, model: type[Input]) -> Input:
    for name in request.query:
        if len(request.query.getall(name)) > 1:
            raise OperatorError("invalid", f"{name[:100]}: expected at most once")
    return model.parse(dict(request.query))


async def _parse_body(request: web.Request, model: type[Input]) -> Input:
    if model is Bulk:
        request = request.clone(client_max_size=_MAX_BULK_BYTES)
    try:
        async with asyncio.timeout(request[OPERATOR].settings.limits.read_timeout):
            body = await request.read() or b"{}"
    except web.HTTPRequestEntityTooLarge:
        detail = f"request body: expected at most {request.client_max_size} bytes"
        raise OperatorError("body_too_large", detail) from None
    except TimeoutError:
        raise OperatorError("request_timeout", "request body: it did not arrive in time") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise OperatorError("invalid", "request body: it cannot be read") from None
    # Payments may share this event loop, and a thread lets them run between the parser's steps.
    return await asyncio.to_thread(model.parse, body.removeprefix(codecs.BOM_UTF8))


@cache
def document() -> dict[str, Any]:
    bodies = [each.accepts for each in _ENDPOINTS if each.method == "POST"]
    models = [Problem, *bodies, *(each.returns for each in _ENDPOINTS)]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models if model], ref_template=_SCHEMAS
    )
    token = {"type": "http", "scheme": "bearer", "description": _TOKEN}
    paths = {f"/api{each.path}": {each.method.lower(): each.described()} for each in _ENDPOINTS}
    return {
        "openapi": "3.1.0",
        "info": {"title": "idempotency-proxy records API", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"securitySchemes": {"token": token}, "schemas": schemas["$defs"]},
    }


def _content(subtype: str, model: type[BaseModel] | None) -> dict[str, Any]:
    schema = {"$ref": _SCHEMAS.format(model=model.__name__)} if model else {"type": "object"}
    return {"content": {f"application/{subtype}": {"schema": schema}}}


if __name__ == "__main__":
    print(json.dumps(document(), indent=2))
