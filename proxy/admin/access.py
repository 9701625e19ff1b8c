"""Who may call the API, and how its errors become responses.

An operator sends one of `admin.tokens` as a bearer token. Or, with single sign-on, a gateway such
as oauth2-proxy signs the operator in and passes on a JWT that names them. The `guard` middleware
checks this before every endpoint, and lets only the role `decide` make a POST.
"""

import hmac
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from hashlib import sha256
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiMapping

from proxy.admin.context import CONTEXT
from proxy.admin.inputs import OperatorError
from proxy.admin.operators import Operator
from proxy.config.admin import RESERVED_ACTORS, OperatorRole, OperatorToken, SignOnFields
from proxy.doubts.decisions import MAYBE_RECORDED
from proxy.errors import Problem
from proxy.http.client import OutboundClient
from proxy.rules.tokens import Verifier, claim, claim_texts
from proxy.store import Unavailable

_MAX_NAME_LENGTH = 320  # the longest that an e-mail address can be


class SignOn:
    """Verifies the JWTs of single sign-on, and keeps the issuer's keys between requests."""

    def __init__(self) -> None:
        self._client = OutboundClient()
        self._verifier = Verifier(self._client.fetch)
        self._fields: SignOnFields | None = None

    async def identify(
        self, fields: SignOnFields, headers: MultiMapping[str]
    ) -> tuple[str, OperatorRole] | None:
        """The operator's name and role, or None if the request has no valid token."""
        if fields is not self._fields:  # The configuration was reloaded.
            self._fields = fields
            self._verifier.apply([fields])
        try:
            claims = await self._verifier.claims(fields, headers)
        except Problem as problem:
            if problem.code == "token_invalid":
                return None
            raise OperatorError(
                problem.code, "admin.jwt: the issuer's keys cannot be read"
            ) from None
        name = "".join(claim_texts(claims, fields.name)).strip()
        if not name or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
            raise OperatorError(
                "unauthorized", f"admin.jwt: expected a name in the claim {fields.name}"
            )
        if name.casefold() in RESERVED_ACTORS:
            raise OperatorError(
                "forbidden", f"The audit trail keeps the name {name} for the proxy."
            )
        holds = [_has_one_of(claims, path, values) for path, values in fields.decide.items()]
        return name, "decide" if holds and all(holds) else "read"

    def close(self) -> None:
        self._verifier.apply([])
        self._client.close()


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


def _has_one_of(claims: Mapping[str, Any], path: str, values: tuple[str, ...]) -> bool:
    found = claim(claims, path)
    items = found if isinstance(found, list) else [found]
    return any(text in values for item in items for text in claim_texts([item], "0"))


OPERATOR = web.RequestKey("operator", Operator)
_SIGN_ON = web.AppKey("sign_on", SignOn)

API_IS_OFF = "The API and the console are off, because there is no admin.tokens or admin.jwt."


async def with_sign_on(app: web.Application) -> AsyncIterator[None]:
    with closing(SignOn()) as app[_SIGN_ON]:
        yield


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        name, role = await _identify(request)
        if request.method == "POST" and role != "decide":
            raise OperatorError("forbidden", f"{name} has the role {role}, which cannot decide.")
        context = request.app[CONTEXT]
        request[OPERATOR] = Operator(name, role, context.store, context.settings)
        response = await handler(request)
    except OperatorError as error:
        response = error_response(error)
    except Unavailable as error:
        response = error_response(_outage(request, error))
    except web.HTTPNotFound:
        response = error_response(
            OperatorError("not_found", "No such endpoint. See /api/openapi.json.")
        )
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        response = error_response(
            OperatorError("method_not_allowed", f"This endpoint takes {allowed}.")
        )
        response.headers["Allow"] = allowed
    response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
    return response


def error_response(error: OperatorError) -> web.Response:
    return web.Response(
        status=error.status,
        body=error.body(),
        content_type="application/problem+json",
        headers={"WWW-Authenticate": "Bearer"} if error.status == 401 else None,
    )


async def _identify(request: web.Request) -> tuple[str, OperatorRole]:
    admin = request.app[CONTEXT].settings.admin
    if not admin.has_operators:
        raise OperatorError("not_found", API_IS_OFF)
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    name = _name_of_token(admin.tokens, token.strip())
    if name is not None and scheme.lower() == "bearer":
        return name, admin.tokens[name].role
    if admin.jwt and (person := await request.app[_SIGN_ON].identify(admin.jwt, request.headers)):
        if request.method == "POST":
            _refuse_cross_site(request)
        return person
    if admin.jwt and not admin.tokens:
        raise OperatorError(
            "unauthorized", f"admin.jwt: expected a valid token in {admin.jwt.source}"
        )
    raise OperatorError("unauthorized", "Authorization: expected Bearer and one of admin.tokens")


def _name_of_token(tokens: Mapping[str, OperatorToken], offered: str) -> str | None:
    """Compares digests, and all of them, so that timing reveals nothing, not even a length."""
    digest = sha256(offered.encode(errors="surrogateescape")).digest()
    names = [
        name
        for name, each in tokens.items()
        if hmac.compare_digest(sha256(each.token.encode()).digest(), digest)
    ]
    return names[0] if names else None


def _outage(request: web.Request, error: Unavailable) -> OperatorError:
    detail = f"The database is unavailable ({error})."
    if request.method == "POST" and error.maybe_committed:
        detail += MAYBE_RECORDED
    return OperatorError("database_unavailable", detail)
