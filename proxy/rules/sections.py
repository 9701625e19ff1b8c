"""The small sections of a rule: `errors`, `authorize` and `jwt`.

The admin listener's single sign-on extends `Jwt`. The code that verifies a token is in `tokens`.
"""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, field_validator, model_validator

from proxy.fields.network import HeaderFields, Target, WebUrl
from proxy.fields.scalars import (
    Label,
    Many,
    OptionalLabel,
    Section,
    WatchedFile,
    integer,
    optional,
    parsed,
    setting,
)
from proxy.rules.selectors import Selector
from proxy.rules.values import AnySelector


class ErrorStyle(Section):
    status: Annotated[int, integer(400, 599, "status")] | None = setting(
        None, "The status to respond with, from 400 to 599."
    )
    code: Label | None = setting(None, "The body's `code` and `error.code`.")
    type: Label | None = setting(None, "The body's `error.type`.")
    headers: HeaderFields = setting({}, "Headers to add or replace.")


class Authorize(Section):
    path: Target = setting(..., "Asked with GET and the caller's headers.")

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
    jwks_file: WatchedFile = optional("Or a file that holds them.")
    secret: Annotated[str | None, parsed(_secret, "text")] = optional(
        "Or the shared secret, for HS256.", secret=True
    )
    issuer: OptionalLabel = optional("The `iss` that a token must have.")
    audience: Many[Label] = setting([], "A token's `aud` must have one of these.")
    source: Annotated[AnySelector, AfterValidator(_header_or_cookie)] = setting(
        "header:Authorization",
        "The header or cookie that holds the token. `Bearer ` is dropped.",
        spelled="from",
    )

    @model_validator(mode="after")
    def _has_its_keys_from_one_place(self) -> Self:
        if (self.jwks_url, self.jwks_file, self.secret).count(None) != 2:
            raise ValueError("expected exactly one of jwks_url, jwks_file and secret")
        return self
