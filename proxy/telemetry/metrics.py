"""Prometheus metrics. No label holds a key, a caller or a raw path."""

import fnmatch
import os
import shutil
import tempfile
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from prometheus_client import (
    REGISTRY,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from proxy.telemetry import WORKERS_FOLDER_VARIABLE

disable_created_metrics()  # type: ignore[no-untyped-call]

# From a replay on a quiet machine to a backend that is close to timing out.
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Durations(Histogram):
    def observe(self, amount: float, exemplar: object = None) -> None:
        """The library tries each bucket in turn, which would be 3% of a payment."""
        self._sum.inc(amount)
        self._buckets[bisect_left(_BUCKETS_S, amount)].inc(1)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return _Durations(f"idempotency_{name}_duration_seconds", meaning, labels, buckets=_BUCKETS_S)


REQUESTS = Counter("idempotency_requests", "Requests, by how they ended", ["route", "outcome"])
SHADOW = Counter("idempotency_shadow", "What enforcing would have done", ["route", "outcome"])
SHED = Counter("idempotency_shed", "Requests that were refused before any work, by why", ["reason"])
UNGUARDED_WRITES = Counter("idempotency_unguarded_writes", "Writes that no rule guarded")
LATE_SUCCESSES = Counter("idempotency_late_successes", "Successes whose key had been released")
HISTORY_LOSSES = Counter("idempotency_history_losses", "Times that a worker found commits lost")
DOUBTS_OPENED = Counter("idempotency_doubts_opened", "Doubts that began", ["route"])
PROBES = Counter("idempotency_probes", "Status probes, by what they found", ["result"])
RELOADS = Counter("idempotency_config_reloads", "Reloads of the configuration", ["result"])
WORKER_RESTARTS = Counter("idempotency_worker_restarts", "Workers that died and were replaced")
SWEPT = Counter("idempotency_swept_records", "Expired records that were deleted")
CLOCK_STEPS = Counter("idempotency_clock_steps", "Steps of the database's clock that were noticed")
EVENTS = Counter("idempotency_events", "Tries to deliver an event, by how they ended", ["result"])
JWKS_FETCHES = Counter("idempotency_jwks_fetches", "Fetches of a token issuer's keys", ["result"])
LOG_DROPPED = Counter("idempotency_log_dropped_lines", "Lines that the log's reader did not take")
# Any worker may set these two, and the most recent value is the one that is reported.
PROBE_CONTROL_FAILING = Gauge(
    "idempotency_probe_control_failing",
    "1 while the route's probe does not find a payment that is known to be paid",
    ["route"],
    multiprocess_mode="livemostrecent",
)
EVENTS_PENDING = Gauge(
    "idempotency_events_pending",
    "Events that are not yet delivered, in the whole database",
    multiprocess_mode="livemostrecent",
)
IN_FLIGHT = Gauge(
    "idempotency_in_flight", "Open guarded requests, waiters included", multiprocess_mode="livesum"
)
IN_DOUBT = Gauge("idempotency_in_doubt", "Records in doubt, in the whole database")
IN_DOUBT_OLDEST = Gauge(
    "idempotency_in_doubt_oldest_seconds", "How long the oldest doubt has lasted"
)
DATABASE_UP = Gauge("idempotency_database_up", "1 if the database answered at this scrape")
RELOAD_OK = Gauge(
    "idempotency_config_last_reload_successful", "0 while the file on disk is refused"
)
REQUEST_DURATION = _histogram("request", "From a guarded request's head to its response", "route")
UPSTREAM_DURATION = _histogram("upstream", "The backend's time for a guarded request", "route")
DATABASE_DURATION = _histogram("database", "One statement, which may serve many requests")

_OF_MAIN_PROCESS = (IN_DOUBT, IN_DOUBT_OLDEST, DATABASE_UP, RELOAD_OK, RELOADS, WORKER_RESTARTS)
_OF_EVERY_PROCESS = {
    family.name for each in (LOG_DROPPED, DOUBTS_OPENED) for family in each.describe()
}

# These series start at 0, so that Prometheus sees their first increase.
SHED_REASONS = (
    "connections",
    "streams",
    "in_flight",
    "buffered",
    "share",
    "parsing",
    "database",
    "caller_left",
)
for _reason in SHED_REASONS:
    SHED.labels(_reason)
for _result in ("ok", "failed"):
    JWKS_FETCHES.labels(_result)


# labels() takes a lock and checks its arguments, which is too slow to do for each request.
requests = cache(REQUESTS.labels)
shed = cache(SHED.labels)
request_duration = cache(REQUEST_DURATION.labels)
upstream_duration = cache(UPSTREAM_DURATION.labels)


def announce(route: str, *, is_shadow: bool) -> None:
    """Starts the rare outcomes at 0, since Prometheus misses a counter's first step otherwise."""
    for outcome in ("replayed", "in_progress", "outcome_unknown", "key_reused", "caller_changed"):
        (SHADOW if is_shadow else REQUESTS).labels(route, outcome)
    if not is_shadow:
        DOUBTS_OPENED.labels(route)


def summed(parts: Iterable[Metric]) -> list[Metric]:
    """One family for each name, in which like samples are added up."""
    totals: dict[str, Metric] = {}
    places: dict[object, int] = {}
    for part in parts:
        total = totals.setdefault(part.name, Metric(part.name, part.documentation, part.type))
        for sample in part.samples:
            series = (sample.name, *sorted(sample.labels.items()))
            at = places.setdefault(series, len(total.samples))
            if at == len(total.samples):
                total.samples.append(sample)
            else:
                total.samples[at] = sample._replace(value=sample.value + total.samples[at].value)
    return list(totals.values())


class _AllProcesses(Collector):
    def __init__(self) -> None:
        self.of_workers: Callable[[], Iterable[Metric]] = tuple

    def collect(self) -> Iterable[Metric]:
        own = {family.name for metric in _OF_MAIN_PROCESS for family in metric.describe()}
        families = {family.name: family for family in REGISTRY.collect()}
        for family in self.of_workers():
            if family.name in _OF_EVERY_PROCESS:
                [families[family.name]] = summed([families[family.name], family])
            elif family.name not in own:
                families[family.name] = family
        return families.values()


_ALL_PROCESSES = _AllProcesses()


def include_workers(collect: Callable[[], Iterable[Metric]]) -> None:
    _ALL_PROCESSES.of_workers = collect


def families() -> Iterable[Metric]:
    """Of all this proxy's processes. With many routes it is slow: call it in a thread."""
    return _ALL_PROCESSES.collect()


def exposition() -> bytes:
    """`families` as Prometheus reads them."""
    return generate_latest(_ALL_PROCESSES)


class WorkerFiles:
    """The files in which worker processes keep their metrics, as the main process reads them.

    They are in a temporary folder, which a cleaner may remove at any time. A worker goes on
    writing to a deleted file, so each file is held open here, and is copied back when it is needed.
    All methods touch the disk, so call them in a thread.
    """

    def __init__(self) -> None:
        self._folder = _new_folder()
        self._live: dict[str, int] = {}  # descriptors, by name
        self._ended: list[Metric] = []  # the sum of dead workers' counts, which must never fall
        self._lock = threading.Lock()

    def environment(self) -> dict[str, str]:
        """For a new worker."""
        with self._lock:
            return {**os.environ, WORKERS_FOLDER_VARIABLE: str(self._mended_folder())}

    def hold(self, pid: int) -> bool:
        """Opens a worker's files once it has started. False if they are already deleted."""
        with self._lock:
            paths = list(self._folder.glob(f"*_{pid}.db"))
            with suppress(FileNotFoundError):
                for path in paths:
                    self._live[path.name] = os.open(path, os.O_RDONLY)
                return bool(paths)
            return False

    def retire(self, pid: int) -> None:
        with self._lock:
            for name in fnmatch.filter(self._live, f"gauge*_{pid}.db"):
                os.close(self._live.pop(name))
            counts = fnmatch.filter(self._live, f"*_{pid}.db")
            self._ended = summed([*self._ended, *self._read(counts)])  # if it fails, they stay held
            for name in counts:
                os.close(self._live.pop(name))
            for path in self._folder.glob(f"*_{pid}.db"):
                path.unlink(missing_ok=True)

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return summed([*self._ended, *self._read(list(self._live))])

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, names: list[str]) -> list[Metric]:
        folder = self._mended_folder()
        for name in names:
            descriptor = self._live[name]
            if not (os.fstat(descriptor).st_nlink and (folder / name).exists()):
                (folder / name).unlink(missing_ok=True)
                (folder / name).write_bytes(_content(descriptor))
        paths = [str(folder / name) for name in names]
        return list(MultiProcessCollector.merge(paths))  # type: ignore[no-untyped-call]

    def _mended_folder(self) -> Path:
        """A lost folder gets a new name, because another account may have taken the old one."""
        if not self._folder.exists() or self._folder.lstat().st_uid != os.geteuid():
            self._folder = _new_folder()
        return self._folder


def _new_folder() -> Path:
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="idempotency-metrics-"))


def _content(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
