"""From a caller's bytes to a GuardedRequest: read the body, find the key, learn who is calling.

Each step raises Problem. While a route's key scheme is being changed, the last two steps are taken
under every scheme that applies (see rules/route_tables.py).
"""

import asyncio
from contextlib import suppress

from aiohttp import EMPTY_PAYLOAD
from msgspec import Struct
from msgspec.structs import replace

from proxy.admission import Rate
from proxy.bodies.fingerprint import ParsedBody, fingerprint
from proxy.bodies.pool import INLINE_BYTES
from proxy.config.settings import Settings
from proxy.engine.capacity import CAREFUL_REFUSALS_PER_S, Reservation
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import GuardedRequest
from proxy.errors import Problem, Unavailable
from proxy.gateway.credentials import Credentials
from proxy.http.client import Client
from proxy.http.request import IncomingRequest
from proxy.http.request_reader import BROKEN
from proxy.http.server_connection import BodyBroken
from proxy.messages import Body, Request
from proxy.rules import identity, keys
from proxy.rules.accounts import needs_request_digest, request_digest
from proxy.rules.identity import FoundKey, Identity, NotGuarded
from proxy.rules.remembered import as_sent, remembered, upstream_mark
from proxy.rules.route_tables import Route
from proxy.rules.rule import Rule
from proxy.rules.selectors import Sources
from proxy.telemetry.logs import log
from proxy.telemetry.traces import NO_TRACE, Trace

_MAX_PIECES = 1024  # Arbitrary. Tiny pieces of a body cost more memory than their bytes do.

# What is logged, once for each route, with the setting that resolves it.
_SHARED = (
    "a request has no scope value; all such callers share their keys and responses",
    "set scope to what identifies a caller, and scope_required: true",
)
_SESSION = (
    "a request with a Cookie and no scope value was refused, so that sessions share no responses",
    "set scope: cookie:NAME, with the name of the session's cookie",
)
_UNPROTECTED = (
    "a request was refused, since an earlier key scheme reads what the route lacks",
    "put the route's `jwt` or `authorize` back; `doctor` says until when",
)


class Keys(Struct, frozen=True):
    """The valid keys that a request has, before it is known who is calling."""

    route: Route
    sources: Sources
    found: list[FoundKey]  # never empty; the rule's own comes first, unless there is a `refusal`
    refusal: Problem | NotGuarded | None  # what the rule's own scheme makes of the request
    body: ParsedBody = ParsedBody(b"", {})


class Intake:
    def __init__(
        self,
        inspector: BodyInspector,
        credentials: Credentials,
        backend: Client,
        settings: Settings,
    ) -> None:
        self._inspector, self._credentials, self._backend = inspector, credentials, backend
        self._limits, self._upstream = settings.limits, upstream_mark(settings.upstream.url)
        self._careful_refusals = Rate(CAREFUL_REFUSALS_PER_S)  # of large bodies
        self._warned: set[tuple[str, str]] = set()
        self.is_open = False  # until the database is migrated and has this proxy's route table

    def admit(self, incoming: IncomingRequest, rule: Rule, reservation: Reservation) -> str | None:
        """The reason to shed a request at once, in a flood. With None, `read` may still refuse."""
        if not incoming.connection.is_flushed:  # The caller has yet to take an earlier response.
            return None
        if INLINE_BYTES < (size := incoming.declared_length or 0) <= self._limits.request_body:
            has_room = self._inspector.expect(size, rule, reservation)
            if not has_room and not self._careful_refusals.take():
                return "parsing"
        return reservation.admit() if incoming.body.is_eof() else None

    async def read(
        self, incoming: IncomingRequest, rule: Rule, reservation: Reservation
    ) -> Request:
        """After a Problem, what has been read is still in `incoming.received`."""
        incoming.check(self._backend)
        if (size := incoming.declared_length or 0) > self._limits.request_body:
            raise self._too_large()
        if size > INLINE_BYTES:  # This is the cheapest time to refuse, before it is hashed.
            self._inspector.check_room(size, rule, reservation)
        if incoming.body is EMPTY_PAYLOAD:  # All of it came with the head.
            reservation.reserve_bytes(size)
        else:
            if size:
                reservation.check_room(size)
            await self._read_stream(incoming, reservation)
        # The slot is taken last, so that a slow sender holds only the bytes that it has sent.
        reservation.reserve_slot()

        headers = incoming.headers
        encoding = ",".join(headers.getall("Content-Encoding", ()))
        body = Body(incoming.received[0], headers.get("Content-Type", ""), encoding)
        host = incoming.host_at(self._backend)
        return Request(
            incoming.method, incoming.path, incoming.query, headers, body, host, self._upstream
        )

    async def find_keys(self, route: Route, request: Request, reservation: Reservation) -> Keys:
        """Raises NotGuarded if the request has no key, and needs none."""
        rule, parse = route.rule, self._inspector.parse
        others = await self._other_keys(route, request, reservation) if route.others else []
        parsed = await parse(request.body, rule.policy, rule.body_fields, reservation)
        sources = Sources(request.headers, request.query, route.path_values, parsed.fields)
        try:
            if parsed.unreadable:
                detail = f"This route reads fields of the body, but {parsed.unreadable}."
                raise Problem("request_invalid", detail)
            if not (offered := keys.offered_keys(rule.key_scheme, sources)) and not rule.required:
                raise NotGuarded
            key = keys.valid_key(rule.key_scheme, offered, rule.max_key_length)
        except (Problem, NotGuarded) as refusal:
            if not others:
                raise
            # It may be the retry of a request that an earlier scheme accepted.
            parsed = await parse(request.body, rule.policy, (), reservation)
            return Keys(route, sources, others, refusal, parsed)
        if parsed.as_sent or rule.key_scheme.has_key_in_path:
            # A probe that asks by `{key}` must also ask by the spelling that the backend got.
            sent = as_sent(sources, rule.path, request.path, parsed.as_sent)
            spellings = {*key.spellings, *keys.offered_keys(rule.key_scheme, sent)} - {key.text}
            key = replace(key, spellings=tuple(sorted(spellings)))
        own = FoundKey(rule.key_scheme, rule.scheme_mark, key, sources)
        return Keys(route, sources, [own, *others], None, parsed)

    async def identify(
        self,
        incoming: IncomingRequest,
        request: Request,
        its_keys: Keys,
        reservation: Reservation,
        trace: Trace,
    ) -> GuardedRequest:
        rule = its_keys.route.rule
        caller, its_keys = await self._identify_caller(incoming, its_keys, trace)
        path, body = request.path, its_keys.body
        digest = fingerprint(request.method, path, request.query, body.digest, rule.ignore)
        values = {}
        if rule.remember:
            values = remembered(rule, as_sent(its_keys.sources, rule.path, path, body.as_sent))
        request_digests = {}
        if rule.credentials_change and rule.compare != "none":
            for each in filter(needs_request_digest, its_keys.found):
                same = await self._inspector.fingerprint_without_credentials(
                    request, body, rule.policy, each.scheme, reservation
                )
                request_digests[each.mark] = request_digest(each, same)
        return GuardedRequest(
            rule, request, caller, digest, values, reservation, trace, request_digests
        )

    async def identify_lookup(
        self, incoming: IncomingRequest, route: Route, sources: Sources
    ) -> Identity:
        """For a GET on `lookup`, whose path holds the key."""
        rule, asked, found, refusal = route.rule, sources.path["key"], [], None
        try:
            offered = keys.as_offered(rule.key_scheme, asked)
            key = keys.valid_key(rule.key_scheme, offered, rule.max_key_length)
            found.append(FoundKey(rule.key_scheme, rule.scheme_mark, key, sources))
        except Problem as problem:
            refusal = problem
        for other in route.others:
            with suppress(Problem):
                key = keys.valid_key(other.scheme, keys.as_offered(other.scheme, asked))
                its_sources = replace(sources, path=other.path_values)
                found.append(FoundKey(other.scheme, other.mark, key, its_sources))
        if refusal and not found:
            raise refusal
        its_keys = Keys(route, sources, found, refusal)
        return (await self._identify_caller(incoming, its_keys, NO_TRACE))[0]

    async def _read_stream(self, incoming: IncomingRequest, reservation: Reservation) -> None:
        pieces = incoming.received
        incoming.invite_body()
        size = joined = 0
        try:
            async with asyncio.timeout(self._limits.read_timeout):
                while data := await incoming.body.readany():
                    pieces.append(data)
                    size += len(data)
                    if size > self._limits.request_body:
                        raise self._too_large()
                    reservation.reserve_bytes(len(data))
                    if len(pieces) - joined == _MAX_PIECES:
                        pieces[joined:] = [b"".join(pieces[joined:])]
                        joined += 1
        except TimeoutError:
            raise Problem("request_timeout") from None
        except BodyBroken:
            raise Problem("request_invalid", BROKEN) from None
        pieces[:] = [b"".join(pieces)]

    def _too_large(self) -> Problem:
        detail = f"The request body is over {self._limits.request_body} bytes."
        return Problem("body_too_large", detail)

    async def _other_keys(
        self, route: Route, request: Request, reservation: Reservation
    ) -> list[FoundKey]:
        """A scheme that would have refused the request has no record of it, and is left out."""
        found = []
        for other in route.others:
            scheme, fields = other.scheme, {}
            if scheme.body_fields:
                parsed = await self._inspector.parse(
                    request.body, route.rule.policy, scheme.body_fields, reservation
                )
                fields = parsed.fields
            sources = Sources(request.headers, request.query, other.path_values, fields)
            if offered := keys.offered_keys(scheme, sources):
                with suppress(Problem):
                    key = keys.valid_key(scheme, offered)
                    found.append(FoundKey(scheme, other.mark, key, sources, other.is_active))
        return found

    async def _identify_caller(
        self, incoming: IncomingRequest, its_keys: Keys, trace: Trace
    ) -> tuple[Identity, Keys]:
        """Also gives the keys back, now with the values that `jwt` and `authorize` vouch for."""
        route, sources = its_keys.route, its_keys.sources
        found, refusal = its_keys.found, its_keys.refusal
        rule = route.rule
        if route.missing_field:
            self._warn_once(rule, *_UNPROTECTED)
            raise Problem("outcome_unknown")

        has_caller = identity.names_a_caller(rule.key_scheme, sources)
        if not has_caller and not identity.may_be_anonymous(rule, sources, found[0].key):
            known = [each for each in found if identity.names_a_caller(each.scheme, each.sources)]
            has_unscoped = any(not each.scheme.scope for each in found)
            if isinstance(refusal, NotGuarded) and (known or has_unscoped):
                # Only earlier schemes find a key, so it is they that say whether there is a caller.
                has_caller = bool(known)
            else:
                if rule.scope_required == "with_cookies":
                    self._warn_once(rule, *_SESSION)
                # An earlier scheme may know this caller, who can then still have its replay.
                found, refusal = known, Problem("scope_missing")
                if not found:
                    raise refusal
        elif not has_caller and rule.scope:  # With no scope, callers share their keys on purpose.
            self._warn_once(rule, *_SHARED)

        if rule.jwt or rule.authorize:
            also = [selector for each in found for selector in each.scheme.vouched_selectors]
            vouched = await self._credentials.vouch(incoming, rule, sources, also, trace)
            found = [each.with_vouched(vouched) for each in found]
            its_keys = replace(its_keys, sources=replace(sources, vouched=vouched), found=found)
        if not self.is_open:
            raise Unavailable("the proxy has not finished starting")
        if len(found) == 1 and not refusal:
            [only] = found
            return identity.identify(only.scheme, only.mark, only.key, only.sources), its_keys
        return identity.combine(found, refusal, has_caller=has_caller), its_keys

    def _warn_once(self, rule: Rule, event: str, fix: str) -> None:
        if (rule.name, event) not in self._warned:
            self._warned.add((rule.name, event))
            log.warning(event, route=rule.name, cure=fix)
