"""What an operator may ask for. The descriptions become the OpenAPI document."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from proxy.admin.refusals import Refusal
from proxy.rules.keys import UUID, unquoted
from proxy.store.search import SearchQuery

DEFAULT_LIMIT = 50
MAX_LIMIT = 1000

PublicState = Literal["in_flight", "in_doubt", "completed"]

_FAULTS_SHOWN = 5
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")  # Postgres can hold neither


def storable(text: str) -> str:
    if _NOT_TEXT.search(text):
        raise ValueError("expected UTF-8 text with no NUL character")
    return text


def _moment(text: str) -> datetime:
    # In a query, the + before a zone turns into a space unless it is escaped.
    spelled = re.sub(r"(:\d\d[.,\d]*) (\d\d(:?\d\d)?)$", r"\1+\2", text.strip().upper())
    with suppress(ValueError, OverflowError):
        if (moment := datetime.fromisoformat(spelled.replace(" UTC", "Z"))).tzinfo:
            return moment.astimezone(UTC)
    raise ValueError("expected a time in ISO 8601 with its zone, such as 2026-03-01T09:30:00Z")


def _attempt(text: str) -> str:
    if not UUID.fullmatch(attempt := text.strip().lower()):
        raise ValueError("expected a UUID, as the backend got it in X-Idempotency-Attempt")
    return attempt


def _name_and_value(text: str) -> str:
    name, _, value = (each.strip() for each in text.partition(":"))
    if not name or not value:
        raise ValueError("expected NAME:VALUE, such as order:A-17, or *:A-17 for any name")
    return f"{name}:{value}"


Text = Annotated[str, AfterValidator(storable)]
Moment = Annotated[datetime, BeforeValidator(_moment)]


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, given: bytes | Mapping[str, Any]) -> Self:
        """From JSON or from values. Raises a Refusal that names the faulty fields."""
        try:
            if isinstance(given, bytes):
                return cls.model_validate_json(given)
            return cls.model_validate(given)
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc']))[:100] or 'request body'}: "
                + fault["msg"].removeprefix("Value error, ")
                for fault in error.errors()[:_FAULTS_SHOWN]
            ]
            raise Refusal("invalid", "; ".join(faults)) from None


class AuditFilter(Input):
    key: Text | None = Field(
        None, description="A whole idempotency key. Quotes, and a UUID's letter case, do not count."
    )
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_LIMIT, description="The most that a page holds.")
    cursor: str | None = Field(None, description="The `next` of the page before.")

    @property
    def spellings(self) -> list[str]:
        """Each form in which the key may have been stored."""
        if self.key is None:
            return []
        bare = unquoted(self.key.strip())
        cases = (bare.lower(), bare.upper()) if UUID.fullmatch(bare.lower()) else ()
        return sorted({self.key, bare, *cases})


class RecordFilter(AuditFilter):
    state: PublicState | None = Field(None, description="Only records in this state.")
    route: Text | None = Field(None, description="Only records of the route with this name.")
    remembered: Annotated[Text, AfterValidator(_name_and_value)] | None = Field(
        None, description="Only open records with this `name:value`. The name `*` is any."
    )
    attempt: Annotated[str, AfterValidator(_attempt)] | None = Field(
        None, description="Only the open record with this `X-Idempotency-Attempt`."
    )
    since: Moment | None = Field(None, description="Only records first claimed then or later.")
    until: Moment | None = Field(None, description="Only records first claimed then or earlier.")

    def sought(self) -> SearchQuery:
        name, _, value = (self.remembered or "").partition(":")
        shared = self.model_dump(include={"state", "route", "attempt", "since", "until"})
        return SearchQuery(self.spellings, remembered=(name, value) if name else None, **shared)
