"""From a caller's bytes to a Call: admit, read, find the key, and learn who is calling."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from proxy.config.settings import Limits
from proxy.core import identity, keys
from proxy.core.bodies import Examined
from proxy.core.errors import Problem
from proxy.core.identity import Identity, NotGuarded
from proxy.core.keys import Key
from proxy.core.requests import Request
from proxy.core.route_tables import OtherScheme, Route
from proxy.core.rules import Rule
from proxy.core.selectors import Sources, Vouched
from proxy.engine.bodies import Judge, fingerprint_of
from proxy.engine.call import Call
from proxy.engine.tickets import Ticket
from proxy.gateway.credentials import Credentials
from proxy.gateway.request_body import read_body, too_large
from proxy.http.caller import Caller
from proxy.http.client import Client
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
    examined: Examined
    others: Sequence[OtherKey] = ()
    # Set if the rule's own scheme finds no valid key. `key` is then that of another scheme.
    refusal: Problem | NotGuarded | None = None


def may_have_key(route: Route, head: Sources) -> bool:
    """As far as can be told before the body is read."""
    if keys.may_offer(route.rule.keying, head):
        return True
    return any(
        keys.may_offer(each.scheme, head._replace(path=each.path_values)) for each in route.others
    )


class Intake:
    """Each step raises Problem."""

    def __init__(
        self, judge: Judge, credentials: Credentials, backend: Client, limits: Limits
    ) -> None:
        self._judge, self._credentials, self._backend = judge, credentials, backend
        self._limits = limits
        self._warned: set[tuple[str, str]] = set()

    async def read(self, caller: Caller, found: Route, ticket: Ticket) -> Request:
        caller.check_target(self._backend)
        if size := caller.declared_length:
            # The cheapest refusal: the body has not been awaited, nor hashed if it is here.
            if size > self._limits.request_body:
                raise too_large(self._limits)
            ticket.check_room(size)
            self._judge.check_room(size, found.rule.terms, found.rule.body_fields, ticket)
        body = await read_body(caller, ticket, self._limits)
        host = caller.host_at(self._backend)
        return Request(
            caller.method, caller.path, caller.query, caller.headers, found.path_values, body, host
        )

    async def find_key(self, route: Route, request: Request, ticket: Ticket) -> Keyed | None:
        """None if it has no key, and needs none."""
        rule, refusal = route.rule, cast(Problem | NotGuarded | None, None)
        others = await self._other_keys(route, request, ticket) if route.others else ()
        examined = await self._judge.examine(request.body, rule.terms, rule.body_fields, ticket)
        sources = Sources(request.headers, request.query, route.path_values, examined.fields)
        try:
            if examined.unreadable:
                detail = f"This route reads fields of the body, but {examined.unreadable}."
                raise Problem("request_invalid", detail)
            if (offered := keys.offered_keys(rule.keying, sources)) or rule.required:
                key = keys.valid_key(rule.keying, offered, rule.max_key_length)
                return Keyed(route, request, key, sources, examined, others)
            if not others:
                return None
            refusal = NotGuarded()
        except Problem as problem:
            if not others:
                raise
            # It may be a retry of a request that an earlier scheme accepted.
            examined = await self._judge.examine(request.body, rule.terms, (), ticket)
            refusal = problem
        return Keyed(route, request, others[0].key, sources, examined, others, refusal)

    async def identify(self, caller: Caller, keyed: Keyed, ticket: Ticket, trace: Trace) -> Call:
        rule, request = keyed.route.rule, keyed.request
        who, sources = await self._identity(caller, keyed, trace)
        remembered = identity.remembered(rule, sources) if rule.remember else {}
        fingerprint = fingerprint_of(request, keyed.examined)
        return Call(rule, request, who, fingerprint, remembered, ticket, trace)

    async def identify_lookup(self, caller: Caller, route: Route, sources: Sources) -> Identity:
        """For a GET on `lookup`, whose path holds the key."""
        rule, asked_for, others, refusal = route.rule, sources.path["key"], [], None
        for other in route.others:
            with suppress(Problem):
                key = keys.valid_key(other.scheme, keys.as_offered(other.scheme, asked_for))
                others.append(OtherKey(other._replace(is_active=False), key, sources))
        try:
            offered = keys.as_offered(rule.keying, asked_for)
            key = keys.valid_key(rule.keying, offered, rule.max_key_length)
        except Problem as problem:
            if not others:
                raise
            refusal = problem
        keyed = Keyed(
            route, cast(Request, None), key, sources, cast(Examined, None), others, refusal
        )
        return (await self._identity(caller, keyed, NO_TRACE))[0]

    async def _other_keys(self, route: Route, request: Request, ticket: Ticket) -> list[OtherKey]:
        """A scheme that would have refused the request has no record of it, and is left out."""
        found = []
        for other in route.others:
            scheme, fields = other.scheme, {}
            if scheme.body_fields:
                examined = await self._judge.examine(
                    request.body, route.rule.terms, scheme.body_fields, ticket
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
        self, caller: Caller, keyed: Keyed, trace: Trace
    ) -> tuple[Identity, Sources]:
        route, _, key, sources, _, others, refusal = keyed
        rule = route.rule
        if route.missing_field:
            self._warn_once(rule, _UNPROTECTED)
            raise Problem("outcome_unknown")
        if not (has_caller := identity.names_a_caller(rule.keying, sources)):
            try:
                self._check_anonymous(rule, sources, key)
            except Problem as problem:
                others = [o for o in others if identity.names_a_caller(o.other.scheme, o.sources)]
                if not others:
                    raise
                refusal = problem
        if rule.jwt or rule.authorize_path:
            also = [name for each in others for name in each.other.scheme.vouched_selectors]
            vouched = await self._credentials.vouch(caller, rule, sources, also, trace)
            sources = sources._replace(vouched=vouched)
        own = identity.identify(rule.keying, rule.keying_mark, sources, key)
        if others:
            own = _with_others(own, others, sources.vouched, has_caller, refusal)
        return own, sources

    def _check_anonymous(self, rule: Rule, sources: Sources, key: Key) -> None:
        if identity.may_be_anonymous(rule, sources, key):
            if rule.keying.scope:  # with none, callers share their keys on purpose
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
