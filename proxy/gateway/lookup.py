"""A route's `lookup`: a caller asks what became of its key, and nothing is forwarded."""

import json
import time

from proxy.core.records import Record
from proxy.engine.capacity import Reservation
from proxy.engine.guard import Guard
from proxy.engine.request import Reply
from proxy.errors import Problem
from proxy.gateway import responses
from proxy.gateway.intake import Intake
from proxy.http.request import IncomingRequest
from proxy.messages import Response
from proxy.rules.cors import preflight
from proxy.rules.route_tables import Route
from proxy.rules.routing import Match, match_lookup
from proxy.rules.rule import Rule
from proxy.rules.selectors import Sources
from proxy.telemetry.traces import NO_TRACE


def lookup_asked(rules: tuple[Rule, ...], caller: IncomingRequest) -> Match[Rule] | None:
    """For a GET on a route's `lookup`, and for its preflight if the route has `cors`."""
    if caller.method == "GET":
        return match_lookup(rules, caller.path)
    if caller.method == "OPTIONS" and "Access-Control-Request-Method" in caller.headers:
        found = match_lookup(rules, caller.path)
        return found if found and found.rule.cors else None
    return None


class Lookup:
    def __init__(self, intake: Intake, guard: Guard) -> None:
        self._intake, self._guard = intake, guard

    async def response(
        self,
        caller: IncomingRequest,
        route: Route,
        head: Sources,
        reservation: Reservation,
        *,
        is_open: bool,
    ) -> None:
        rule = route.rule
        if caller.method == "OPTIONS":
            asked = ", ".join(caller.headers.getall("Access-Control-Request-Headers", ()))
            allowed = preflight(b"GET", asked.encode(errors="surrogateescape"))
            await responses.send_own(caller, rule, responses.dated(allowed))
            return
        began_at, key = time.monotonic(), None
        try:
            caller.check()
            reservation.take_place()
            identity = await self._intake.identify_lookup(caller, route, head)
            key = identity.key.text
            if not is_open:
                raise Problem("database_unavailable")
            record = await self._guard.look_up(identity)
            reply = Reply("looked_up", record.attempt, _state_of(record))
        except responses.REFUSALS as error:
            reply = responses.refused(error, rule)
        finally:
            reservation.release()
        await responses.send(caller, rule, reply, key, NO_TRACE, began_at)


def _state_of(record: Record) -> Response:
    """Never a stored body."""
    body = json.dumps({"state": record.state.public, "status": record.status}).encode()
    headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
    return responses.dated(Response(200, headers, body))
