"""The `admin` section: the second listener, and who may use it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from proxy.config.errors import MIN_TOKEN_LENGTH
from proxy.fields.network import Listen, Tls
from proxy.fields.scalars import (
    Choice,
    Label,
    Map,
    OneOrMore,
    Section,
    parsed,
    setting,
)
from proxy.rules.sections import Jwt
from proxy.rules.values import MemberPath

OperatorRole = Literal["read", "decide"]

RESERVED_ACTORS = frozenset({"probe", "proxy"})  # The audit's names for automatic decisions.


def _token(text: str) -> str:
    token = text.strip()
    if len(token) < MIN_TOKEN_LENGTH or not re.fullmatch(r"[ -~]+", token):
        raise ValueError(
            f"expected a token of at least {MIN_TOKEN_LENGTH} printable ASCII characters; "
            "make one with: openssl rand -hex 24"
        )
    return token


_Token = Annotated[str, parsed(_token, "token")]


class OperatorToken(Section):
    token: _Token = setting(..., "The bearer token.", secret=True)
    role: Choice[OperatorRole] = setting(
        "decide", "`read` can only look at records. `decide` can also change them."
    )


def _with_or_without_role(value: Any) -> Any:
    """A token that stands alone is checked here, so that its error has the location as written."""
    return {"token": _token(value)} if isinstance(value, str) else value


_AnyToken = Annotated[OperatorToken, BeforeValidator(_with_or_without_role, _Token | OperatorToken)]


class SignOnFields(Jwt):
    name: MemberPath = setting("sub", "The claim that names an operator in the audit trail.")
    decide: dict[MemberPath, OneOrMore[Label]] = setting(
        {},
        "The claims that give an operator the `decide` role. Each must equal or contain one of "
        "the values given here. Other operators get `read`.",
    )

    @model_validator(mode="after")
    def _is_meant_for_operators(self) -> Self:
        if self.secret is None and not self.audience:
            raise ValueError(
                "expected an audience, or any token of this issuer would do, a shopper's too"
            )
        return self


class Admin(Section):
    listen: Listen = setting(
        "127.0.0.1:8081", "Where health checks, metrics, the API and the console are served."
    )
    tls: Tls | None = setting(None, "Serve the admin listener over TLS.")
    tokens: Map[Label, _AnyToken] = setting(
        {},
        f"Each operator's name, as the audit shows it, and bearer token of {MIN_TOKEN_LENGTH} "
        "characters or more, alone or with a `role`.",
        secret=True,
    )
    jwt: SignOnFields | None = setting(
        None,
        "Single sign-on for operators. Without this or `tokens`, the API and the console are off.",
    )

    @property
    def has_operators(self) -> bool:
        return bool(self.tokens or self.jwt)

    @field_validator("tokens")
    @classmethod
    def _one_name_each(cls, tokens: dict[str, OperatorToken]) -> dict[str, OperatorToken]:
        if len({each.token for each in tokens.values()}) < len(tokens):
            raise ValueError("expected a different token for each name, for the audit's sake")
        if tokens.keys() & RESERVED_ACTORS:
            raise ValueError("expected names other than probe and proxy, which the audit uses")
        return tokens
