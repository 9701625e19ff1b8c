"""What an operator may ask for, and the error that is raised when a request is refused.

The API and the `records` command parse their input with the same models. The fields' descriptions
and the names of the request bodies are public, because they become the OpenAPI document.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from proxy.doubts.decisions import Action
from proxy.messages import HEADER_NAME, HOP_BY_HOP
from proxy.rules.keys import UUID, unquoted
from proxy.rules.problems import problem_body

# Each error code, with its HTTP status and its title.
ERRORS = {
    "invalid": (400, "Invalid request"),
    "unauthorized": (401, "Token missing or wrong"),
    "forbidden": (403, "Not allowed"),
    "not_found": (404, "Not found"),
    "method_not_allowed": (405, "Method not allowed"),
    "request_timeout": (408, "Request timeout"),
    "wrong_state": (409, "Wrong state"),
    "force_required": (409, "The payment may yet happen, or did"),
    "body_too_large": (413, "Request body too large"),
    "database_unavailable": (503, "Database unavailable"),
    "authorizer_unavailable": (503, "Sign-on keys unavailable"),
}


class OperatorError(Exception):
    """A refused request. If one field is the cause, `detail` starts with that field's name."""

    def __init__(self, code: str, detail: str, **members: Any) -> None:
        super().__init__(code, detail)
        self.code, self.detail, self.members = code, detail, members


def error_body(code: str, detail: str, **members: Any) -> bytes:
    status, title = ERRORS[code]
    category = "api_error" if status >= 500 else "invalid_request_error"
    problem = problem_body(status, code, title, detail, category)
    return json.dumps(json.loads(problem) | members).encode()


# The sizes of a page and of a bulk request. They are arbitrary, but documented.
DEFAULT_LIMIT = 50
MAX_LIMIT = 1000
MAX_DECISIONS = 1000

PublicState = Literal["in_flight", "in_doubt", "completed"]
_AUDITED_ACTIONS = (*get_args(Action), "late_success", "history_loss", "resume")

# These keep an error message readable, whatever was sent. Both are arbitrary.
_MAX_ERRORS_SHOWN = 5
_MAX_MESSAGE_LENGTH = 500
# Enough for 1,000 completions with 25 headers each, and parsed in a few tens of milliseconds.
_MAX_JSON_SYNTAX_BYTES = 200_000


def storable(text: str) -> str:
    """Postgres can hold neither a NUL nor a lone surrogate, which UTF-8 cannot encode."""
    with suppress(UnicodeEncodeError):
        if b"\0" not in text.encode():
            return text
    raise ValueError("expected UTF-8 text with no NUL character")


def _reject_too_many_values(body: bytes) -> None:
    """Bounds the work of parsing JSON, by measuring what lies outside its strings.

    Long strings are cheap to parse, but millions of small values take seconds. The parser holds the
    GIL for all that time, so it would stall this process's payments even from another thread.
    """
    unescaped = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    pieces = unescaped.split(b'"', _MAX_JSON_SYNTAX_BYTES + 2)
    syntax = b'""'.join(pieces[::2]).translate(None, b" \t\r\n")
    if len(syntax) > _MAX_JSON_SYNTAX_BYTES:
        raise OperatorError("invalid", "request body: expected JSON with far fewer values")


def _time_with_zone(text: str) -> datetime:
    # In a query, the + before a zone turns into a space unless it is escaped.
    spelled = re.sub(r"(:\d\d[.,\d]*) (\d\d(:?\d\d)?)$", r"\1+\2", text.strip().upper())
    with suppress(ValueError, OverflowError):
        if (time := datetime.fromisoformat(spelled.replace(" UTC", "Z"))).tzinfo:
            return time.astimezone(UTC)
    raise ValueError("expected a time in ISO 8601 with its zone, such as 2026-03-01T09:30:00Z")


def _attempt(text: str) -> str:
    if not UUID.fullmatch(attempt := text.strip().lower()):
        raise ValueError("expected a UUID, as the backend got it in X-Idempotency-Attempt")
    return attempt


def _name_and_value(text: str) -> tuple[str, str]:
    name, _, value = (each.strip() for each in text.partition(":"))
    if not name or not value:
        raise ValueError("expected NAME:VALUE, such as order:A-17, or *:A-17 for any name")
    return name, value


def _audited_action(text: str) -> str:
    """A mistyped action would otherwise look like an empty trail."""
    if text not in _AUDITED_ACTIONS:
        raise ValueError(f"expected one of {', '.join(_AUDITED_ACTIONS)}")
    return text


Text = Annotated[str, AfterValidator(storable)]
TimeWithZone = Annotated[datetime, BeforeValidator(_time_with_zone)]
Time = TimeWithZone | None


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def parse(cls, given: bytes | Mapping[str, Any]) -> Self:
        """From JSON or from values. Raises an OperatorError that names the invalid fields."""
        try:
            if isinstance(given, bytes):
                _reject_too_many_values(given)
                return cls.model_validate_json(given)
            return cls.model_validate(given)
        except ValidationError as error:
            found = error.errors(include_url=False, include_context=False, include_input=False)
            messages = [
                f"{'.'.join(map(str, each['loc']))[:100] or 'request body'}: "
                + each["msg"].removeprefix("Value error, ")[:_MAX_MESSAGE_LENGTH]
                for each in found[:_MAX_ERRORS_SHOWN]
            ]
            raise OperatorError("invalid", "; ".join(messages)) from None


class _Filter(Input):
    key: Text | None = Field(
        None, description="A whole idempotency key. Quotes, and a UUID's letter case, do not count."
    )
    route: Text | None = Field(None, description="Only those of the route with this name.")
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_LIMIT, description="The most that a page holds.")
    cursor: str | None = Field(None, description="The `next` of the page before.")

    @model_validator(mode="before")
    @classmethod
    def _without_empty_values(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """An empty value counts as absent, since that is how a form or a script sends none."""
        return {name: value for name, value in given.items() if value not in (None, "")}

    def conditions(self) -> dict[str, Any]:
        """The fields that were given, as the store's queries take them."""
        own = ("key", "record", "limit", "cursor")
        given = {name: value for name, value in self if value is not None and name not in own}
        return {"keys": self.spellings, **given}

    @property
    def spellings(self) -> list[str]:
        """Each form in which the key may have been stored."""
        if self.key is None:
            return []
        bare = unquoted(self.key.strip())
        cases = (bare.lower(), bare.upper()) if UUID.fullmatch(bare.lower()) else ()
        return sorted({self.key, bare, *cases})


class AuditFilter(_Filter):
    record: Text | None = Field(
        None, description="Only entries on this id's key and caller, whatever the attempt."
    )
    actor: Text | None = Field(None, description="Only entries of this operator, or of `probe`.")
    action: Annotated[Text, AfterValidator(_audited_action)] | None = Field(
        None, description="Only entries with this action."
    )
    since: Time = Field(None, description="Only entries made then or later.")
    until: Time = Field(None, description="Only entries made then or earlier.")


class RecordFilter(_Filter):
    state: PublicState | None = Field(None, description="Only records in this state.")
    cause: Text | None = Field(
        None, description="Only doubts whose `doubt_reason` contains this, in any letter case."
    )
    remembered: Annotated[Text, AfterValidator(_name_and_value)] | None = Field(
        None, description="Only records with this `name:value`. The name `*` is any."
    )
    attempt: Annotated[str, AfterValidator(_attempt)] | None = Field(
        None, description="Only the record with this `X-Idempotency-Attempt`."
    )
    since: Time = Field(None, description="Only records first claimed then or later.")
    until: Time = Field(None, description="Only records first claimed then or earlier.")


MAX_HEADER_BYTES = 8000  # for all of a response's headers; many clients read no more than 8 KiB

_HEADER_VALUE = re.compile(r"[\t -~]*")
BODILESS_STATUSES = (204, 205, 304)
_RESERVED_HEADERS = {
    **dict.fromkeys(map(bytes.decode, HOP_BY_HOP), "it belongs to one connection"),
    **dict.fromkeys(("content-length", "idempotent-replayed"), "the proxy sets it"),
    **dict.fromkeys(("set-cookie", "set-cookie2"), "cookies are never replayed"),
    "content-encoding": "the body is stored as plain text",
}


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a few words on what was checked, for the audit trail")
    return text


class StrictInput(Input):
    model_config = ConfigDict(strict=True)


class WithReason(StrictInput):
    reason: Annotated[
        str,
        Field(min_length=1, max_length=2000),
        AfterValidator(storable),
        AfterValidator(_not_blank),
    ] = Field(description="What was checked. It stays in the audit trail, unencrypted.")


class WithForce(StrictInput):
    force: bool = Field(False, description="Release even though `release_needs_force` is true.")


class ResponseInput(StrictInput):
    status: int = Field(ge=200, le=599, description="The status that retries will get.")
    headers: dict[str, str] = Field(
        {}, description="End-to-end headers. None is added, so name a `Content-Type`."
    )
    body: str = Field(
        "",
        description="The body that retries will get, in UTF-8. Here and in the headers, `{key}`, "
        "`{attempt}` and the names of remembered values, such as `{order}`, are filled in.",
    )

    @field_validator("headers")
    @classmethod
    def _cannot_break_framing(cls, headers: dict[str, str]) -> dict[str, str]:
        if sum(len(name) + len(value) + 4 for name, value in headers.items()) > MAX_HEADER_BYTES:
            raise ValueError(f"expected at most {MAX_HEADER_BYTES} bytes in all")
        for name, value in headers.items():
            if not HEADER_NAME.fullmatch(name):
                raise ValueError(f"{name[:100]!a} is not a header's name")
            if why := _RESERVED_HEADERS.get(name.lower()):
                raise ValueError(f"leave out {name}: {why}")
            if not _HEADER_VALUE.fullmatch(value):
                raise ValueError(f"expected one line of printable ASCII in {name}")
        if len({name.lower() for name in headers}) < len(headers):
            raise ValueError("expected each name once")
        return headers

    @field_validator("body")
    @classmethod
    def _suits_the_status(cls, body: str, info: ValidationInfo) -> str:
        if body and info.data.get("status") in BODILESS_STATUSES:
            raise ValueError(f"expected none with status {info.data['status']}")
        return storable(body)


class Release(WithForce, WithReason):
    pass


class Completion(ResponseInput, WithReason):
    pass


class Erasure(WithReason):
    pass


class Reopening(WithReason):
    pass


class Resumption(WithReason):
    pass


class BulkItem(StrictInput):
    id: Text = Field(max_length=200)


class BulkRelease(WithForce, BulkItem):
    action: Literal["release"]


class BulkCompletion(ResponseInput, BulkItem):
    action: Literal["complete"]


class BulkOther(BulkItem):
    action: Literal["erase", "reopen"]


class Bulk(WithReason):
    dry_run: bool = Field(False, description="Say what would happen, and change nothing.")
    decisions: list[
        Annotated[BulkRelease | BulkCompletion | BulkOther, Field(discriminator="action")]
    ] = Field(max_length=MAX_DECISIONS, description="Those on one record apply in this order.")
