"""Rules: what the configuration says about each route, resolved and ready to apply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from proxy.core.cors import Cors
from proxy.core.keying import Keying, mark_of, spelled
from proxy.core.outcomes import Outcome
from proxy.core.paths import PathPattern
from proxy.core.selectors import VOUCHED, Selector
from proxy.core.terms import Terms

Mode = Literal["enforce", "shadow", "off"]
ScopeRequired = bool | Literal["with_cookies"]

_CREDENTIALS = [
    Selector("header", name) for name in ("authorization", "x-api-key", "api-key", "cookie")
]


@dataclass(frozen=True, slots=True)
class ErrorStyle:
    """A route's own way to word one of the proxy's errors."""

    status: int | None = None
    code: str | None = None
    type: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TokenCheck:
    """Where a JWT is, and what makes it good. Its keys come from one of the first three."""

    jwks_url: str | None = None
    jwks_file: Path | None = None
    secret: str | None = field(default=None, repr=False)
    issuer: str | None = None
    audience: tuple[str, ...] = ()  # any of these
    source: Selector = Selector("header", "authorization")  # noqa: RUF009


@dataclass(frozen=True, slots=True)
class Probe:
    """Asks by HTTP, or with `sql`. Templates hold {key}, {attempt} and remembered names."""

    path: str = ""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    pick: str | None = None
    status: int = 200
    absent_after_s: float | None = None
    method: str = "GET"
    url: str | None = None  # None for the backend
    body: Any = field(default=None, repr=False)  # JSON; None for no body
    host: Literal["upstream", "payment"] = "upstream"
    borrow: tuple[str, ...] = ()  # the names of headers
    outcomes: tuple[Outcome, ...] = ()
    control: bool = False
    rate: int | None = None  # the most questions in a second
    database_url: str | None = field(default=None, repr=False)
    sql: str | None = None


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    pattern: PathPattern
    methods: frozenset[str]
    mode: Mode
    keying: Keying
    required: bool
    max_key_length: int
    scope_required: ScopeRequired
    terms: Terms
    wait_s: float
    timeout_s: float
    store_statuses: frozenset[int]
    doubt_statuses: frozenset[int]  # those named by number or by class
    replay_merge: Mapping[str, Any]
    errors: Mapping[str, ErrorStyle]
    remember: Mapping[str, Selector]
    probe: Probe | None
    authorize_path: str | None
    also_look_up: Keying | None = None
    doubts_server_errors: bool = False  # `doubt_statuses` has `server_errors`
    outcomes: tuple[Outcome, ...] = ()
    jwt: TokenCheck | None = None
    cors: Cors | None = None
    error_body: Mapping[str, Any] = field(default_factory=dict)
    lookup: PathPattern | None = None  # it has a {key}
    ask_unencoded: bool = True
    is_fallback: bool = False  # the route `unmatched`
    place: str = ""  # the file and line of the route, for messages

    @cached_property
    def keyings(self) -> tuple[Keying, ...]:
        return (self.keying, self.also_look_up) if self.also_look_up else (self.keying,)

    @cached_property
    def stored_schemes(self) -> tuple[str, ...]:
        return tuple(each.stored(self.pattern) for each in self.keyings)

    @cached_property
    def scheme_marks(self) -> tuple[str, ...]:
        return tuple(map(mark_of, self.stored_schemes))

    @cached_property
    def keying_mark(self) -> str:
        return self.scheme_marks[0]

    def lacks_for(self, scheme: Keying) -> str | None:
        """The field that this rule would need in order to work out a scheme's ids, if any."""
        for selector in scheme.vouched_selectors:
            if selector.source == "jwt" and self.jwt is None:
                return "jwt"
            if selector.source != "jwt" and self.authorize_path is None:
                return "authorize"
        return None

    @cached_property
    def scope_selectors(self) -> frozenset[Selector]:
        """All that divides records, under either keying."""
        return frozenset(each for keying in self.keyings for each in keying.scope_parts.values())

    @cached_property
    def body_fields(self) -> tuple[str, ...]:
        return tuple(each.name for each in self._selectors if each.source == "body")

    @cached_property
    def vouched_selectors(self) -> tuple[Selector, ...]:
        return tuple(each for each in self._selectors if each.source in VOUCHED)

    @cached_property
    def tenant_selectors(self) -> tuple[Selector, ...]:
        """What tells callers apart by the head alone, before anything is read or verified."""
        scope = self.keying.scope
        in_head = [each for each in scope if each.source not in ("body", *VOUCHED)]
        if any(each.source in VOUCHED for each in scope):
            in_head += [self.jwt.source] if self.jwt else _CREDENTIALS
        return tuple(in_head)

    @cached_property
    def remembered_from(self) -> dict[str, str]:
        return {name: spelled(each, self.pattern) for name, each in self.remember.items()}

    @cached_property
    def _selectors(self) -> list[Selector]:
        return sorted({*self.keying.selectors, *self.remember.values()})
