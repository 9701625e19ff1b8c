"""The `outcomes` of a rule or a probe: what a response means, by its status, headers and body.

Some backends report a declined payment with 200, or a completed one with 409. Each `Outcome`
describes such a response, and says whether to store it, free the key or put the record in doubt.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, model_validator

from proxy.bodies.forms import Unreadable
from proxy.bodies.json_paths import member
from proxy.bodies.replays import decoded
from proxy.fields.network import HeaderName, each_name_once
from proxy.fields.scalars import (
    Choice,
    Map,
    OneOrMore,
    Section,
    at_least_one,
    integer,
    optional,
    parsed,
    setting,
)
from proxy.messages import Response
from proxy.rules.values import MemberPath, Statuses

Then = Literal["store", "free", "doubt"]

ANY, ANY_TEXT = "*", "<text>"


def _text(text: str) -> str:
    if not text:
        raise ValueError("expected some text, since every body holds an empty one")
    return str(text)


_Value = Annotated[str, parsed(str, "value", type=["string", "number", "boolean"])]
_HeaderValues = Annotated[Map[HeaderName, OneOrMore[_Value]], AfterValidator(each_name_once)]
_NULL_IS_A_VALUE = BeforeValidator(lambda value: [None] if value is None else value)
_MemberValues = Map[MemberPath, Annotated[OneOrMore[_Value | None], _NULL_IS_A_VALUE]]
_SomeStatuses = Annotated[Statuses, AfterValidator(at_least_one)]


class Outcome(Section):
    status: _SomeStatuses = optional("The response has one of these statuses.")
    headers: _HeaderValues = setting(
        {}, "Each header has one of its values. A value may end in `*`."
    )
    body: _MemberValues = setting(
        {},
        "Each JSON member, such as `errors.0.code` or `items.*.status`, has one of its values. "
        '`"*"` is any but null, false or empty, and `<text>` any such string; `null` also matches '
        "an absent one.",
    )
    text: Annotated[str | None, parsed(_text, "text")] = optional("The body holds this text.")
    then: Choice[Then] = setting(..., "What such a response means.")

    @property
    def reads_body(self) -> bool:
        return bool(self.body) or self.text is not None


class ProbeOutcome(Outcome):
    store_as: Annotated[int | None, integer(200, 599, "status")] = optional(
        "In a probe: the status to store with this item, such as 402.", spelled="as"
    )

    @model_validator(mode="after")
    def _stores_what_it_gives_a_status(self) -> Self:
        if self.store_as and self.then != "store":
            raise ValueError("expected as: only beside then: store")
        return self


AnyOutcome = TypeVar("AnyOutcome", bound=Outcome)


def meaning_of(
    outcomes: Iterable[AnyOutcome], response: Response, max_bytes: int
) -> AnyOutcome | None:
    return first_match(outcomes, Content(response, max_bytes))


def first_match(outcomes: Iterable[AnyOutcome], content: "Content") -> AnyOutcome | None:
    """The first entry that matches. If an entry needs a body that cannot be read, it is a doubt."""
    for outcome in outcomes:
        try:
            if _head_matches(outcome, content.response) and _body_matches(outcome, content):
                return outcome
        except Unreadable:
            return outcome.model_copy(update={"then": "doubt"})
    return None


@dataclass
class Content:
    """A response's body, decoded and parsed only if that is needed."""

    response: Response
    max_bytes: int
    is_whole: bool = True
    was_not_json: bool = False  # It was needed as JSON, and is something else.

    @cached_property
    def plain(self) -> bytes:
        body = decoded(self.response, self.max_bytes) if self.is_whole else None
        if body is None:
            raise Unreadable("it is too large, or in an unknown encoding")
        return body

    @cached_property
    def document(self) -> tuple[Any] | None:
        """The parsed body, in a tuple so that JSON's null differs from None, which is not JSON."""
        plain = self.plain
        try:
            return (json.loads(plain, parse_int=Decimal, parse_float=Decimal),)
        except (RecursionError, InvalidOperation):
            raise Unreadable("its JSON is beyond the parser") from None
        except UnicodeDecodeError:  # It may well be JSON in another character set.
            if plain.lstrip()[:1] in (b"{", b"["):
                raise Unreadable("it is not UTF-8") from None
        except ValueError:
            pass
        self.was_not_json = True
        return None


def _head_matches(outcome: Outcome, response: Response) -> bool:
    if outcome.status is not None and response.status not in outcome.status:
        return False
    for name, wanted in outcome.headers.items():
        lower_name = name.lower().encode()
        values = [value for each, value in response.headers if each.lower() == lower_name]
        if not any(_header_is(value, each.encode()) for value in values for each in wanted):
            return False
    return True


def _header_is(value: bytes, wanted: bytes) -> bool:
    if wanted.endswith(b"*"):
        return bool(value) and value.startswith(wanted[:-1])
    return value == wanted


def _body_matches(outcome: Outcome, content: Content) -> bool:
    if outcome.text is not None and outcome.text.encode() not in content.plain:
        return False
    if not outcome.body:
        return True
    if content.document is None:
        return False
    [document] = content.document
    for path, wanted in outcome.body.items():
        values = _members_at(document, path.split("."))
        if not any(_member_is(value, each) for value in values for each in wanted):
            return False
    return True


def _members_at(value: Any, names: list[str]) -> Iterator[Any]:
    """One member, or one for each item where the path has a `*`."""
    if ANY not in names:
        yield member(value, names)
        return
    at = names.index(ANY)
    if isinstance(items := member(value, names[:at]), list):
        for item in items:
            yield from _members_at(item, names[at + 1 :])


def _member_is(value: Any, wanted: str | None) -> bool:
    if wanted is None or value is None:
        return wanted is value
    if wanted == ANY_TEXT:
        return isinstance(value, str) and bool(value)
    if isinstance(value, Decimal):
        try:
            return wanted == ANY or value == Decimal(wanted)
        except InvalidOperation:
            return False
    if wanted == ANY:
        return bool(value)
    return wanted.lower() == json.dumps(value) if isinstance(value, bool) else wanted == value
