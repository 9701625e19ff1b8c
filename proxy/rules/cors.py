"""Letting a page on another origin read what the proxy answers by itself (the Fetch standard)."""

import re
from dataclasses import replace
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from proxy.fields.scalars import Boolean, Many, Section, at_least_one, parsed, setting
from proxy.messages import Headers, Response, joined, tokens

ANY_ORIGIN = "*"

_EXPOSED = (b"Idempotent-Replayed", b"Retry-After", b"Age")
_EXPOSE = b"access-control-expose-headers"
# A stored answer has these for its first caller's origin.
_REPLACED = {b"access-control-allow-origin", b"access-control-allow-credentials", _EXPOSE, b"vary"}


_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _origin(text: str) -> str:
    """As a browser sends it."""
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
    origins: Annotated[
        Many[Annotated[str, parsed(_origin, "origin")]], AfterValidator(at_least_one)
    ] = setting(..., 'The pages that may read, such as `https://shop.example`; or `"*"` for all.')
    credentials: Boolean = setting(False, 'They may send cookies. Not with `"*"`.')

    @model_validator(mode="after")
    def _any_origin_stands_alone(self) -> Self:
        if ANY_ORIGIN in self.origins and self.credentials:
            raise ValueError(
                'expected a list of origins with credentials, not "*", '
                "or any site could read a shopper's answers"
            )
        if ANY_ORIGIN in self.origins and len(set(self.origins)) > 1:
            raise ValueError('expected either "*" or a list of origins, not both')
        return self

    def applied(self, response: Response, origin: str | None) -> Response:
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
    """The answer to a preflight, before `applied` says for which origin it holds."""
    headers: Headers = [
        (b"Access-Control-Allow-Methods", method),
        (b"Vary", b"Access-Control-Request-Headers"),
    ]
    if asked_headers:
        headers.append((b"Access-Control-Allow-Headers", asked_headers))
    return Response(204, headers, b"")


def _extended(names: bytes, more: tuple[bytes, ...]) -> bytes:
    present = tokens(names)
    return b", ".join(
        filter(None, (names, *(each for each in more if each.lower() not in present)))
    )
