"""From a caller's bytes to a Call: admit, read, find the key, and learn who is calling."""

from contextlib import suppress
from typing import NamedTuple

from proxy.config.settings import Limits
from proxy.core import identity, keys
from proxy.core.bodies import Examined
from proxy.core.errors import Problem
from proxy.core.identity import Identity, Offers
from proxy.core.keys import Key
from proxy.core.requests import Request
from proxy.core.routes import Match
from proxy.core.rules import Rule
from proxy.core.selectors import Sources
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
_CURES = {
    _SHARED: "set scope to what identifies a caller, and scope_required: true",
    _SESSION: "set scope: cookie:NAME, with the name of the session's cookie",
}


class Keyed(NamedTuple):
    """A request with a valid key, from a caller who is not yet known."""

    rule: Rule  # with only the keyings that apply to it
    request: Request
    key: Key
    sources: Sources
    examined: Examined


class Intake:
    """Each step raises Problem."""

    def __init__(
        self, judge: Judge, credentials: Credentials, backend: Client, limits: Limits
    ) -> None:
        self._judge, self._credentials, self._backend = judge, credentials, backend
        self._limits = limits
        self._warned: set[tuple[str, str]] = set()

    async def read(self, caller: Caller, found: Match, ticket: Ticket) -> Request:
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

    async def find_key(self, rule: Rule, request: Request, ticket: Ticket) -> Keyed | None:
        """None if it has no key, and needs none."""
        examined = await self._judge.examine(request.body, rule.terms, rule.body_fields, ticket)
        other = rule.also_look_up
        if examined.unreadable:
            if other and all(each.source == "body" for each in other.key):
                return await self.find_key(rule.by_own_keying, request, ticket)
            detail = f"This route reads fields of the body, but {examined.unreadable}."
            raise Problem("request_invalid", detail)
        sources = Sources(request.headers, request.query, request.path_values, examined.fields)
        offered = keys.offered_keys(rule.keying, sources)
        if offered or rule.required:
            key = keys.valid_key(rule.keying, offered, rule.max_key_length)
            return Keyed(rule, request, key, sources, examined)
        if other:  # a proxy that is one step away guards it, so this one must too
            with suppress(Problem):
                key = keys.valid_key(other, keys.offered_keys(other, sources), rule.max_key_length)
                return Keyed(rule.by_other_keying, request, key, sources, examined)
        return None

    async def identify(self, caller: Caller, keyed: Keyed, ticket: Ticket, trace: Trace) -> Call:
        rule, request, key, sources, examined = keyed
        if not identity.names_a_caller(rule, sources):
            self._check_anonymous(rule, sources, key)
        if rule.jwt or rule.authorize_path:
            sources = await self._vouched(caller, rule, sources, trace)
        remembered = identity.remembered(rule, sources) if rule.remember else {}
        who, fingerprint = identity.identify(rule, sources, key), fingerprint_of(request, examined)
        return Call(rule, request, who, fingerprint, remembered, ticket, trace)

    async def identify_lookup(self, caller: Caller, rule: Rule, sources: Sources) -> Identity:
        """For a GET on `lookup`, whose path holds the key."""
        asked_for = sources.path["key"]
        offers: Offers = lambda keying, _: keys.as_offered(keying, asked_for)  # noqa: E731
        key = keys.valid_key(rule.keying, offers(rule.keying, sources), rule.max_key_length)
        if not identity.names_a_caller(rule, sources):
            self._check_anonymous(rule, sources, key)
        sources = await self._vouched(caller, rule, sources, NO_TRACE)
        return identity.identify(rule, sources, key, offers)

    async def _vouched(self, caller: Caller, rule: Rule, sources: Sources, trace: Trace) -> Sources:
        vouched = await self._credentials.vouch(caller, rule, sources, trace)
        return Sources(sources.headers, sources.query, sources.path, sources.body, vouched)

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
