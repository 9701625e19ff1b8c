"""Who may call the API, and how its errors become responses.

An operator sends one of `admin.tokens` as a bearer token. Or, with single sign-on, a gateway such
as oauth2-proxy signs the operator in and passes on a JWT that names them. The middleware
`Access.guard` checks this before every endpoint, and lets only the role `decide` make a POST.
"""

import hmac
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.admin.context import Context
from proxy.admin.inputs import ERRORS, OperatorError, error_body
from proxy.admin.operators import Operator
from proxy.config.admin import RESERVED_ACTORS, OperatorRole, OperatorToken, SignOnFields
from proxy.doubts.decisions import MAYBE_RECORDED
from proxy.errors import Problem
from proxy.http.client import OutboundClient
from proxy.rules.tokens import Verifier, claim, claim_texts
from proxy.store import Unavailable

OPERATOR = web.RequestKey("operator", Operator)
API_IS_OFF = "The API and the console are off, because there is no admin.tokens or admin.jwt."

_MAX_NAME_LENGTH = 320  # the longest that an e-mail address can be


class Access:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._client = OutboundClient()
        self._verifier = Verifier(self._client.fetch)  # It keeps the issuer's keys.
        self._sign_on: SignOnFields | None = None

    async def close(self, _: web.Application) -> None:
        self._verifier.apply([])
        self._client.close()

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            name, role = await self._identify(request)
            if request.method == "POST" and role != "decide":
                detail = f"{name} has the role {role}, which cannot decide."
                raise OperatorError("forbidden", detail)
            request[OPERATOR] = Operator(name, role, self._context.store, self._context.settings)
            response = await handler(request)
        except OperatorError as error:
            response = error_response(error.code, error.detail, **error.members)
        except Unavailable as error:
            advice = MAYBE_RECORDED if request.method == "POST" and error.maybe_committed else ""
            detail = f"The database is unavailable ({error}).{advice}"
            response = error_response("database_unavailable", detail)
        except web.HTTPNotFound:
            response = error_response("not_found", "No such endpoint. See /api/openapi.json.")
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            response = error_response("method_not_allowed", f"This endpoint takes {allowed}.")
            response.headers["Allow"] = allowed
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        return response

    async def _identify(self, request: web.Request) -> tuple[str, OperatorRole]:
        admin = self._context.settings.admin
        if not admin.has_operators:
            raise OperatorError("not_found", API_IS_OFF)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        name = _name_of_token(admin.tokens, token.strip())
        if name is not None and scheme.lower() == "bearer":
            return name, admin.tokens[name].role
        if admin.jwt and (claims := await self._claims(admin.jwt, request)) is not None:
            person = _person_in(claims, admin.jwt)
            if request.method == "POST":
                _refuse_cross_site(request)
            return person
        detail = "Authorization: expected Bearer and one of admin.tokens"
        if admin.jwt and not admin.tokens:
            detail = f"admin.jwt: expected a valid token in {admin.jwt.source}"
        raise OperatorError("unauthorized", detail)

    async def _claims(self, fields: SignOnFields, request: web.Request) -> Mapping[str, Any] | None:
        """Those of the request's JWT, or None if it has no valid one."""
        if fields is not self._sign_on:  # The configuration was reloaded.
            self._sign_on = fields
            self._verifier.apply([fields])
        try:
            return await self._verifier.claims(fields, request.headers)
        except Problem as problem:
            if problem.code == "token_invalid":
                return None
            detail = "admin.jwt: the issuer's keys cannot be read"
            raise OperatorError(problem.code, detail) from None


def error_response(code: str, detail: str, **members: Any) -> web.Response:
    status, _ = ERRORS[code]
    return web.Response(
        status=status,
        body=error_body(code, detail, **members),
        content_type="application/problem+json",
        headers={"WWW-Authenticate": "Bearer"} if status == 401 else None,
    )


def _name_of_token(tokens: Mapping[str, OperatorToken], offered: str) -> str | None:
    """Compares digests, and all of them, so that timing reveals nothing, not even a length."""
    digest = sha256(offered.encode(errors="surrogateescape")).digest()
    names = [
        name
        for name, each in tokens.items()
        if hmac.compare_digest(sha256(each.token.encode()).digest(), digest)
    ]
    return names[0] if names else None


def _person_in(claims: Mapping[str, Any], fields: SignOnFields) -> tuple[str, OperatorRole]:
    name = "".join(claim_texts(claims, fields.name)).strip()
    if not name or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
        detail = f"admin.jwt: expected a name in the claim {fields.name}"
        raise OperatorError("unauthorized", detail)
    if name.casefold() in RESERVED_ACTORS:
        raise OperatorError("forbidden", f"The audit trail keeps the name {name} for the proxy.")
    holds = [_has_one_of(claims, path, values) for path, values in fields.decide.items()]
    return name, "decide" if holds and all(holds) else "read"


def _has_one_of(claims: Mapping[str, Any], path: str, values: tuple[str, ...]) -> bool:
    found = claim(claims, path)
    items = found if isinstance(found, list) else [found]
    return any(text in values for item in items for text in claim_texts([item], "0"))


def _refuse_cross_site(request: web.Request) -> None:
    """Prevents CSRF: a browser sends the gateway's cookie whichever site made the request."""
    headers = request.headers
    if "Sec-Fetch-Site" in headers:  # Browsers send it only over TLS or on loopback.
        is_ours = headers["Sec-Fetch-Site"] == "same-origin"
    elif "Origin" in headers:
        hosts = (request.host, headers.get("X-Forwarded-Host"))
        is_ours = headers["Origin"].partition("://")[2] in hosts
    else:
        is_ours = True  # The client is not a browser.
    if not is_ours:
        raise OperatorError(
            "forbidden",
            "Origin: expected the console's own. A gateway must keep Host or set X-Forwarded-Host.",
        )
    # No form can send this type, and another site's script would need a preflight.
    if request.content_type != "application/json":
        raise OperatorError(
            "forbidden", "Content-Type: expected application/json under single sign-on"
        )
