"""The tracer that the environment asks for. OpenTelemetry is imported only if it is used."""

import os
from importlib.util import find_spec

from proxy.errors import SetupError
from proxy.telemetry.logs import describe, log
from proxy.telemetry.traces import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_OTHER_EXPORTERS = {"none", "console", "logging", "zipkin", "jaeger", "otlp/stdout"}


def is_wanted() -> bool:
    """OpenTelemetry's own variables turn tracing on. An unknown value counts as none at all."""
    exporters = _words("OTEL_TRACES_EXPORTER")
    return (
        _words("OTEL_SDK_DISABLED") != {"true"}
        and ("otlp" in exporters or not exporters & _OTHER_EXPORTERS)
        and any(map(_words, _ENDPOINTS))
    )


def start() -> Tracer:
    if not is_wanted():
        return Tracer()
    if find_spec("opentelemetry") is None:
        raise SetupError(
            "An OTLP endpoint is set, but tracing is not installed. Install the project with its "
            "[tracing] extra, or set OTEL_SDK_DISABLED=true."
        )
    _tidy_variables()
    protocol = _words("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _words("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol - {"http/protobuf"}:
        log.warning("traces are sent as http/protobuf, whatever OTEL_EXPORTER_OTLP_PROTOCOL says")
    propagators = _words("OTEL_PROPAGATORS") or {"tracecontext"}
    try:
        from proxy.telemetry.otel import OtelTracer

        return OtelTracer(propagates="tracecontext" in propagators)
    except Exception as error:
        log.warning("tracing is off: check the OTEL_* variables", error=describe(error))
        return Tracer()


def _words(name: str) -> set[str]:
    return {word.strip() for word in os.environ.get(name, "").lower().split(",")} - {""}


def _tidy_variables() -> None:
    """A value from a mounted file ends in a newline, and an empty one stands for none."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        if value := os.environ.pop(name).strip():
            os.environ[name] = value
