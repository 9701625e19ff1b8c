"""Routes each request, and takes it down its path."""

import json
from collections.abc import Awaitable

from proxy.config import Settings
from proxy.engine.capacity import Capacity, Reservation
from proxy.engine.guard import Guard
from proxy.engine.request import Reply
from proxy.engine.shadow import ShadowObserver
from proxy.errors import Problem, Unavailable
from proxy.gateway.credentials import Unauthorized
from proxy.gateway.errors import error_response, flood_response, wants_page
from proxy.gateway.forwarder import HttpForwarder, respond_with_cors
from proxy.gateway.intake import Intake
from proxy.gateway.passthrough import Passthrough
from proxy.gateway.shadow import Shadow
from proxy.http.client import Client
from proxy.http.internals import rfc822_formatted_time
from proxy.http.request import IncomingRequest
from proxy.messages import Response
from proxy.rules.identity import NotGuarded
from proxy.rules.route_tables import Route
from proxy.rules.rule import Rule
from proxy.rules.sections import preflight
from proxy.rules.selectors import Sources
from proxy.store.route_tables import RouteTables
from proxy.telemetry import metrics
from proxy.telemetry.logs import log
from proxy.telemetry.traces import NO_TRACE, Tracer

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
        limits = settings.limits
        self._max_response_bytes = limits.response_body
        self._passthrough = Passthrough(backend, limits.read_timeout)
        self.shadow = Shadow(intake, observer, self._passthrough, limits.response_body)
        # Shadow mode has a capacity of its own, so that a trial never crowds out a real route.
        self._capacity = {
            mode: Capacity(limits.in_flight, limits.buffered) for mode in ("enforce", "shadow")
        }
        self.buffered = self._capacity["enforce"].bytes

    def handle(self, incoming: IncomingRequest) -> Awaitable[None] | None:
        """Returns the rest of the work, or None if the request has been shed.

        This is not a coroutine. So shedding needs no task, and each request takes its slot before
        the next one is checked.
        """
        routing, method = self._route_tables.routing, incoming.method
        corrections = self._route_tables.corrections
        is_read = method == "GET" or method == "OPTIONS"
        if is_read and (route := routing.lookup_route(incoming.path)):
            if method == "GET":
                return self._look_up(incoming, route, corrections)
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
        if reason := self._intake.admit(incoming, rule, reservation):
            respond_with_cors(incoming, rule, flood_response(reason, rule, wants_page(incoming)))
            return None
        return self._enforce(incoming, route, reservation, corrections)

    async def _enforce(
        self, incoming: IncomingRequest, route: Route, reservation: Reservation, corrections: int
    ) -> None:
        rule, intake, guarded = route.rule, self._intake, None
        trace = self._tracer.begin(incoming.method, rule.name, incoming.headers)
        forwarder = HttpForwarder(
            incoming, rule, reservation, trace, self._backend, self._max_response_bytes
        )
        try:
            request = await intake.read(incoming, rule, reservation)
            keys = await intake.find_keys(route, request, reservation)
            forwarder.key = keys.found[0].key.text
            guarded = await intake.identify(incoming, request, keys, reservation, trace)
            return await self._guard.handle(guarded, forwarder, corrections)
        except NotGuarded:
            pass
        except _REFUSALS as error:
            may_forward = isinstance(error, Unavailable) and rule.on_outage == "forward"
            is_key_taken = forwarder.has_replied or (guarded is not None and guarded.has_met_record)
            if is_key_taken or not may_forward:
                return forwarder.reply(_refusal(error, incoming, rule))
            log.warning("forwarded unguarded in an outage", route=rule.name, key=forwarder.key)
        finally:
            reservation.release()
        trace.end("passthrough", None)
        return await self._pass_through(incoming, rule)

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
            incoming.check(self._backend)
            if incoming.method in _WRITES:
                metrics.UNGUARDED_WRITES.inc()
            await self._passthrough.relay(incoming, rule.name if rule else "none")
        except Problem as problem:
            await _refuse_unguarded(incoming, rule, problem)

    async def _look_up(self, incoming: IncomingRequest, route: Route, corrections: int) -> None:
        """Tells a caller the state of its key, and never shows a stored response."""
        rule, head = route.rule, Sources(incoming.headers, incoming.query, route.path_values)
        reservation = Reservation(self._capacity[rule.mode], rule, head)
        forwarder = HttpForwarder(incoming, rule, reservation, NO_TRACE, self._backend, 0)
        try:
            incoming.check()
            reservation.reserve_slot()
            identity = await self._intake.identify_lookup(incoming, route, head)
            forwarder.key = identity.key.text
            record = await self._guard.look_up(rule, identity, corrections)
            body = json.dumps({"state": record.state.public, "status": record.status}).encode()
            headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
            response = _dated(Response(200, headers, body))
            forwarder.reply(Reply("looked_up", record.attempt, response))
        except _REFUSALS as error:
            forwarder.reply(_refusal(error, incoming, rule))
        finally:
            reservation.release()


def _refusal(
    error: Problem | Unauthorized | Unavailable, incoming: IncomingRequest, rule: Rule
) -> Reply:
    if isinstance(error, Unauthorized):
        return Reply("unauthorized", None, error.response)
    problem = error if isinstance(error, Problem) else Problem("database_unavailable")
    return Reply(problem.code, None, error_response(problem, rule, wants_page(incoming)))


def _dated(response: Response) -> Response:
    response.headers.append((b"Date", rfc822_formatted_time().encode()))
    return response


async def _refuse_unguarded(incoming: IncomingRequest, rule: Rule | None, problem: Problem) -> None:
    metrics.requests(rule.name if rule else "none", problem.code).inc()
    respond_with_cors(incoming, rule, error_response(problem, None, wants_page(incoming)))
    await incoming.connection.drain()


async def _send_preflight(incoming: IncomingRequest, rule: Rule) -> None:
    asked = ", ".join(incoming.headers.getall("Access-Control-Request-Headers", ()))
    respond_with_cors(
        incoming, rule, _dated(preflight(b"GET", asked.encode(errors="surrogateescape")))
    )
    await incoming.connection.drain()
