"""Sends each request down its path: guarded, shadowed, looked up or straight through."""

import time

from proxy.config import Settings
from proxy.engine.capacity import Capacity, Reservation
from proxy.errors import Problem
from proxy.gateway import responses
from proxy.gateway.credentials import Credentials
from proxy.gateway.engine import Engine
from proxy.gateway.forwarder import HttpForwarder
from proxy.gateway.intake import Intake, may_have_key
from proxy.gateway.lookup import Lookup, lookup_asked
from proxy.gateway.passthrough import Passthrough
from proxy.gateway.shadow import Shadow
from proxy.http.client import Client
from proxy.http.request import IncomingRequest
from proxy.messages import Fetch
from proxy.rules.identity import NotGuarded
from proxy.rules.route_tables import Route
from proxy.rules.selectors import Sources
from proxy.telemetry import metrics
from proxy.telemetry.traces import Tracer

_WRITES = frozenset({"POST", "PUT", "PATCH", "DELETE"})


class Gateway:
    def __init__(
        self, settings: Settings, engine: Engine, backend: Client, fetch: Fetch, tracer: Tracer
    ) -> None:
        self._engine, self._backend, self._tracer = engine, backend, tracer
        self._limits = limits = settings.limits
        # Apart, so that a trial can never crowd out a route that is enforced.
        self._rooms = {
            mode: Capacity(limits.in_flight, limits.buffered) for mode in ("enforce", "shadow")
        }
        self._credentials = Credentials(backend, fetch)
        self._intake = Intake(engine.judge, self._credentials, backend, limits)
        self._passthrough = Passthrough(backend, limits.read_timeout)
        self._shadow = Shadow(
            self._intake, engine.observer, self._passthrough, limits.response_body
        )
        self._lookup = Lookup(self._intake, engine.guard)
        self.is_open = False  # until the schema and the rules have been checked
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self._credentials.apply(settings.rules)
        self._with_lookup = tuple(rule for rule in settings.rules if rule.lookup)

    @property
    def has_work_left(self) -> bool:
        """Work that goes on after its caller has been answered."""
        return bool(self._engine.attempts.open or self._shadow.observations)

    async def handle(self, caller: IncomingRequest) -> None:
        routing = self._engine.route_tables.routing
        if self._with_lookup and (asked := lookup_asked(self._with_lookup, caller)):
            head, route = (
                Sources(caller.headers, caller.query, asked.path_values),
                routing.lookup_route(asked),
            )
            its_reservation = Reservation(self._rooms[route.rule.mode], route.rule, head)
            await self._lookup.response(caller, route, head, its_reservation, is_open=self.is_open)
            return
        found = routing.route(caller.method, caller.path)
        try:
            if found and (reservation := self._ticket_if_guarded(caller, found)):
                try:
                    if found.rule.mode == "shadow":
                        await self._shadow.relay(caller, found, reservation, is_open=self.is_open)
                        return
                    if await self._enforce(caller, found, reservation):
                        return
                finally:
                    reservation.release()
            if found and found.rule.is_fallback:  # it is only for requests with a key
                found = None
            caller.check()
            if caller.method in _WRITES:
                metrics.UNGUARDED_WRITES.inc()
            await self._passthrough.relay(caller, found.rule.name if found else "none")
        except Problem as problem:
            rule = found.rule if found else None
            metrics.requests(rule.name if rule else "none", problem.code).inc()
            await responses.send_own(caller, rule, responses.refusal(problem))

    def _ticket_if_guarded(self, caller: IncomingRequest, found: Route) -> Reservation | None:
        rule, head = found.rule, Sources(caller.headers, caller.query, found.path_values)
        if rule.mode != "off" and (rule.required or may_have_key(found, head)):
            return Reservation(self._rooms[rule.mode], rule, head)
        return None

    async def _enforce(
        self, caller: IncomingRequest, found: Route, reservation: Reservation
    ) -> bool:
        """False if the request turns out to need no key and to have none."""
        rule, began_at, keyed = found.rule, time.monotonic(), None
        trace = self._tracer.begin(caller.method, rule.name, caller.headers)
        try:
            caller.check()
            request = await self._intake.read(caller, found, reservation)
            if (keyed := await self._intake.find_key(found, request, reservation)) is None:
                raise NotGuarded
            call = await self._intake.identify(caller, keyed, reservation, trace)
            if not self.is_open:
                raise Problem("database_unavailable")
            line = HttpForwarder(caller, call, self._backend, self._limits.response_body)
            reply = await self._engine.guard.response(call, line)
        except NotGuarded:
            trace.end("passthrough", None)
            return False
        except responses.REFUSALS as error:
            reply = responses.refused(error, rule)
        await responses.send(caller, rule, reply, keyed and keyed.key.text, trace, began_at)
        return True
