"""The handlers under /api. Each only translates: proxy/admin/operators.py does the work."""

import asyncio

from aiohttp import web

from proxy.admin import openapi, overview, rules
from proxy.admin.access import OPERATOR
from proxy.admin.context import CONTEXT
from proxy.admin.decisions import Bulk, Completion, Erasure, Reasoned, Release, Reopening
from proxy.admin.inputs import AuditFilter, RecordFilter
from proxy.admin.refusals import Refusal
from proxy.admin.views import View
from proxy.doubts.decisions import Action
from proxy.http.internals import HttpProcessingError

_LARGEST_BULK = 8 * 2**20

routes = web.RouteTableDef()


@routes.get("/records")
async def list_records(request: web.Request) -> web.Response:
    return _json(await request[OPERATOR].records(RecordFilter.parse(_query(request))))


@routes.get("/records/{id}")
async def show_record(request: web.Request) -> web.Response:
    return _json(await request[OPERATOR].record(request.match_info["id"]))


@routes.post("/records/{id}/release")
async def release(request: web.Request) -> web.Response:
    return await _decide(request, "release", Release)


@routes.post("/records/{id}/complete")
async def complete(request: web.Request) -> web.Response:
    return await _decide(request, "complete", Completion)


@routes.post("/records/{id}/erase")
async def erase(request: web.Request) -> web.Response:
    return await _decide(request, "erase", Erasure)


@routes.post("/records/{id}/reopen")
async def reopen(request: web.Request) -> web.Response:
    return await _decide(request, "reopen", Reopening)


@routes.post("/decisions")
async def decide_many(request: web.Request) -> web.Response:
    bulk = Bulk.parse(await _body(request.clone(client_max_size=_LARGEST_BULK)))
    return _json(await request[OPERATOR].decide_many(bulk))


@routes.get("/audit")
async def list_audit(request: web.Request) -> web.Response:
    return _json(await request[OPERATOR].audit(AuditFilter.parse(_query(request))))


@routes.get("/overview")
async def show_overview(request: web.Request) -> web.Response:
    me = request[OPERATOR]
    return _json(await overview.gather(me.name, me.store, me.role))


@routes.get("/rules")
async def list_rules(request: web.Request) -> web.Response:
    return _json(rules.describe(request.app[CONTEXT].settings.rules))


@routes.get("/openapi.json")
async def show_document(_: web.Request) -> web.Response:
    return web.json_response(openapi.document())


def _query(request: web.Request) -> dict[str, str]:
    """An empty parameter counts as absent, as a form would send it."""
    for name in request.query:
        if len(request.query.getall(name)) > 1:
            raise Refusal("invalid", f"{name[:100]}: expected at most once")
    return {name: value for name, value in request.query.items() if value}


async def _body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(request.app[CONTEXT].settings.limits.read_timeout):
            return await request.read() or b"{}"
    except web.HTTPRequestEntityTooLarge:
        detail = f"request body: expected at most {request.client_max_size} bytes"
        raise Refusal("body_too_large", detail) from None
    except TimeoutError:
        raise Refusal("request_timeout", "request body: it did not arrive in time") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Refusal("invalid", "request body: it cannot be read") from None


async def _decide(request: web.Request, action: Action, model: type[Reasoned]) -> web.Response:
    order = model.parse(await _body(request))
    return _json(await request[OPERATOR].decide(request.match_info["id"], action, order))


def _json(view: View) -> web.Response:
    return web.json_response(view.model_dump(mode="json"))
