"""Traces reach an OTLP collector, and no secret reaches them, the log, a metric or the database."""

import asyncio

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from proxy.telemetry import tracers
from tests.rig import Backend, answer, reset, sql
from tests.rig.production import new_key

TRACE, CALLERS_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE}-{CALLERS_SPAN}-01", "tracestate": "shop=1"}


@pytest.fixture
async def collector():
    async with Backend() as collector:
        collector.default = answer(200)
        yield collector


def spans_in(collector):
    return [
        span
        for export in collector.ledger
        for resource in ExportTraceServiceRequest.FromString(export.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


async def test_a_callers_trace_runs_through_to_the_backend(start, backend, collector):
    proxy = await start(env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
    await proxy.pay("key", headers=CONTEXT)
    assert (await proxy.pay("key", headers={"traceparent": "malformed"})).replayed
    assert await proxy.stop() == 0  # which sends what is left

    spans = spans_in(collector)
    first = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    root = first.pop("POST payments")
    assert root.parent_span_id.hex() == CALLERS_SPAN
    steps = sorted(first.values(), key=lambda span: span.start_time_unix_nano)
    assert [step.name for step in steps] == ["claim", "forward", "record"]
    assert {step.parent_span_id for step in steps} == {root.span_id}
    [sent] = backend.ledger
    assert sent.header("traceparent") == f"00-{TRACE}-{first['forward'].span_id.hex()}-01"
    assert sent.header("tracestate") == "shop=1"

    replay = {span.name: span for span in spans if span.trace_id.hex() != TRACE}
    assert set(replay) == {"POST payments", "claim"}
    attributes = {each.key: each.value.string_value for each in replay["POST payments"].attributes}
    assert attributes["idempotency.outcome"] == "replayed"


async def test_when_off_it_is_not_even_imported(start, backend):
    proxy = await start(env={"PYTHONVERBOSE": "1", "OTEL_EXPORTER_OTLP_ENDPOINT": ""})
    await proxy.pay("key", headers=CONTEXT)
    assert backend.ledger[0].header("traceparent") == CONTEXT["traceparent"]
    assert "import 'asyncpg'" in proxy.log
    assert "import 'opentelemetry" not in proxy.log


async def test_no_secret_is_kept_or_reported(start, backend, collector, database_url):
    key = new_key()
    proxy = await start(
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url},
        encryption={"keys": [key]},
        log={"level": "debug"},
        defaults={
            "authorize": {"path": "/whoami"},
            "scope": ["auth:X-Account-Id", "header:Authorization", "cookie:session"],
            "namespace": "query:token",
            "remember": {"order": "body:reference"},
        },
        routes=[{"path": "/payments"}, {"path": "/trial", "mode": "shadow"}],
    )
    backend.on("/whoami", answer(200, b"SECRET", {"X-Account-Id": "SECRET"}))
    backend.default = answer(201, {"card": "SECRET"}, {"X-Receipt": "SECRET"})
    headers = {"Cookie": "session=SECRET", "Content-Type": "application/json"}

    async def pay(key, body=b'{"reference": "SECRET"}', path="/payments", **more):
        target = f"{path}?token=SECRET"
        reply = await proxy.pay(key, body, path=target, caller="SECRET", headers=headers | more)
        return reply.code or reply.status

    backend.script(reset)
    assert await pay("visible-doubt") == "upstream_failed"
    assert await pay("visible-key") == await pay("visible-key") == 201
    assert await pay("visible-key", b'{"reference": "SECRET-2"}') == "key_reused"
    assert await pay("broken", b'{"reference": "SECRET') == "request_invalid"
    assert await pay(None) == "key_missing"
    assert await pay("trial", path="/trial") == await pay("other", path="/unguarded") == 201
    assert await pay("large", Cookie="SECRET" * 12_000) in (400, 431, "request_invalid")
    metrics = (await proxy.api("GET", "/metrics")).body.decode()
    assert await proxy.stop() == 0

    tables = "SELECT tablename FROM pg_tables WHERE tablename LIKE 'idempotency%'"
    rows = [
        await sql(database_url, f"SELECT t::text FROM {table} t")
        for (table,) in await sql(database_url, tables)
    ]
    database = "".join(text for table in rows for (text,) in table)
    traces = b"".join(export.body for export in collector.ledger).decode("latin-1")
    for text, proof in (
        (database, "visible-doubt"),
        (proxy.log, "visible-key"),
        (metrics, "key_reused"),
        (traces, "key_reused"),
    ):
        assert proof in text
        for secret in ("SECRET", b"SECRET".hex(), key):
            assert secret not in text


@pytest.mark.parametrize(
    "name, value, is_wanted",
    [
        ("OTEL_SDK_DISABLED", "true\n", False),
        ("OTEL_SDK_DISABLED", " TRUE", False),
        ("OTEL_SDK_DISABLED", "yes", True),
        ("OTEL_TRACES_EXPORTER", "None\n", False),
        ("OTEL_TRACES_EXPORTER", "zipkin", False),
        ("OTEL_TRACES_EXPORTER", "console, otlp", True),
        ("OTEL_TRACES_EXPORTER", "", True),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", " \n", False),
    ],
)
def test_variables_are_read_as_specified(monkeypatch, name, value, is_wanted):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv(name, value)
    assert tracers.is_wanted() is is_wanted


@pytest.mark.parametrize(
    "name, value",
    [
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "best"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_PROPAGATORS", "none"),
    ],
)
async def test_no_variable_stops_the_start_or_a_step(monkeypatch, collector, name, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url + "\n")
    monkeypatch.setenv(name, value)
    tracer = tracers.start()
    trace = tracer.begin("POST", "payments", CONTEXT)

    async def step():
        return trace.traceparent

    traceparent = await trace.span("forward", step())
    assert traceparent is None or (name != "OTEL_PROPAGATORS" and TRACE.encode() in traceparent)
    await asyncio.to_thread(tracer.close)
    assert {export.path for export in collector.ledger} <= {"/v1/traces"}


@pytest.mark.parametrize("failing", ["Tracer.start_span", "Span.set_attribute", "Span.end"])
async def test_a_failing_sdk_fails_no_step_and_hides_no_error(monkeypatch, collector, failing):
    def fail(*_, **__):
        raise RuntimeError

    async def step():
        raise KeyError

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    tracer = tracers.start()
    begun = tracer.begin("POST", "payments", CONTEXT)
    monkeypatch.setattr(f"opentelemetry.sdk.trace.{failing}", fail)
    for trace in (begun, tracer.begin("POST", "payments", CONTEXT)):
        with pytest.raises(KeyError):
            await trace.span("forward", step())
        trace.end("forwarded", 201)
    await asyncio.to_thread(tracer.close)
