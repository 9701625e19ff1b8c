"""A route's `lookup`: a caller asks what became of its key, and nothing is forwarded."""

import json
import time

from proxy.core.answers import Answer
from proxy.core.cors import preflight
from proxy.core.errors import Problem
from proxy.core.records import Record
from proxy.core.route_tables import Route
from proxy.core.routes import Match, match_lookup
from proxy.core.rules import Rule
from proxy.core.selectors import Sources
from proxy.engine.call import Reply
from proxy.engine.guard import Guard
from proxy.engine.tickets import Ticket
from proxy.gateway import replies
from proxy.gateway.intake import Intake
from proxy.http.caller import Caller
from proxy.telemetry.traces import NO_TRACE


def lookup_asked(rules: tuple[Rule, ...], caller: Caller) -> Match[Rule] | None:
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

    async def answer(
        self, caller: Caller, route: Route, head: Sources, ticket: Ticket, *, is_open: bool
    ) -> None:
        rule = route.rule
        if caller.method == "OPTIONS":
            asked = ", ".join(caller.headers.getall("Access-Control-Request-Headers", ()))
            allowed = preflight(b"GET", asked.encode(errors="surrogateescape"))
            await replies.send_own(caller, rule, replies.dated(allowed))
            return
        began_at, key = time.monotonic(), None
        try:
            caller.check()
            ticket.take_place()
            identity = await self._intake.identify_lookup(caller, route, head)
            key = identity.key.text
            if not is_open:
                raise Problem("database_unavailable")
            record = await self._guard.look_up(identity)
            reply = Reply("looked_up", record.attempt, _state_of(record))
        except replies.REFUSALS as error:
            reply = replies.refused(error, rule)
        finally:
            ticket.release()
        await replies.send(caller, rule, reply, key, NO_TRACE, began_at)


def _state_of(record: Record) -> Answer:
    """Never a stored body."""
    body = json.dumps({"state": record.state.public, "status": record.status}).encode()
    headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
    return replies.dated(Answer(200, headers, body))
