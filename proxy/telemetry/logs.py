"""The log: one line on standard error for each event, as JSON or, on a terminal, as columns.

`log` renders a line and hands it to the `Sink`, which never makes a payment wait for the reader.
"""

import asyncio
import atexit
import json
import logging
import os
import select
import stat
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import orjson

from proxy.telemetry import metrics

_STDERR = 2
_LEVELS = ("debug", "info", "warning", "error")
_MAX_LINE_BYTES = 4096  # Linux's PIPE_BUF: longer writes from several workers could interleave
# The values below are arbitrary.
_MIN_VALUE_LENGTH = 64  # shorter values are never cut to make a line fit
_FLUSH_TIMEOUT_S = 2
_GATHER_S = 0.02  # the thread collects lines for this long, since waking it costs more than a line
MAX_WAITING_BYTES = 8 * 1024 * 1024


class Logger:
    """Every payment logs a line, and structlog's own logger costs twice as much as this one."""

    def __init__(self) -> None:
        self.levels: tuple[str, ...] = _LEVELS
        self.render = _as_text

    def info(self, event: str, /, **fields: Any) -> None:
        if "info" in self.levels:
            _sink().write(self.render("info", event, fields), may_wait=True)

    def warning(self, event: str, /, **fields: Any) -> None:
        if "warning" in self.levels:
            _sink().write(self.render("warning", event, fields))

    def error(self, event: str, /, **fields: Any) -> None:
        _sink().write(self.render("error", event, fields))


def configure(line_format: str = "auto", level: str = "info") -> None:
    is_text = line_format == "text" or (line_format == "auto" and os.isatty(_STDERR))
    log.render = _as_text if is_text else _as_json
    log.levels = _LEVELS[_LEVELS.index(level) :]
    logging.basicConfig(handlers=[_LibraryLines()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def flush() -> None:
    _sink().flush(_FLUSH_TIMEOUT_S)


def describe(error: BaseException) -> str:
    """An unexpected error's type and place. Its text is left out: it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)[-6:]
    places = (f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__} at {' > '.join(places)}"


class Sink:
    """Writes whole lines, in order. If the reader pauses or the disk is full, it drops lines.

    A file has no reader to wait for, so it is written directly. A pipe, a socket or a terminal is
    written by a thread: making it non-blocking would change it for all who share it.
    """

    def __init__(self, descriptor: int, report_dropped: Callable[[int], None]) -> None:
        self._descriptor, self._report_dropped = descriptor, report_dropped
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._lines: list[bytes] = []
        self._waiting_bytes = self._dropped = 0
        # Reentrant, because a finaliser may log while its own thread holds one of them.
        self._counting, self._writing = threading.RLock(), threading.RLock()
        self._has_lines = threading.Event()
        self._gathering_on: asyncio.AbstractEventLoop | None = None
        if not self._is_file:
            threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def write(self, line: bytes, *, may_wait: bool = False) -> None:
        """With `may_wait`, later lines in one turn of the loop share a single write to a file."""
        if self._waiting_bytes > MAX_WAITING_BYTES:
            self._drop(1)
            return
        with self._counting:
            self._waiting_bytes += len(line)
            self._lines.append(line)
        if not self._is_file:
            if not self._has_lines.is_set():
                self._has_lines.set()
        elif not (may_wait and self._gathering_on and self._gathering_on.is_running()):
            self._write_waiting()
            if may_wait and (loop := asyncio._get_running_loop()):
                self._gathering_on = loop
                loop.call_soon(self._write_waiting)

    def flush(self, timeout_s: float) -> None:
        """Before the process ends. A reader that does not come back is not waited for."""
        if self._is_file:
            self._write_waiting()
        give_up = time.monotonic() + timeout_s
        while self._waiting_bytes and time.monotonic() < give_up:
            time.sleep(_GATHER_S / 4)

    def _drop(self, count: int) -> None:
        with self._counting:
            self._dropped += count
        metrics.LOG_DROPPED.inc(count)

    def _keep_writing(self) -> None:
        while True:
            self._has_lines.wait()
            self._has_lines.clear()
            self._write_waiting()
            time.sleep(_GATHER_S)

    def _write_waiting(self) -> None:
        self._gathering_on = None
        with self._writing:
            with self._counting:
                lines, self._lines = self._lines, []
            data, start, is_written = b"".join(lines), 0, False
            while start < len(data):
                end = len(data) if self._is_file else _end_of_batch(data, start)
                is_written = self._write(data[start:end])
                with self._counting:
                    self._waiting_bytes -= end - start
                start = end
            if self._dropped and is_written:
                with self._counting:
                    count, self._dropped = self._dropped, 0
                self._report_dropped(count)

    def _write(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares it has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                self._drop(data.count(b"\n"))
                return False
        return True


def _end_of_batch(lines: bytes, start: int) -> int:
    """Other workers share the pipe, and only a write of up to PIPE_BUF is never interleaved."""
    return lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or lines.index(b"\n", start) + 1


@cache
def _sink() -> Sink:
    atexit.register(flush)
    return Sink(_STDERR, lambda count: log.warning("log lines were dropped", count=count))


def _as_text(level: str, event: str, fields: dict[str, Any]) -> bytes:
    start = {"timestamp": time.strftime("%H:%M:%S"), "level": level, "event": event}
    return f"{_columns()(None, level, start | fields)}\n".encode(errors="backslashreplace")


@cache
def _columns() -> Callable[[None, str, dict[str, Any]], str]:
    from structlog.dev import ConsoleRenderer  # It is slow to import, and JSON does not need it.

    # Values are written with repr(), so that no caller's text can steer the terminal.
    return ConsoleRenderer(colors=os.isatty(_STDERR), repr_native_str=True, sort_keys=False)


def _as_json(level: str, event: str, fields: dict[str, Any]) -> bytes:
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    fields = {"time": _utc(second) % millisecond, "level": level, "event": event, **fields}
    while True:
        try:
            line = orjson.dumps(fields, str, orjson.OPT_APPEND_NEWLINE)
        except TypeError:  # text with bytes that were not UTF-8
            line = f"{json.dumps(fields, default=str)}\n".encode()
        if len(line) <= _MAX_LINE_BYTES:
            return line
        # Shorten the longest value, and try again.
        texts = {name: value for name, value in fields.items() if isinstance(value, str)}
        name = max(texts, key=lambda name: len(texts[name]))
        if len(texts[name]) < _MIN_VALUE_LENGTH:
            return line
        fields[name] = texts[name][: len(texts[name]) * 3 // 4] + "…"


@lru_cache(maxsize=1)
def _utc(second: int) -> str:
    """With a place for the milliseconds."""
    return time.strftime("%Y-%m-%dT%H:%M:%S.%%03dZ", time.gmtime(second))


class _LibraryLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        details = {"error": describe(error)} if error else {}
        first_line = record.getMessage().partition("\n")[0]
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write(first_line, logger=record.name, **details)


log = Logger()
