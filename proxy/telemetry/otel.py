"""Traces through OpenTelemetry's SDK, which reads its own OTEL_* variables.

Whatever the SDK raises costs a span, and never a payment.
"""

from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.telemetry.logs import describe, log
from proxy.telemetry.traces import NO_TRACE, Result, Trace, Tracer

_PROPAGATOR = TraceContextTextMapPropagator()


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn_once(describe(error))


@lru_cache(maxsize=64)
def _warn_once(error: str) -> None:
    log.warning("tracing failed; payments go on", error=error)


class OtelTracer(Tracer):
    def __init__(self, *, propagates: bool) -> None:
        self._propagates = propagates
        named = Resource.create({"service.name": "idempotency-proxy"})
        self._provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("idempotency-proxy")

    def begin(self, method: str, route: str, headers: Mapping[str, str]) -> Trace:
        with _harmless():
            # Not `tracestate`: the SDK logs a malformed one, and it is forwarded as it came anyway.
            sent = headers.get("traceparent", "") if self._propagates else ""
            parent = _PROPAGATOR.extract({"traceparent": sent})
            attributes = {"http.request.method": method, "http.route": route}
            root = self._tracer.start_span(
                f"{method} {route}", parent, trace.SpanKind.SERVER, attributes
            )
            return _OtelTrace(self._tracer, root, self._propagates)
        return NO_TRACE

    def close(self) -> None:
        with _harmless():
            self._provider.shutdown()


class _OtelTrace(Trace):
    def __init__(self, tracer: trace.Tracer, root: trace.Span, propagates: bool) -> None:
        self._tracer, self._root, self._propagates = tracer, root, propagates

    async def span(self, name: str, step: Awaitable[Result]) -> Result:
        span: trace.Span = trace.INVALID_SPAN
        carrier: dict[str, str] = {}
        with _harmless():
            span = self._tracer.start_span(
                name, trace.set_span_in_context(self._root), trace.SpanKind.CLIENT
            )
            if self._propagates:
                _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
        self.traceparent = carrier.get("traceparent", "").encode() or None
        try:
            return await step
        except Exception as error:
            with _harmless():
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            with _harmless():
                span.end()

    def end(self, outcome: str, status: int | None) -> None:
        with _harmless():
            self._root.set_attribute("idempotency.outcome", outcome)
            if status is not None:
                self._root.set_attribute("http.response.status_code", status)
                if status >= 500:
                    self._root.set_status(trace.StatusCode.ERROR)
            self._root.end()
