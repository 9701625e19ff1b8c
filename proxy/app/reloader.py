"""Putting a changed file in force, on SIGHUP or by `watch`."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator

from pydantic import BaseModel

from proxy.admin.context import Context
from proxy.app.source import Source
from proxy.config import Settings
from proxy.errors import SetupError
from proxy.rules.route_tables import RouteTable
from proxy.store import Unavailable
from proxy.store.route_tables import Membership
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

_WATCH_PERIOD_S = 0.25
_RETRY_PAUSE_S = 5
_RELOADED = (
    "rules",
    "unmatched",
    "warnings",
    "files",
    "encryption",
    "notify",
    "retention",
)
_ADMIN_LISTENER = ("listen", "tls")  # all else under `admin` is reloaded


class Reloader:
    def __init__(
        self,
        context: Context,
        source: Source,
        apply: Callable[[Settings, Membership | None], Awaitable[None]],
    ) -> None:
        self._context, self._source, self._apply = context, source, apply
        self.wanted = asyncio.Event()
        metrics.RELOAD_OK.set(1)

    async def keep_reloading(self) -> None:
        while True:
            await self.wanted.wait()
            self.wanted.clear()
            try:
                await self._reload()
            except SetupError as error:
                _refuse(str(error))
            except Unavailable as error:
                _refuse(f"{error}. The new routes must be registered there; trying again soon.")
                asyncio.get_running_loop().call_later(_RETRY_PAUSE_S, self.wanted.set)
            except Exception as error:
                _refuse(describe(error))

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_PERIOD_S)
            if await asyncio.to_thread(self._source.has_changed):
                self.wanted.set()

    async def _reload(self) -> None:
        running, loaded = self._context.settings, await asyncio.to_thread(self._source.load)
        membership = None
        if _schemes(loaded) != _schemes(running):
            membership = await self._context.store.route_tables.join(loaded.rules)
        settings = _without_restart(running, loaded)
        await self._apply(settings, membership)
        self._context.apply(settings)
        log_warnings(settings)
        if fields := list(_differences(settings, loaded)):
            log.warning("these changes need a restart", fields=fields)
        metrics.RELOADS.labels("applied").inc()
        metrics.RELOAD_OK.set(1)
        log.info("reloaded the configuration", routes=len(settings.rules))


def _schemes(settings: Settings) -> object:
    """All that decides which records a request can find. Other changes need no database."""
    vouchers = [(rule.jwt is None, rule.authorize is None) for rule in settings.rules]
    return RouteTable.text_of(settings.rules), vouchers


def _without_restart(running: Settings, loaded: Settings) -> Settings:
    """The running settings, with as much of the loaded ones as a reload puts in force."""
    changes = {name: getattr(loaded, name) for name in _RELOADED}
    listener = {name: getattr(running.admin, name) for name in _ADMIN_LISTENER}
    changes["admin"] = loaded.admin.model_copy(update=listener)
    old, new = running.database.url, loaded.database.url
    if old and new and _without_password(old) == _without_password(new):
        changes["database"] = running.database.model_copy(update={"url": new})
    return running.model_copy(update=changes)


def _without_password(url: str) -> tuple[str, list[str]]:
    address, _, query = url.partition("?")
    options = [each for each in query.split("&") if each and not each.startswith("password=")]
    return re.sub(r"(://[^:/@]*):[^/]*@", r"\1@", address, count=1), options


def log_warnings(settings: Settings) -> None:
    for warning in settings.warnings:
        log.warning("check the configuration", warning=warning)


def _refuse(cause: str) -> None:
    metrics.RELOADS.labels("refused").inc()
    metrics.RELOAD_OK.set(0)
    log.error("reload refused; the running rules stay in force", cause=cause)


def _differences(old: BaseModel, new: BaseModel) -> Iterator[str]:
    """Names alone: a value may be a secret."""
    for name in type(old).model_fields:
        before, after = getattr(old, name), getattr(new, name)
        if isinstance(before, BaseModel) and isinstance(after, BaseModel):
            yield from (f"{name}.{inner}" for inner in _differences(before, after))
        elif before != after:
            yield name
