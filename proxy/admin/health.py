"""`/healthz`, `/readyz` and `/metrics`, which need no token."""

import asyncio

from aiohttp import web

from proxy.admin.context import CONTEXT
from proxy.store import Unavailable
from proxy.telemetry import metrics

# Checkers give up after a second or so, and a scrape matters most when the database is silent.
_DATABASE_WAIT_S = 0.9
_NO_WORKER = "no worker is running\n"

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
