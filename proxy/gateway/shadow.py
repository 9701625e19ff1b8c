"""`mode: shadow`: every request streams through untouched, and the engine gets a copy."""

import asyncio

from proxy.engine.capacity import Reservation
from proxy.engine.shadow import Seen, ShadowObserver, Sighting
from proxy.errors import NotSent, Overloaded, Problem, ResponseLost
from proxy.gateway.credentials import Unauthorized
from proxy.gateway.intake import Intake
from proxy.gateway.passthrough import Passthrough
from proxy.http.client import Exchange
from proxy.http.client_connection import Head
from proxy.http.request import IncomingRequest
from proxy.messages import Request, Response
from proxy.rules.identity import NotGuarded
from proxy.rules.route_tables import Route
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log
from proxy.telemetry.traces import NO_TRACE


class _Copy:
    """The answer to a shadowed request, kept as it streams by."""

    def __init__(self, reservation: Reservation, max_bytes: int, deadline_s: float) -> None:
        self._ticket, self._max_bytes, self._deadline_s = reservation, max_bytes, deadline_s
        self._loop = asyncio.get_running_loop()
        self.sighting: Sighting = self._loop.create_future()
        self._body = bytearray()

    def on_caller_lost(self, exchange: Exchange) -> None:
        """A lost answer is what callers retry after, so this one is still worth having."""
        if self.sighting.done():
            exchange.close()
            return
        timer = self._loop.call_later(self._deadline_s, exchange.close)
        self.sighting.add_done_callback(lambda _: timer.cancel())
        self.sighting.add_done_callback(lambda _: exchange.close())

    def on_piece(self, head: Head, data: bytes) -> None:
        if self.sighting.done():
            return
        is_kept = self._keep(data)
        if not is_kept or head.body.at_eof():
            self.end(Seen(Response(head.status, head.headers, bytes(self._body)), is_kept))

    def end(self, seen: Seen | NotSent | ResponseLost) -> None:
        if not self.sighting.done():
            self.sighting.set_result(seen)

    def _keep(self, data: bytes) -> bool:
        if len(self._body) + len(data) > self._max_bytes:
            return False
        try:
            self._ticket.take_bytes(len(data))
        except Overloaded:
            return False
        self._body += data
        return True


class Shadow:
    def __init__(
        self,
        intake: Intake,
        observer: ShadowObserver,
        passthrough: Passthrough,
        max_answer_bytes: int,
    ) -> None:
        self._intake, self._observer, self._passthrough = intake, observer, passthrough
        self._max_answer_bytes = max_answer_bytes
        self.observations: set[asyncio.Task[None]] = set()

    async def relay(
        self, caller: IncomingRequest, found: Route, reservation: Reservation, *, is_open: bool
    ) -> None:
        rule = found.rule
        caller.check()
        try:
            request = await self._intake.read(caller, found, reservation)
        except Problem as problem:
            if problem.code == "request_invalid":
                raise
            await self._passthrough.relay(caller, rule.name)  # past a limit
            return
        copy = _Copy(reservation, self._max_answer_bytes, rule.policy.deadline_s)
        reservation.retain()
        observation = asyncio.create_task(
            self._observe(caller, found, request, reservation, copy.sighting if is_open else None)
        )
        self.observations.add(observation)
        observation.add_done_callback(self.observations.remove)
        try:
            await self._passthrough.relay(caller, rule.name, copy)
        except Problem as problem:
            if problem.code in ("upstream_unreachable", "overloaded"):
                copy.end(NotSent())
            raise
        finally:
            copy.end(ResponseLost())

    async def _observe(
        self,
        caller: IncomingRequest,
        route: Route,
        request: Request,
        reservation: Reservation,
        sighting: Sighting | None,
    ) -> None:
        rule, keyed = route.rule, None

        def count(outcome: str) -> None:
            metrics.SHADOW.labels(rule.name, outcome).inc()
            log.info("shadow", route=rule.name, key=keyed and keyed.key.text, outcome=outcome)

        try:
            if (keyed := await self._intake.find_key(route, request, reservation)) is None:
                raise NotGuarded
            call = await self._intake.identify(caller, keyed, reservation, NO_TRACE)
            if sighting is None:
                raise Problem("database_unavailable")
            await self._observer.observe(call, sighting, count)
        except Problem as problem:
            count(problem.code)
        except NotGuarded:
            count("passthrough")
        except Unauthorized:
            count("unauthorized")
        except Exception as error:
            log.error("shadow mode failed unexpectedly", error=describe(error))
        finally:
            reservation.release()
