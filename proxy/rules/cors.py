"""The `cors` section of a rule, which lets a page on another origin read errors and replays.

The backend adds CORS headers (the Fetch standard) to its own responses. It never sees the proxy's
errors, and a replay has the headers that it gave the first request, so the proxy sets these itself.
"""

import re
from dataclasses import replace
from typing import Annotated, Self

from pydantic import model_validator

from proxy.fields.scalars import ONE_OR_MORE, Boolean, Many, Section, parsed, setting
from proxy.messages import Headers, Response, joined, tokens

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
    origins: Annotated[Many[Annotated[str, parsed(_origin, "origin")]], ONE_OR_MORE] = setting(
        ..., 'The pages that may read, such as `https://shop.example`; or `"*"` for all.'
    )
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
