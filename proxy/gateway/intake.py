"""From a caller's bytes to a Call: admit, read, find the key, and learn who is calling.

Reading a guarded request's body into memory, within the limits.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from aiohttp import EMPTY_PAYLOAD

from proxy.bodies.fingerprint import ParsedBody
from proxy.config.settings import Limits
from proxy.engine.capacity import Reservation
from proxy.engine.inspector import BodyInspector, fingerprint_of
from proxy.engine.request import GuardedRequest
from proxy.errors import Problem
from proxy.gateway.credentials import Credentials
from proxy.http.client import Client
from proxy.http.request import IncomingRequest
from proxy.http.request_reader import BROKEN
from proxy.http.server_connection import BodyBroken
from proxy.messages import Body, Request
from proxy.rules import identity, keys
from proxy.rules.identity import Identity, NotGuarded
from proxy.rules.keys import Key
from proxy.rules.remembered import remembered
from proxy.rules.route_tables import OtherScheme, Route
from proxy.rules.rule import Rule
from proxy.rules.selectors import Sources, Vouched
from proxy.telemetry.logs import log
from proxy.telemetry.traces import NO_TRACE, Trace

_SHARED = "a request has no scope value; all such callers share their keys and answers"
_SESSION = "a request with a Cookie and no scope value was refused, lest sessions share answers"
_UNPROTECTED = "a request was refused, since an earlier key scheme reads what the route lacks"
_CURES = {
    _UNPROTECTED: "put the route's `jwt` or `authorize` back; `doctor` says until when",
    _SHARED: "set scope to what identifies a caller, and scope_required: true",
    _SESSION: "set scope: cookie:NAME, with the name of the session's cookie",
}


class OtherKey(NamedTuple):
    """The key that a request has under a scheme besides its rule's own."""

    other: OtherScheme
    key: Key
    sources: Sources


class Keyed(NamedTuple):
    """A request with a valid key, from a caller who is not yet known."""

    route: Route
    request: Request
    key: Key
    sources: Sources
    examined: ParsedBody
    others: Sequence[OtherKey] = ()
    # Set if the rule's own scheme finds no valid key. `key` is then that of another scheme.
    refusal: Problem | NotGuarded | None = None


def may_have_key(route: Route, head: Sources) -> bool:
    """As far as can be told before the body is read."""
    if keys.may_offer(route.rule.key_scheme, head):
        return True
    return any(
        keys.may_offer(each.scheme, head._replace(path=each.path_values)) for each in route.others
    )


class Intake:
    """Each step raises Problem."""

    def __init__(
        self, judge: BodyInspector, credentials: Credentials, backend: Client, limits: Limits
    ) -> None:
        self._judge, self._credentials, self._backend = judge, credentials, backend
        self._limits = limits
        self._warned: set[tuple[str, str]] = set()

    async def read(
        self, caller: IncomingRequest, found: Route, reservation: Reservation
    ) -> Request:
        caller.check_target(self._backend)
        if size := caller.declared_length:
            # The cheapest refusal: the body has not been awaited, nor hashed if it is here.
            if size > self._limits.request_body:
                raise too_large(self._limits)
            reservation.check_room(size)
            self._judge.check_room(size, found.rule.policy, found.rule.body_fields, reservation)
        body = await read_body(caller, reservation, self._limits)
        host = caller.host_at(self._backend)
        return Request(
            caller.method, caller.path, caller.query, caller.headers, found.path_values, body, host
        )

    async def find_key(
        self, route: Route, request: Request, reservation: Reservation
    ) -> Keyed | None:
        """None if it has no key, and needs none."""
        rule, refusal = route.rule, cast(Problem | NotGuarded | None, None)
        others = await self._other_keys(route, request, reservation) if route.others else ()
        examined = await self._judge.examine(
            request.body, rule.policy, rule.body_fields, reservation
        )
        sources = Sources(request.headers, request.query, route.path_values, examined.fields)
        try:
            if examined.unreadable:
                detail = f"This route reads fields of the body, but {examined.unreadable}."
                raise Problem("request_invalid", detail)
            if (offered := keys.offered_keys(rule.key_scheme, sources)) or rule.required:
                key = keys.valid_key(rule.key_scheme, offered, rule.max_key_length)
                return Keyed(route, request, key, sources, examined, others)
            if not others:
                return None
            refusal = NotGuarded()
        except Problem as problem:
            if not others:
                raise
            # It may be a retry of a request that an earlier scheme accepted.
            examined = await self._judge.examine(request.body, rule.policy, (), reservation)
            refusal = problem
        return Keyed(route, request, others[0].key, sources, examined, others, refusal)

    async def identify(
        self, caller: IncomingRequest, keyed: Keyed, reservation: Reservation, trace: Trace
    ) -> GuardedRequest:
        rule, request = keyed.route.rule, keyed.request
        who, sources = await self._identity(caller, keyed, trace)
        values = remembered(rule, sources) if rule.remember else {}
        fingerprint = fingerprint_of(request, keyed.examined)
        return GuardedRequest(rule, request, who, fingerprint, values, reservation, trace)

    async def identify_lookup(
        self, caller: IncomingRequest, route: Route, sources: Sources
    ) -> Identity:
        """For a GET on `lookup`, whose path holds the key."""
        rule, asked_for, others, refusal = route.rule, sources.path["key"], [], None
        for other in route.others:
            with suppress(Problem):
                key = keys.valid_key(other.scheme, keys.as_offered(other.scheme, asked_for))
                others.append(OtherKey(other._replace(is_active=False), key, sources))
        try:
            offered = keys.as_offered(rule.key_scheme, asked_for)
            key = keys.valid_key(rule.key_scheme, offered, rule.max_key_length)
        except Problem as problem:
            if not others:
                raise
            refusal = problem
        keyed = Keyed(
            route, cast(Request, None), key, sources, cast(ParsedBody, None), others, refusal
        )
        return (await self._identity(caller, keyed, NO_TRACE))[0]

    async def _other_keys(
        self, route: Route, request: Request, reservation: Reservation
    ) -> list[OtherKey]:
        """A scheme that would have refused the request has no record of it, and is left out."""
        found = []
        for other in route.others:
            scheme, fields = other.scheme, {}
            if scheme.body_fields:
                examined = await self._judge.examine(
                    request.body, route.rule.policy, scheme.body_fields, reservation
                )
                if examined.unreadable:
                    continue
                fields = examined.fields
            sources = Sources(request.headers, request.query, other.path_values, fields)
            if offered := keys.offered_keys(scheme, sources):
                with suppress(Problem):
                    found.append(OtherKey(other, keys.valid_key(scheme, offered), sources))
        return found

    async def _identity(
        self, caller: IncomingRequest, keyed: Keyed, trace: Trace
    ) -> tuple[Identity, Sources]:
        route, _, key, sources, _, others, refusal = keyed
        rule = route.rule
        if route.missing_field:
            self._warn_once(rule, _UNPROTECTED)
            raise Problem("outcome_unknown")
        if not (has_caller := identity.names_a_caller(rule.key_scheme, sources)):
            try:
                self._check_anonymous(rule, sources, key)
            except Problem as problem:
                others = [o for o in others if identity.names_a_caller(o.other.scheme, o.sources)]
                if not others:
                    raise
                refusal = problem
        if rule.jwt or rule.authorize:
            also = [name for each in others for name in each.other.scheme.vouched_selectors]
            vouched = await self._credentials.vouch(caller, rule, sources, also, trace)
            sources = sources._replace(vouched=vouched)
        own = identity.identify(rule.key_scheme, rule.scheme_mark, sources, key)
        if others:
            own = _with_others(own, others, sources.vouched, has_caller, refusal)
        return own, sources

    def _check_anonymous(self, rule: Rule, sources: Sources, key: Key) -> None:
        if identity.may_be_anonymous(rule, sources, key):
            if rule.key_scheme.scope:  # with none, callers share their keys on purpose
                self._warn_once(rule, _SHARED)
            return
        if rule.scope_required == "with_cookies":
            self._warn_once(rule, _SESSION)
        raise Problem("scope_missing")

    def _warn_once(self, rule: Rule, event: str) -> None:
        if (rule.name, event) not in self._warned:
            self._warned.add((rule.name, event))
            log.warning(event, route=rule.name, cure=_CURES[event])


def _with_others(
    own: Identity,
    others: Sequence[OtherKey],
    vouched: Vouched,
    has_caller: bool,
    refusal: Problem | NotGuarded | None,
) -> Identity:
    found = []
    for (scheme, mark, _, is_active, _), key, sources in others:
        if all(vouched.get(each) for each in scheme.vouched_selectors):
            is_hidden = has_caller and not (
                identity.names_a_caller(scheme, sources) or identity.is_random_uuid(key)
            )
            its = identity.identify(scheme, mark, sources._replace(vouched=vouched), key)
            found.append(its._replace(is_active=is_active, is_hidden=is_hidden))
    if refusal is None:
        return own._replace(others=tuple(found))
    if not found:
        raise refusal
    first, *rest = sorted(found, key=lambda each: not each.is_active)
    # Where the key is optional, another proxy may be guarding this request, so this one must too.
    is_guarded = isinstance(refusal, NotGuarded) and first.is_active
    return first._replace(others=tuple(rest), if_absent=None if is_guarded else refusal)


_MAX_PIECES = 1024  # tiny pieces cost more than their bytes


async def read_body(caller: IncomingRequest, reservation: Reservation, limits: Limits) -> Body:
    """After a Problem, what was read is still in `caller.received`."""
    if caller.body is not EMPTY_PAYLOAD:
        await _read_stream(caller, reservation, limits)
    else:
        reservation.take_bytes(len(caller.received[0]))

    # Slow senders hold only the bytes that they have sent, and none of these places.
    reservation.take_place()
    encoding = ",".join(caller.headers.getall("Content-Encoding", ()))
    return Body(caller.received[0], caller.headers.get("Content-Type", ""), encoding)


def too_large(limits: Limits) -> Problem:
    return Problem("body_too_large", f"The request body is over {limits.request_body} bytes.")


async def _read_stream(caller: IncomingRequest, reservation: Reservation, limits: Limits) -> None:
    pieces = caller.received
    caller.invite_body()
    size = joined = 0
    try:
        async with asyncio.timeout(limits.read_timeout):
            while data := await caller.body.readany():
                pieces.append(data)
                size += len(data)
                if size > limits.request_body:
                    raise too_large(limits)
                reservation.take_bytes(len(data))
                if len(pieces) - joined == _MAX_PIECES:
                    pieces[joined:] = [b"".join(pieces[joined:])]
                    joined += 1
    except TimeoutError:
        raise Problem("request_timeout") from None
    except BodyBroken:
        raise Problem("request_invalid", BROKEN) from None
    pieces[:] = [b"".join(pieces)]
