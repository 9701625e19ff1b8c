"""`mode: shadow`: every request streams through untouched, and the engine gets a copy."""

import asyncio

from proxy.engine.capacity import Reservation
from proxy.engine.shadow import CopiedResponse, ForwardResult, ShadowObserver
from proxy.errors import NotSent, Overloaded, Problem, ResponseLost, Unavailable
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


class _ResponseCopy:
    """A copy of the response to a shadowed request, made as it streams by."""

    def __init__(self, reservation: Reservation, max_bytes: int, deadline_s: float) -> None:
        self._reservation, self._max_bytes, self._deadline_s = reservation, max_bytes, deadline_s
        self._loop = asyncio.get_running_loop()
        self.result: asyncio.Future[ForwardResult] = self._loop.create_future()
        self._body = bytearray()

    def on_caller_lost(self, exchange: Exchange) -> None:
        """Callers retry after a lost response, so this one is still worth storing."""
        if self.result.done():
            exchange.close()
            return
        timer = self._loop.call_later(self._deadline_s, exchange.close)
        self.result.add_done_callback(lambda _: timer.cancel())
        self.result.add_done_callback(lambda _: exchange.close())

    def on_piece(self, head: Head, data: bytes) -> None:
        if self.result.done():
            return
        is_kept = self._keep(data)
        if not is_kept or head.body.at_eof():
            self.end(
                CopiedResponse(Response(head.status, head.headers, bytes(self._body)), is_kept)
            )

    def end(self, result: ForwardResult) -> None:
        if not self.result.done():
            self.result.set_result(result)

    def _keep(self, data: bytes) -> bool:
        if len(self._body) + len(data) > self._max_bytes:
            return False
        try:
            self._reservation.reserve_bytes(len(data))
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
        max_response_bytes: int,
    ) -> None:
        self._intake, self._observer, self._passthrough = intake, observer, passthrough
        self._max_response_bytes = max_response_bytes
        self.observations: set[asyncio.Task[None]] = set()

    async def relay(
        self, incoming: IncomingRequest, route: Route, reservation: Reservation
    ) -> None:
        rule = route.rule
        try:
            request = await self._intake.read(incoming, rule, reservation)
        except Problem as problem:
            if problem.code == "request_invalid":
                raise
            # It is past a limit, and so is not observed.
            await self._passthrough.relay(incoming, rule.name)
            return
        copy = _ResponseCopy(reservation, self._max_response_bytes, rule.policy.deadline_s)
        reservation.users += 1
        observation = asyncio.create_task(
            self._observe(incoming, route, request, reservation, copy.result)
        )
        self.observations.add(observation)
        observation.add_done_callback(self.observations.remove)
        try:
            await self._passthrough.relay(incoming, rule.name, copy)
        except Problem as problem:
            if problem.code in ("upstream_unreachable", "overloaded"):
                copy.end(NotSent())
            raise
        finally:
            copy.end(ResponseLost())

    async def _observe(
        self,
        incoming: IncomingRequest,
        route: Route,
        request: Request,
        reservation: Reservation,
        result: asyncio.Future[ForwardResult],
    ) -> None:
        rule, key = route.rule, None

        def count(outcome: str) -> None:
            metrics.SHADOW.labels(rule.name, outcome).inc()
            log.info("shadow", route=rule.name, key=key, outcome=outcome)

        try:
            keys = await self._intake.find_keys(route, request, reservation)
            key = keys.found[0].key.text
            guarded = await self._intake.identify(incoming, request, keys, reservation, NO_TRACE)
            await self._observer.observe(guarded, result, count)
        except Problem as problem:
            count(problem.code)
        except Unavailable:
            count("database_unavailable")
        except NotGuarded:
            count("passthrough")
        except Unauthorized:
            count("unauthorized")
        except Exception as error:
            log.error("shadow mode failed unexpectedly", error=describe(error))
        finally:
            reservation.release()
