"""Single sign-on: a gateway such as oauth2-proxy hands on a JWT, which names the operator."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web
from multidict import MultiMapping

from proxy.admin.refusals import Refusal
from proxy.config.admin import RESERVED_ACTORS, OperatorRole, SignOnFields
from proxy.errors import Problem
from proxy.http.outbound import OutboundClient
from proxy.rules.tokens import Verifier, claim, claim_texts

_LONGEST_NAME = 320  # an e-mail address's


class SignOn:
    def __init__(self) -> None:
        self._questions = OutboundClient()
        self._verifier = Verifier(self._questions.fetch)
        self._fields: SignOnFields | None = None

    async def person(
        self, fields: SignOnFields, headers: MultiMapping[str]
    ) -> tuple[str, OperatorRole] | None:
        """None without a valid token."""
        if fields is not self._fields:  # a reload
            self._fields = fields
            self._verifier.apply([fields])
        try:
            claims = await self._verifier.claims(fields, headers)
        except Problem as problem:
            if problem.code == "token_invalid":
                return None
            raise Refusal(problem.code, "admin.jwt: the issuer's keys cannot be read") from None
        name = "".join(claim_texts(claims, fields.name)).strip()
        if not name or not name.isprintable() or len(name) > _LONGEST_NAME:
            raise Refusal("unauthorized", f"admin.jwt: expected a name in the claim {fields.name}")
        if name.casefold() in RESERVED_ACTORS:
            raise Refusal("forbidden", f"The audit trail keeps the name {name} for the proxy.")
        holds = [_has_one_of(claims, path, values) for path, values in fields.decide.items()]
        return name, "decide" if holds and all(holds) else "read"

    def close(self) -> None:
        self._verifier.apply([])
        self._questions.close()


def refuse_cross_site(request: web.Request) -> None:
    """A browser sends this credential by itself, whichever site's page tells it to."""
    headers = request.headers
    if "Sec-Fetch-Site" in headers:  # only over TLS or on loopback
        is_ours = headers["Sec-Fetch-Site"] == "same-origin"
    elif "Origin" in headers:
        hosts = (request.host, headers.get("X-Forwarded-Host"))
        is_ours = headers["Origin"].partition("://")[2] in hosts
    else:
        is_ours = True  # no browser
    if not is_ours:
        raise Refusal(
            "forbidden",
            "Origin: expected the console's own. A gateway must keep Host or set X-Forwarded-Host.",
        )
    # No form can send this type, and another site's script would need a preflight.
    if request.content_type != "application/json":
        raise Refusal("forbidden", "Content-Type: expected application/json under single sign-on")


def _has_one_of(claims: Mapping[str, Any], path: str, values: tuple[str, ...]) -> bool:
    found = claim(claims, path)
    items = found if isinstance(found, list) else [found]
    return any(text in values for item in items for text in claim_texts([item], "0"))
