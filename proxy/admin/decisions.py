"""What an operator may decide. The descriptions become the OpenAPI document."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator

from proxy.admin.inputs import Input, Text, storable
from proxy.messages import HEADER_NAME, HOP_BY_HOP, Response

MAX_DECISIONS = 1000
MAX_HEADER_BYTES = 8000  # in all; many clients read no more than 8 KiB

_HEADER_VALUE = re.compile(r"[\t -~]*")
_BODILESS_STATUSES = (204, 205, 304)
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


class Strict(Input):
    model_config = ConfigDict(strict=True)


class Reasoned(Strict):
    reason: Annotated[
        str,
        Field(min_length=1, max_length=2000),
        AfterValidator(storable),
        AfterValidator(_not_blank),
    ] = Field(description="What was checked. It stays in the audit trail, unencrypted.")


class Forcible(Strict):
    force: bool = Field(False, description="Release even though `release_needs_force` is true.")


class GivenAnswer(Strict):
    status: int = Field(ge=200, le=599, description="The status that retries will get.")
    headers: dict[str, str] = Field(
        {}, description="End-to-end headers. None is added, so name a `Content-Type`."
    )
    body: str = Field("", description="The body that retries will get, in UTF-8.")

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
        if body and info.data.get("status") in _BODILESS_STATUSES:
            raise ValueError(f"expected none with status {info.data['status']}")
        return storable(body)

    def answer(self) -> Response:
        fields = [(name.encode(), value.strip().encode()) for name, value in self.headers.items()]
        return Response(self.status, fields, self.body.encode())


class Release(Forcible, Reasoned):
    pass


class Completion(GivenAnswer, Reasoned):
    pass


class Erasure(Reasoned):
    pass


class Reopening(Reasoned):
    pass


class BulkItem(Strict):
    id: Text = Field(max_length=200)


class BulkRelease(Forcible, BulkItem):
    action: Literal["release"]


class BulkCompletion(GivenAnswer, BulkItem):
    action: Literal["complete"]


class BulkOther(BulkItem):
    action: Literal["erase", "reopen"]


class Bulk(Reasoned):
    dry_run: bool = Field(False, description="Say what would happen, and change nothing.")
    decisions: list[
        Annotated[BulkRelease | BulkCompletion | BulkOther, Field(discriminator="action")]
    ] = Field(max_length=MAX_DECISIONS, description="Those on one record apply in this order.")
