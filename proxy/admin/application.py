"""The admin listener's routes: health checks, metrics, the console's files, and the API.

Only the API needs a token. The console's files hold no data; its pages get theirs from the API.
"""

import asyncio
from pathlib import Path

from aiohttp import web

from proxy.admin import api
from proxy.admin.access import API_IS_OFF, Access, error_response
from proxy.admin.context import Context
from proxy.store import Unavailable
from proxy.telemetry import metrics

# A scrape matters most when the database is down, so it must not wait for it for long. Monitoring
# tools commonly give up after one second.
_DATABASE_WAIT_S = 0.9
_NO_WORKER = "no worker is running\n"

CONTEXT = web.AppKey("context", Context)
routes = web.RouteTableDef()


@routes.get("/healthz")
async def healthz(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    if context.is_open and not context.is_draining and not context.has_worker():
        return web.Response(status=503, text=_NO_WORKER)
    return web.Response(text="ok\n")


@routes.get("/readyz")
async def readyz(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    if context.is_draining:
        return web.Response(status=503, text="draining\n")
    if not context.is_open:
        return web.Response(status=503, text="starting\n")
    if not context.has_worker():
        return web.Response(status=503, text=_NO_WORKER)
    if not await context.write_check.passes():
        return web.Response(status=503, text="the database is unavailable\n")
    return web.Response(text="ready\n")


@routes.get("/metrics")
async def scrape(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    try:
        count, oldest_s = await context.store.doubts.count(_DATABASE_WAIT_S)
    except Unavailable:
        metrics.DATABASE_UP.set(0)  # the doubt gauges keep their last values
    else:
        metrics.DATABASE_UP.set(1)
        metrics.IN_DOUBT.set(count)
        metrics.IN_DOUBT_OLDEST.set(oldest_s)
    async with context.scraping:
        body = await asyncio.to_thread(metrics.exposition)
    content_type = "text/plain; version=0.0.4; charset=utf-8"
    return web.Response(body=body, headers={"Content-Type": content_type})


_CONSOLE_FILES = {file.name: file for file in (Path(__file__).parent / "static").iterdir()}
_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CONSOLE_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@routes.get("/")
@routes.get("/static/{name}")
async def serve_file(request: web.Request) -> web.Response:
    if not request.app[CONTEXT].settings.admin.has_operators:
        return error_response("not_found", API_IS_OFF)
    file = _CONSOLE_FILES.get(request.match_info.get("name", "index.html"))
    if file is None or file.suffix not in _CONTENT_TYPES:
        raise web.HTTPNotFound
    return web.Response(
        body=file.read_bytes(),
        content_type=_CONTENT_TYPES[file.suffix],
        charset="utf-8",
        headers=_CONSOLE_HEADERS,
    )


def application(context: Context) -> web.Application:
    # The API is a sub-application, so that none of its routes can be reached without the guard.
    access = Access(context)
    guarded = web.Application(middlewares=[access.guard])
    guarded.on_cleanup.append(access.close)
    guarded.add_routes(api.routes)

    app = web.Application()
    app[CONTEXT] = context
    app.add_routes(routes)
    app.add_subapp("/api", guarded)
    return app
