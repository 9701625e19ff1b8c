"""Verifying who is calling, by a token (`jwt`) or by asking the backend (`authorize`).

A replay never reaches the backend, and so escapes its checks. With these, a caller whose credential
has been revoked or has expired gets no replay, and one whose credential was refreshed still does.
"""

import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from proxy.errors import NoResponse, Problem
from proxy.http.client import Client
from proxy.http.request import NOT_FORWARDED, IncomingRequest
from proxy.messages import Fetch, OutboundRequest, Response
from proxy.rules.rule import Rule
from proxy.rules.sections import Jwt
from proxy.rules.selectors import AUTHORIZE_PATH, ISSUER, Selector, Sources, Vouched
from proxy.rules.tokens import Verifier, claim_texts
from proxy.telemetry.logs import log
from proxy.telemetry.traces import Trace

# These speak of the payment's body or target, and would change the meaning of another request.
_NOT_ASKED_WITH = NOT_FORWARDED | {
    b"content-digest",
    b"content-encoding",
    b"content-md5",
    b"content-type",
    b"if-match",
    b"if-modified-since",
    b"if-none-match",
    b"if-range",
    b"if-unmodified-since",
    b"range",
    b"x-idempotency-attempt",
}


class Unauthorized(Exception):
    """`authorize` refused the caller, who gets that response."""

    def __init__(self, response: Response) -> None:
        self.response = response


class Credentials:
    def __init__(self, backend: Client, fetch: Fetch) -> None:
        self._backend, self._fetch = backend, fetch
        self._verifier = Verifier(fetch)

    def apply(self, rules: Iterable[Rule]) -> None:
        self._verifier.apply(rule.jwt for rule in rules if rule.jwt)

    async def vouch(
        self,
        incoming: IncomingRequest,
        rule: Rule,
        sources: Sources,
        also: Iterable[Selector],
        trace: Trace,
    ) -> Vouched:
        """The values of the rule's vouched selectors, and of any in `also` that can be had.

        Raises Problem or Unauthorized.
        """
        selectors = [*rule.vouched_selectors, *also]
        vouched = await self._verify(rule, rule.jwt, sources, selectors) if rule.jwt else {}
        if rule.authorize is None:
            return vouched
        path = rule.authorize.path
        found = await trace.span("authorize", self._authorize(incoming, rule, path, selectors))
        return {**vouched, AUTHORIZE_PATH: [path], **found}

    async def _verify(
        self, rule: Rule, jwt: Jwt, sources: Sources, selectors: list[Selector]
    ) -> Vouched:
        claims, vouched = await self._verifier.claims(jwt, sources.headers), {}
        for each in (*selectors, ISSUER):
            if each.source == "jwt":
                vouched[each] = values = claim_texts(claims, each.name)
                if not values and each in rule.key_scheme.selectors:
                    raise self._verifier.refusal(f"it has no text or number at {each}")
        return vouched

    async def _authorize(
        self, incoming: IncomingRequest, rule: Rule, path: str, selectors: list[Selector]
    ) -> Vouched:
        selectors = [each for each in selectors if each.source != "jwt"]
        reads_body = any(each.source == "auth_body" for each in selectors)
        dropped = _NOT_ASKED_WITH | {b"accept-encoding"} if reads_body else _NOT_ASKED_WITH
        fields = incoming.fields(self._backend, dropped)
        try:
            response = await self._fetch(
                OutboundRequest("GET", path, fields, timeout_s=rule.timeout)
            )
        except NoResponse as error:
            raise _unavailable(rule, str(error)) from None
        if 400 <= response.status < 500:
            raise Unauthorized(response)
        if not 200 <= response.status < 300:
            raise _unavailable(rule, f"it answered {response.status}")
        document = _json_of(response) if reads_body else None
        vouched = {each: _values(each, response, document) for each in selectors}
        for each in rule.vouched_selectors:
            is_needed = each.source == "auth" or each in rule.key_scheme.selectors
            if each.source != "jwt" and is_needed and not vouched[each]:
                kind = "header" if each.source == "auth" else "member"
                raise _unavailable(rule, f"its response has no {each.name} {kind}")
        return vouched


def _json_of(response: Response) -> Any:
    try:
        return json.loads(response.body, parse_int=str, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _values(selector: Selector, response: Response, document: Any) -> list[str]:
    if selector.source == "auth_body":
        return claim_texts(document, selector.name)
    name = selector.name.encode()
    found = (value for each, value in response.headers if value and each.lower() == name)
    return [value.decode(errors="surrogateescape") for value in found]


def _unavailable(rule: Rule, cause: str) -> Problem:
    log.warning("authorize failed", route=rule.name, cause=cause)
    return Problem("authorizer_unavailable")
