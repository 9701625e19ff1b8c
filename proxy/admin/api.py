"""The endpoints under /api, and the OpenAPI document that describes them.

Each endpoint is declared once, by `@_endpoint`, which gives both its route and its description.
The schemas come from the models that the handlers use.

To renew the copy in the docs: python -m proxy.admin.api > docs/openapi.json
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from proxy.admin import overview, rules
from proxy.admin.access import OPERATOR
from proxy.admin.context import CONTEXT
from proxy.admin.inputs import (
    ERRORS,
    AuditFilter,
    Bulk,
    Completion,
    Erasure,
    OperatorError,
    RecordFilter,
    Release,
    Reopening,
    Resumption,
    WithReason,
)
from proxy.admin.views import (
    EARLIER_DECISION,
    AuditPage,
    BulkResults,
    Decided,
    Entry,
    HistoryLosses,
    RecordPage,
    RecordView,
    Resumed,
    View,
)
from proxy.doubts.decisions import Action
from proxy.http.internals import HttpProcessingError

_Body = TypeVar("_Body", bound=WithReason)

_MAX_BULK_BYTES = 8 * 2**20  # room for 1,000 completions of 8 KiB each

_SCHEMAS = "#/components/schemas/{model}"
_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_TOKEN = "One of `admin.tokens`. Under `admin.jwt`, also a JWT wherever its `from` says."
# The error codes of each kind of endpoint, apart from those that the guard gives.
_READING = ("not_found", "database_unavailable")
_LISTING = ("invalid", "database_unavailable")
_POSTING = (*_LISTING, "request_timeout", "body_too_large")
_DECIDING = (*_POSTING, "not_found", "wrong_state")


class ProblemView(View):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str = Field(description="If a field is at fault, this starts with its name.")
    code: str = Field(json_schema_extra={"enum": list(ERRORS)})
    error: dict[str, str]
    decided: Entry | None = Field(None, description=EARLIER_DECISION)


class _Operation(NamedTuple):
    name: str
    summary: str
    returns: type[BaseModel] | None
    accepts: type[BaseModel] | None = None  # the query of a GET, or the body of a POST
    errors: tuple[str, ...] = ()


routes = web.RouteTableDef()
_OPERATIONS: dict[tuple[str, str], _Operation] = {}
_Handler = Callable[[web.Request], Awaitable[View | dict[str, Any]]]


def _endpoint(method: str, path: str, *operation: Any) -> Callable[[_Handler], None]:
    """Adds a route whose handler returns a view. The other arguments are `_Operation`'s."""

    def register(handler: _Handler) -> None:
        async def respond(request: web.Request) -> web.Response:
            view = await handler(request)
            return web.json_response(
                view.model_dump(mode="json") if isinstance(view, View) else view
            )

        route = routes.get if method == "get" else routes.post
        route(path)(respond)
        _OPERATIONS[method, f"/api{path}"] = _Operation(*operation)

    return register


@_endpoint(
    "get",
    "/records",
    "listRecords",
    "Open records, oldest first, then completed ones; a search by value lists oldest first",
    RecordPage,
    RecordFilter,
    _LISTING,
)
async def list_records(request: web.Request) -> View:
    return await request[OPERATOR].records(RecordFilter.parse(_query(request)))


@_endpoint("get", "/records/{id}", "getRecord", "One record", RecordView, None, _READING)
async def show_record(request: web.Request) -> View:
    return await request[OPERATOR].record(request.match_info["id"])


def _decision_endpoint(action: Action, model: type[WithReason], summary: str, *errors: str) -> None:
    path = f"/records/{{id}}/{action}"

    @_endpoint("post", path, action, summary, Decided, model, (*_DECIDING, *errors))
    async def decide(request: web.Request) -> View:
        given = await _parse_body(request, model)
        return await request[OPERATOR].decide(request.match_info["id"], action, given)


_decision_endpoint(
    "release",
    Release,
    "Free a key in doubt, so that its next retry reaches the backend",
    "force_required",
)
_decision_endpoint("complete", Completion, "Give a record in doubt the answer to replay")
_decision_endpoint(
    "erase",
    Erasure,
    "Drop a completed record's answer and remembered values, and keep its key taken",
)
_decision_endpoint(
    "reopen", Reopening, "Put a record that a probe or an operator completed back into doubt"
)


@_endpoint(
    "post",
    "/decisions",
    "decideMany",
    "Many decisions, each with a result of its own",
    BulkResults,
    Bulk,
    _POSTING,
)
async def decide_many(request: web.Request) -> View:
    bulk = await _parse_body(request.clone(client_max_size=_MAX_BULK_BYTES), Bulk)
    return await request[OPERATOR].decide_many(bulk)


@_endpoint(
    "get",
    "/audit",
    "listAudit",
    "Decisions and late successes, newest first",
    AuditPage,
    AuditFilter,
    _LISTING,
)
async def list_audit(request: web.Request) -> View:
    return await request[OPERATOR].audit(AuditFilter.parse(_query(request)))


@_endpoint(
    "get",
    "/losses",
    "listLosses",
    "The commits that the database lost in the last week, newest first",
    HistoryLosses,
    None,
    ("database_unavailable",),
)
async def list_losses(request: web.Request) -> View:
    return await request[OPERATOR].losses()


@_endpoint(
    "post",
    "/resume",
    "resume",
    "Accept new keys again, after a loss that the proxies could not wholly repair",
    Resumed,
    Resumption,
    _POSTING,
)
async def resume(request: web.Request) -> View:
    return await request[OPERATOR].resume(await _parse_body(request, Resumption))


@_endpoint("get", "/overview", "getOverview", "The console's figures", overview.Overview)
async def show_overview(request: web.Request) -> View:
    operator = request[OPERATOR]
    return await overview.gather(operator.name, operator.store, operator.role)


@_endpoint("get", "/rules", "listRules", "The rules in force", rules.Rules)
async def list_rules(request: web.Request) -> View:
    return rules.describe(request.app[CONTEXT].settings.rules)


@_endpoint("get", "/openapi.json", "getDocument", "This document", None)
async def show_document(_: web.Request) -> dict[str, Any]:
    return document()


def _query(request: web.Request) -> dict[str, str]:
    """An empty parameter counts as absent, as a form would send it."""
    for name in request.query:
        if len(request.query.getall(name)) > 1:
            raise OperatorError("invalid", f"{name[:100]}: expected at most once")
    return {name: value for name, value in request.query.items() if value}


async def _parse_body(request: web.Request, model: type[_Body]) -> _Body:
    try:
        async with asyncio.timeout(request.app[CONTEXT].settings.limits.read_timeout):
            body = await request.read() or b"{}"
    except web.HTTPRequestEntityTooLarge:
        detail = f"request body: expected at most {request.client_max_size} bytes"
        raise OperatorError("body_too_large", detail) from None
    except TimeoutError:
        raise OperatorError("request_timeout", "request body: it did not arrive in time") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise OperatorError("invalid", "request body: it cannot be read") from None
    # Payments may share this event loop, and a thread lets them run between the parser's steps.
    return await asyncio.to_thread(model.parse, body)


@cache
def document() -> dict[str, Any]:
    models: list[type[BaseModel]] = [ProblemView, Release, Completion, Erasure, Reopening, Bulk]
    models.append(Resumption)
    models += [each.returns for each in _OPERATIONS.values() if each.returns]
    _, schemas = models_json_schema(
        [(each, "validation") for each in models],
        ref_template=_SCHEMAS,
        schema_generator=_PublicNames,
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "idempotency-proxy records API", "version": "1"},
        "security": [{"token": []}],
        "paths": {
            path: {method: _described(method, path, operation)}
            for (method, path), operation in _OPERATIONS.items()
        },
        "components": {
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": _TOKEN}
            },
            "schemas": schemas["$defs"],
        },
    }


def _described(method: str, path: str, operation: _Operation) -> dict[str, Any]:
    codes: dict[int, list[str]] = {}
    for code in ("unauthorized", "forbidden", "authorizer_unavailable", *operation.errors):
        codes.setdefault(ERRORS[code][0], []).append(code)
    responses = {"200": {"description": "Success", **_content("json", operation.returns)}}
    for status in sorted(codes):
        meaning = " or ".join(f"`{code}`" for code in codes[status])
        responses[str(status)] = {"description": meaning, **_content("problem+json", ProblemView)}
    described: dict[str, Any] = {"operationId": operation.name, "summary": operation.summary}
    if "{id}" in path:
        described["parameters"] = [_ID]
    if method == "post":
        described["requestBody"] = {"required": True, **_content("json", operation.accepts)}
    elif operation.accepts:
        fields = operation.accepts.model_json_schema()["properties"]
        described["parameters"] = [
            {"name": name, "in": "query", "schema": schema} for name, schema in fields.items()
        ]
    return {**described, "responses": responses}


def _content(subtype: str, model: type[BaseModel] | None) -> dict[str, Any]:
    schema = (
        {"$ref": _SCHEMAS.format(model=_public(model.__name__))} if model else {"type": "object"}
    )
    return {"content": {f"application/{subtype}": {"schema": schema}}}


class _PublicNames(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return _public(super().normalize_name(name))


def _public(name: str) -> str:
    """The schema's name in the document. These three are published without their suffix."""
    return (
        name.removesuffix("View") if name in ("DoubtsView", "ProblemView", "RecordView") else name
    )


if __name__ == "__main__":
    print(json.dumps(document(), indent=2))
