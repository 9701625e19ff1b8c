"""Routes each request, takes it down its path, and sends and reports the reply."""

import json
import time
from collections.abc import Awaitable

from proxy.config import Settings
from proxy.engine.capacity import Capacity, Reservation
from proxy.engine.guard import Guard
from proxy.engine.request import Reply
from proxy.engine.shadow import ShadowObserver
from proxy.errors import Overloaded, Problem, Unavailable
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
        self.buffered = self._capacity["enforce"].bytes

    def handle(self, incoming: IncomingRequest) -> Awaitable[None] | None:
        """Returns the rest of the work, or None if the request has been shed.

        This is no coroutine, so that a flood costs no tasks, and so that each request is counted
        before the next one of the same turn of the loop is judged.
        """
        routing, method = self._route_tables.routing, incoming.method
        is_read = method == "GET" or method == "OPTIONS"
        if is_read and (route := routing.lookup_route(incoming.path)):
            if method == "GET":
                return self._look_up(incoming, route)
            if route.rule.cors and "Access-Control-Request-Method" in incoming.headers:
                return _send_preflight(incoming, route.rule)

        if (route := routing.route(method, incoming.path)) is None:
            return self._pass_through(incoming, None)
        rule, head = route.rule, Sources(incoming.headers, incoming.query, route.path_values)
        if rule.mode == "off" or not (rule.required or route.may_have_key(head)):
            return self._pass_through(incoming, rule)
        reservation = Reservation(self._capacity[rule.mode], rule, head)
        if rule.mode == "shadow":
            return self._shadow(incoming, route, reservation)
        if incoming.needs_no_waiting and (reason := reservation.admit()):
            metrics.requests(rule.name, "overloaded").inc()
            response = error_response(Overloaded(reason), rule, _is_browser(incoming))
            incoming.respond(_with_cors(incoming, rule, response))
            return None
        return self._enforce(incoming, route, reservation)

    async def _enforce(
        self, incoming: IncomingRequest, route: Route, reservation: Reservation
    ) -> None:
        rule, began_at, key, guarded = route.rule, time.monotonic(), None, None
        try:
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
                reply = None
            except _REFUSALS as error:
                reply = _refusal(error)
                is_outage = isinstance(error, Unavailable)
                is_duplicate = guarded is not None and guarded.has_met_record
                if is_outage and rule.on_outage == "forward" and not is_duplicate:
                    log.warning("forwarded unguarded in an outage", route=rule.name, key=key)
                    reply = None
            if reply:
                await _send(incoming, rule, reply, key, trace, began_at)
                return
        finally:
            reservation.release()
        trace.end("passthrough", None)
        await self._pass_through(incoming, rule)

    async def _shadow(
        self, incoming: IncomingRequest, route: Route, reservation: Reservation
    ) -> None:
        try:
            await self.shadow.relay(incoming, route, reservation)
        except Problem as problem:
            await _refuse_unguarded(incoming, route.rule, problem)
        finally:
            reservation.release()

    async def _pass_through(self, incoming: IncomingRequest, rule: Rule | None) -> None:
        if rule and rule.is_fallback:  # `unmatched` is only for requests that have a key.
            rule = None
        try:
            incoming.check()
            if incoming.method in _WRITES:
                metrics.UNGUARDED_WRITES.inc()
            await self._passthrough.relay(incoming, rule.name if rule else "none")
        except Problem as problem:
            await _refuse_unguarded(incoming, rule, problem)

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
    # The traceback would make a cycle with the frame that holds this reply and the request's body.
    return Reply(problem.code, None, problem=problem.with_traceback(None))


async def _send(
    incoming: IncomingRequest,
    rule: Rule,
    reply: Reply,
    key: str | None,
    trace: Trace,
    began_at: float,
) -> None:
    """Sends the reply to a guarded request, and reports it in the metrics, trace and log."""
    outcome, attempt, response = reply.outcome, reply.attempt, reply.response
    if response is None:
        response = error_response(reply.problem or Problem(outcome), rule, _is_browser(incoming))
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
    """Whether a person will see the response. Some SDKs accept HTML, but none XHTML."""
    return "application/xhtml+xml" in incoming.headers.get("Accept", "")


def _with_cors(incoming: IncomingRequest, rule: Rule | None, response: Response) -> Response:
    if rule and rule.cors:
        return rule.cors.applied(response, incoming.headers.get("Origin"))
    return response


async def _send_own(incoming: IncomingRequest, rule: Rule | None, response: Response) -> None:
    incoming.respond(_with_cors(incoming, rule, response))
    await incoming.connection.drain()


async def _refuse_unguarded(incoming: IncomingRequest, rule: Rule | None, problem: Problem) -> None:
    metrics.requests(rule.name if rule else "none", problem.code).inc()
    await _send_own(incoming, rule, error_response(problem, None, _is_browser(incoming)))


async def _send_preflight(incoming: IncomingRequest, rule: Rule) -> None:
    asked = ", ".join(incoming.headers.getall("Access-Control-Request-Headers", ()))
    allowed = preflight(b"GET", asked.encode(errors="surrogateescape"))
    await _send_own(incoming, rule, own_response(allowed.status, allowed.headers, b""))
