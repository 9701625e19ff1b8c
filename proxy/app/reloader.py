"""Reloading the configuration, on SIGHUP or when `watch` sees a change.

A reload applies the fields that can change while the proxy runs, and logs those that need a
restart. If the new configuration is invalid, the running one stays in force.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from proxy.admin.context import Context
from proxy.config import ConfigError, Settings, load
from proxy.config.loader import Flags
from proxy.errors import SetupError
from proxy.fields.scalars import MAX_FILE_BYTES
from proxy.rules.route_tables import RouteTable
from proxy.store import Unavailable
from proxy.store.address import DatabaseAddress
from proxy.store.route_tables import Membership
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

_WATCH_PERIOD_S = 0.25  # Arbitrary. A change is seen after two periods.
_RETRY_PAUSE_S = 5  # Arbitrary. It applies while the database is down.
_RELOADED = ("rules", "unmatched", "warnings", "files", "encryption", "notify", "retention")
_ADMIN_LISTENER = ("listen", "tls")  # all else under `admin` is reloaded

_Contents = dict[Path, bytes | None]


class Source:
    """Where the settings come from: the flags, the file, and the files that it refers to.

    Its methods read files, so a running proxy calls them in a thread.
    """

    def __init__(self, config: Path | None, flags: Flags) -> None:
        self._config, self._flags = config, flags
        self._own = [config] if config else []
        self._loaded: _Contents = dict.fromkeys(self._own)  # as the latest load found them
        self._previous: _Contents = {}  # as the latest `has_changed` found them

    def load(self) -> Settings:
        """Raises ConfigError."""
        began_at = time.time()
        self._loaded = {path: _content_of(path) for path in self._loaded}
        try:
            settings = load(self._config, self._flags)
        except ConfigError as error:
            self._follow(error.files, began_at)
            raise
        self._follow(settings.files, began_at)
        return settings

    def has_changed(self) -> bool:
        """Compares contents, which works on any file system and when symbolic links are swapped."""
        previous = self._previous
        self._previous = {path: _content_of(path) for path in self._loaded}
        # Wait until two reads agree. A half-written file may be valid and guard fewer routes.
        return self._previous == previous != self._loaded

    def _follow(self, files: tuple[Path, ...], began_at: float) -> None:
        """From now on these files are watched. New ones could not be read before the load."""
        before = self._loaded
        self._loaded = {
            path: before[path] if path in before else _content_of(path, as_of=began_at)
            for path in (*self._own, *files)
        }


def _content_of(path: Path, as_of: float = float("inf")) -> bytes | None:
    """None if it is unreadable, or was written after `as_of` and so must be loaded again."""
    with suppress(OSError):
        if path.is_file():  # reading a pipe would empty it
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            return content if path.stat().st_ctime < as_of else None
    return None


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

    async def run(self) -> None:
        """Reloads each time that it is wanted, until it is cancelled."""
        while True:
            try:
                await self._wait_until_wanted()
                await self._reload()
            except SetupError as error:
                _refuse(str(error))
            except Unavailable as error:
                _refuse(f"{error}. The new routes must be registered there; trying again soon.")
                asyncio.get_running_loop().call_later(_RETRY_PAUSE_S, self.wanted.set)
            except Exception as error:
                _refuse(describe(error))

    async def _wait_until_wanted(self) -> None:
        while self._context.settings.watch and not self.wanted.is_set():
            await asyncio.sleep(_WATCH_PERIOD_S)
            if await asyncio.to_thread(self._source.has_changed):
                self.wanted.set()
        await self.wanted.wait()
        self.wanted.clear()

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
    verifiers = [(rule.jwt is None, rule.authorize is None) for rule in settings.rules]
    return RouteTable.text_of(settings.rules), verifiers


def _without_restart(running: Settings, loaded: Settings) -> Settings:
    """The running settings, with as much of the loaded ones as a reload puts in force."""
    changes = {name: getattr(loaded, name) for name in _RELOADED}
    listener = {name: getattr(running.admin, name) for name in _ADMIN_LISTENER}
    changes["admin"] = loaded.admin.model_copy(update=listener)
    old, new = running.database.url, loaded.database.url
    if old and new and old != new and _differ_only_in_password(old, new):
        changes["database"] = running.database.model_copy(update={"url": new})
    return running.model_copy(update=changes)


def _differ_only_in_password(old: str, new: str) -> bool:
    try:
        return DatabaseAddress.parse(old).is_same_but_for_password(DatabaseAddress.parse(new))
    except SetupError:  # it is reported as a change that needs a restart, and the rest is applied
        return False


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
