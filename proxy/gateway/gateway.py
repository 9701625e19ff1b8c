"""Routes each request, takes it down its path, and sends and reports the reply."""

import json
import time

from proxy.config import Settings
from proxy.engine.capacity import Capacity, Reservation
from proxy.engine.guard import Guard
from proxy.engine.request import Reply
from proxy.engine.shadow import ShadowObserver
from proxy.errors import Problem, Unavailable
from proxy.gateway.credentials import Unauthorized
from proxy.gateway.errors import error_response, own_response
from proxy.gateway.forwarder import HttpForwarder, stream_rest
from proxy.gateway.intake import Intake
from proxy.gateway.passthrough import Passthrough
from proxy.gateway.shadow import Shadow
from proxy.http.client import Client
from proxy.http.request import IncomingRequest
from proxy.messages import Response, ascii_path
from proxy.rules.identity import NotGuarded
from proxy.rules.route_tables import Route
from proxy.rules.rule import Rule
from proxy.rules.sections import preflight
from proxy.rules.selectors import Sources
from proxy.store.route_tables import RouteTables
from proxy.telemetry import metrics
from proxy.telemetry.logs import log
from proxy.telemetry.traces import NO_TRACE, Trace, Tracer

_WRITES = frozenset({"POST", "PUT", "PATCH", "DELETE"})
_REFUSALS = (Problem, Unauthorized, Unavailable)


class Gateway:
    def __init__(
        self,
        settings: Settings,
        route_tables: RouteTables,
        intake: Intake,
        guard: Guard,
        observer: ShadowObserver,
        backend: Client,
        tracer: Tracer,
    ) -> None:
        self._route_tables, self._intake, self._guard = route_tables, intake, guard
        self._backend, self._tracer = backend, tracer
        self._limits = limits = settings.limits
        self._passthrough = Passthrough(backend, limits.read_timeout)
        self.shadow = Shadow(intake, observer, self._passthrough, limits.response_body)
        # Shadow mode has a capacity of its own, so that a trial never crowds out a real route.
        self._capacity = {
            mode: Capacity(limits.in_flight, limits.buffered) for mode in ("enforce", "shadow")
        }

    async def handle(self, incoming: IncomingRequest) -> None:
        routing, method = self._route_tables.routing, incoming.method
        is_read = method == "GET" or method == "OPTIONS"
        if is_read and (route := routing.lookup_route(incoming.path)):
            if method == "GET":
                return await self._look_up(incoming, route)
            if route.rule.cors and "Access-Control-Request-Method" in incoming.headers:
                return await _send_preflight(incoming, route.rule)

        route = routing.route(method, incoming.path)
        rule = route.rule if route else None
        try:
            if route and await self._handle_if_guarded(incoming, route):
                return None
            if rule and rule.is_fallback:  # `unmatched` is only for requests that have a key.
                rule = None
            incoming.check()
            if method in _WRITES:
                metrics.UNGUARDED_WRITES.inc()
            await self._passthrough.relay(incoming, rule.name if rule else "none")
        except Problem as problem:
            metrics.requests(rule.name if rule else "none", problem.code).inc()
            await _send_own(incoming, rule, error_response(problem, None, _is_browser(incoming)))

    async def _handle_if_guarded(self, incoming: IncomingRequest, route: Route) -> bool:
        """False if it is to stream through after all, as when it needs no key and has none."""
        rule, head = route.rule, Sources(incoming.headers, incoming.query, route.path_values)
        if rule.mode == "off" or not (rule.required or route.may_have_key(head)):
            return False
        reservation = Reservation(self._capacity[rule.mode], rule, head)
        try:
            if rule.mode == "shadow":
                await self.shadow.relay(incoming, route, reservation)
                return True

            began_at, key = time.monotonic(), None
            trace = self._tracer.begin(incoming.method, rule.name, incoming.headers)
            try:
                incoming.check()
                request = await self._intake.read(incoming, rule, reservation)
                keys = await self._intake.find_keys(route, request, reservation)
                key = keys.found[0].key.text
                guarded = await self._intake.identify(incoming, request, keys, reservation, trace)
                limit = self._limits.response_body
                forwarder = HttpForwarder(incoming, guarded, self._backend, limit)
                reply = await self._guard.handle(guarded, forwarder)
            except NotGuarded:
                trace.end("passthrough", None)
                return False
            except _REFUSALS as error:
                if isinstance(error, Unavailable) and rule.on_outage == "forward":
                    log.warning("forwarded unguarded in an outage", route=rule.name, key=key)
                    trace.end("passthrough", None)
                    return False
                reply = _refusal(error)
            await _send(incoming, rule, reply, key, trace, began_at)
            return True
        finally:
            reservation.release()

    async def _look_up(self, incoming: IncomingRequest, route: Route) -> None:
        """Tells a caller the state of its key, and never shows a stored response."""
        rule, head = route.rule, Sources(incoming.headers, incoming.query, route.path_values)
        reservation = Reservation(self._capacity[rule.mode], rule, head)
        began_at, key = time.monotonic(), None
        try:
            incoming.check()
            reservation.reserve_slot()
            identity = await self._intake.identify_lookup(incoming, route, head)
            key = identity.key.text
            record = await self._guard.look_up(rule, identity)
            body = json.dumps({"state": record.state.public, "status": record.status}).encode()
            headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
            reply = Reply("looked_up", record.attempt, own_response(200, headers, body))
        except _REFUSALS as error:
            reply = _refusal(error)
        finally:
            reservation.release()
        await _send(incoming, rule, reply, key, NO_TRACE, began_at)


def _refusal(error: Problem | Unauthorized | Unavailable) -> Reply:
    if isinstance(error, Unauthorized):
        return Reply("unauthorized", None, error.response)
    problem = error if isinstance(error, Problem) else Problem("database_unavailable")
    return Reply(problem.code, None, problem=problem)


async def _send(
    incoming: IncomingRequest,
    rule: Rule,
    reply: Reply,
    key: str | None,
    trace: Trace,
    began_at: float,
) -> None:
    """Sends the reply to a guarded request, and reports it in the metrics, trace and log."""
    outcome, attempt, response, problem = reply
    if response is None:
        response = error_response(problem or Problem(outcome), rule, _is_browser(incoming))
    duration_s = time.monotonic() - began_at
    metrics.requests(rule.name, outcome).inc()
    metrics.request_duration(rule.name).observe(duration_s)
    trace.end(outcome, response.status)
    log.info(
        "request",
        route=rule.name,
        method=incoming.method,
        path=ascii_path(incoming.path),
        key=key,
        outcome=outcome,
        status=response.status,
        duration_ms=int(duration_s * 10_000) / 10,
        attempt=attempt,
    )
    if response.rest is not None:
        await stream_rest(incoming, response, rule.deadline)
    else:
        # The backend's response to this very request has CORS headers of its own.
        await _send_own(incoming, None if outcome == "forwarded" else rule, response)


def _is_browser(incoming: IncomingRequest) -> bool:
    """Whether a person will see the response. Some SDKs accept text/html too, but none this."""
    return "application/xhtml+xml" in incoming.headers.get("Accept", "")


async def _send_own(incoming: IncomingRequest, rule: Rule | None, response: Response) -> None:
    if rule and rule.cors:
        response = rule.cors.applied(response, incoming.headers.get("Origin"))
    incoming.respond(response)
    await incoming.connection.drain()


async def _send_preflight(incoming: IncomingRequest, rule: Rule) -> None:
    asked = ", ".join(incoming.headers.getall("Access-Control-Request-Headers", ()))
    allowed = preflight(b"GET", asked.encode(errors="surrogateescape"))
    await _send_own(incoming, rule, own_response(allowed.status, allowed.headers, b""))
