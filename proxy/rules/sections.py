"""The small sections of a rule: `errors`, `authorize`, `jwt` and `cors`.

The admin listener's single sign-on extends `Jwt`. The code that verifies a token is in `tokens`.

`cors` lets a page on another origin read errors and replays. The backend adds CORS headers to its
own responses. But it never sees the proxy's errors, and a replay has the headers that it gave the
first request, so the proxy sets these itself.
"""

import re
from typing import Annotated, Self

from msgspec.structs import replace
from pydantic import AfterValidator, field_validator, model_validator

from proxy.fields.network import HeaderFields, Target, WebUrl
from proxy.fields.scalars import (
    Boolean,
    Label,
    Many,
    OneOrMore,
    OptionalLabel,
    Section,
    WatchedFile,
    integer,
    optional,
    parsed,
    setting,
)
from proxy.messages import Headers, Response, joined, tokens
from proxy.rules.selectors import Selector
from proxy.rules.values import AnySelector


class ErrorStyle(Section):
    status: Annotated[int, integer(400, 599, "status")] | None = setting(
        None, "The status to respond with, from 400 to 599."
    )
    code: Label | None = setting(None, "The body's `code` and `error.code`.")
    type: Label | None = setting(None, "The body's `error.type`, and `{type}` in `error_body`.")
    headers: HeaderFields = setting({}, "Headers to add or replace.")


class Authorize(Section):
    path: Target = setting(
        ..., "The path that the proxy sends a GET to, with the caller's headers."
    )

    @field_validator("path")
    @classmethod
    def _is_fixed(cls, path: str) -> str:
        if re.search(r"[{}]", path):
            raise ValueError("expected a fixed path; no {name} is filled in here")
        return path


def _secret(text: str) -> str:
    if not text.strip():
        raise ValueError("expected the issuer's secret, but it is empty")
    if "-----BEGIN" in text:
        raise ValueError("expected a shared secret, not a PEM key; use jwks_url or jwks_file")
    return str(text)


def _header_or_cookie(selector: Selector) -> Selector:
    if selector.source not in ("header", "cookie"):
        raise ValueError("expected header:NAME or cookie:NAME")
    return selector


class Jwt(Section):
    jwks_url: WebUrl = optional("Where the issuer publishes its keys.", secret=True)
    jwks_file: WatchedFile = optional("A file that holds the keys, in place of `jwks_url`.")
    secret: Annotated[str | None, parsed(_secret, "text")] = optional(
        "A shared secret for HS256, HS384 and HS512, in place of `jwks_url`.", secret=True
    )
    issuer: OptionalLabel = optional("The `iss` that a token must have.")
    audience: Many[Label] = setting(
        [], "A token's `aud`, or its `client_id` if it has no `aud`, must have one of these."
    )
    source: Annotated[AnySelector, AfterValidator(_header_or_cookie)] = setting(
        "header:Authorization",
        "The header or cookie that holds the token, with or without `Bearer` or `DPoP` before it.",
        spelled="from",
    )

    @model_validator(mode="after")
    def _has_its_keys_from_one_place(self) -> Self:
        if (self.jwks_url, self.jwks_file, self.secret).count(None) != 2:
            raise ValueError("expected exactly one of jwks_url, jwks_file and secret")
        return self

    def __hash__(self) -> int:
        """Verified tokens are cached by this. A subclass may have fields that cannot be hashed."""
        return hash((self.jwks_url, self.jwks_file, self.secret, self.issuer, self.audience))


ANY_ORIGIN = "*"

_EXPOSED = (b"Idempotent-Replayed", b"Retry-After", b"Age")
_EXPOSE = b"access-control-expose-headers"
# A stored response has these for the origin of the first request.
_REPLACED = {b"access-control-allow-origin", b"access-control-allow-credentials", _EXPOSE, b"vary"}

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _origin(text: str) -> str:
    """Spells an origin as a browser does in the `Origin` header."""
    if text.strip() == ANY_ORIGIN:
        return ANY_ORIGIN
    if not (found := _ORIGIN.fullmatch(text.strip().lower())):
        raise ValueError(
            'expected "*" or an origin such as https://shop.example, in ASCII, '
            "with no path and no wildcard"
        )
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


class Cors(Section):
    origins: OneOrMore[Annotated[str, parsed(_origin, "origin")]] = setting(
        ..., 'The origins to allow, such as `https://shop.example`, or `"*"` for all.'
    )
    credentials: Boolean = setting(
        False, 'Allow requests with cookies. This cannot be used with `"*"`.'
    )

    @model_validator(mode="after")
    def _any_origin_stands_alone(self) -> Self:
        if ANY_ORIGIN in self.origins and self.credentials:
            raise ValueError(
                'expected a list of origins with credentials, not "*", '
                "or any site could read a shopper's responses"
            )
        if ANY_ORIGIN in self.origins and len(set(self.origins)) > 1:
            raise ValueError('expected either "*" or a list of origins, not both')
        return self

    def applied(self, response: Response, origin: str | None) -> Response:
        """The response with the CORS headers that a request from this origin should get."""
        headers = [field for field in response.headers if field[0].lower() not in _REPLACED]
        headers.append((b"Vary", _extended(joined(response.headers, b"vary"), (b"Origin",))))
        allowed = ANY_ORIGIN if ANY_ORIGIN in self.origins else origin
        if allowed is not None and allowed in self.origins:
            exposed = _extended(joined(response.headers, _EXPOSE), _EXPOSED)
            headers.append((b"Access-Control-Allow-Origin", allowed.encode()))
            headers.append((b"Access-Control-Expose-Headers", exposed))
            if self.credentials:
                headers.append((b"Access-Control-Allow-Credentials", b"true"))
        return replace(response, headers=headers)


def preflight(method: bytes, asked_headers: bytes) -> Response:
    """The response to a preflight. `Cors.applied` must still add the allowed origin."""
    headers: Headers = [
        (b"Access-Control-Allow-Methods", method),
        (b"Vary", b"Access-Control-Request-Headers"),
    ]
    if asked_headers:
        headers.append((b"Access-Control-Allow-Headers", asked_headers))
    return Response(204, headers, b"")


def _extended(names: bytes, more: tuple[bytes, ...]) -> bytes:
    """A header's list of names, with those of `more` that it lacks."""
    present = tokens(names)
    missing = [each for each in more if each.lower() not in present]
    return b", ".join([names, *missing] if names else missing)
