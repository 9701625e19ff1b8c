"""The `probe` section of a rule: how to ask whether a payment that is in doubt took effect.

A probe is either an HTTP request or a SQL query. The code that runs it is in proxy/doubts.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import field_validator, model_validator

from proxy.fields.network import BaseUrl, DatabaseUrl, HeaderFields, SentHeaderName, Target
from proxy.fields.scalars import (
    Boolean,
    Choice,
    Duration,
    Many,
    Section,
    choice,
    integer,
    one_of,
    optional,
    parsed,
    setting,
)
from proxy.rules.outcomes import ProbeOutcome
from proxy.rules.values import JsonTemplate, MemberPath
from proxy.templates import PLACEHOLDER, names_in

_HTTP_FIELDS = ("method", "url", "path", "headers", "body", "borrow", "host", "pick")
_NOT_IN_ANSWER = ("set-cookie", "set-cookie2", "content-encoding", "idempotent-replayed")

ITEM = "item"
ANSWER_PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_-]*(?:\.[^{}]*)?)\}")


def _sql(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a query, such as SELECT id FROM payments WHERE key = {key}")
    return text.strip()


class Answer(Section):
    headers: HeaderFields = setting(
        {},
        "Headers of the stored response, such as `Location`. Placeholders are filled in as text.",
    )
    body: JsonTemplate = setting(
        None,
        "The body of the stored response, as JSON. A placeholder that stands alone keeps its "
        "type. With a `Content-Type` other than JSON, give a string, which is stored as it is. "
        "If absent, the body is empty.",
    )

    @model_validator(mode="after")
    def _can_be_replayed(self) -> Self:
        for name in self.headers:
            if name.lower() in _NOT_IN_ANSWER:
                raise ValueError(f"expected no {name}, which cannot be stored for a replay")
        for name in names_in([self.headers, self.body], ANSWER_PLACEHOLDER):
            first, *path = name.split(".")
            if path and (first != ITEM or "" in path):
                raise ValueError(
                    f"expected a member of the item, as in {{item.id}}, not {{{name}}}"
                )
        if not (self.is_text or self.body is None or "json" in (self.content_type or "json")):
            raise ValueError("expected a text as the body, since its Content-Type is not JSON")
        return self

    @property
    def content_type(self) -> str | None:
        return next(
            (v.lower() for k, v in self.headers.items() if k.lower() == "content-type"), None
        )

    @property
    def is_text(self) -> bool:
        return isinstance(self.body, str) and "json" not in (self.content_type or "json")


class Probe(Section):
    method: Annotated[str, choice("GET", "POST", "QUERY")] = setting(
        "GET", "The probe's HTTP method."
    )
    url: BaseUrl = optional("The server to ask, if it is not the backend.", secret=True)
    path: Target = optional(
        "The path and query to request. `{key}`, `{attempt}` and `remember` names are filled in "
        "here, and in `headers`, `body` and `sql`. Together they must identify one operation of "
        "one caller.",
        if_absent="",
    )
    headers: HeaderFields = setting({}, "Headers to send, such as a credential.", secret=True)
    body: JsonTemplate = setting(
        None, "The request body, sent as JSON. Placeholders are filled in as strings.", secret=True
    )
    borrow: Many[SentHeaderName] = setting(
        [],
        "Headers to copy from the caller's retry, such as its credential. The probe then runs "
        "only when a retry arrives.",
    )
    host: Choice[Literal["upstream", "payment"]] = setting(
        "payment",
        "Which `Host` to send, unless `headers` or `url` names one. `upstream` is that of "
        "`upstream.url`, and `payment` the one that the payment was forwarded with.",
    )
    database_url: DatabaseUrl = optional("The backend's own Postgres, for `sql`.", secret=True)
    sql: Annotated[str | None, parsed(_sql, "query")] = optional(
        "A read-only query to run in place of an HTTP request. Placeholders are bound as text, "
        "and each row is an item."
    )
    pick: MemberPath | None = setting(
        None,
        "The part of a JSON response that is the payment: `data.0`, or `data.*` for each item.",
    )
    outcomes: Many[ProbeOutcome] = setting(
        [],
        "Conditions that say what each item means. If you set any, an item that matches none "
        "leaves the record in doubt. A probe for a capture, refund or cancellation needs them.",
    )
    status: Annotated[int, integer(200, 599, "status")] = setting(
        200, "The status to store with a payment that was found."
    )
    answer: Answer | None = setting(
        None,
        "What a retry gets in place of the item. `{item.id}` and the item's other members are "
        "filled in, as are `{key}`, `{attempt}` and `remember` names.",
    )
    absent_after: Duration | None = setting(
        None,
        "If a payment is still not found this long after `deadline`, its key is freed. Without "
        "this setting, a probe never frees a key.",
    )
    control: Boolean = setting(
        True,
        "Test the probe before trusting it. It must not find a made-up payment. Before it frees "
        "a key, or settles a doubt from another `upstream.url`, it must also find a known "
        "payment.",
    )
    rate: Annotated[int, integer(1, 10**6)] | None = setting(
        None, "The most requests or queries in a second, for each worker."
    )

    @field_validator("path")
    @classmethod
    def _has_whole_placeholders(cls, path: str) -> str:
        if re.search(r"[{}]", PLACEHOLDER.sub("", path)):
            raise ValueError("expected braces only around a name, as in {key}")
        return path

    @model_validator(mode="after")
    def _is_either_http_or_sql(self) -> Self:
        if self.sql or self.database_url:
            if not (self.sql and self.database_url):
                raise ValueError("expected database_url and sql together")
            if unused := [name for name in _HTTP_FIELDS if name in self.model_fields_set]:
                raise ValueError(f"expected no {one_of(unused)} beside sql")
        elif not (self.path or self.url):
            raise ValueError("path is missing; expected a path to ask, or database_url and sql")
        if self.body is not None and self.method == "GET":
            raise ValueError("expected no body with GET; add method: POST")
        if {name.lower() for name in self.borrow} & {name.lower() for name in self.headers}:
            raise ValueError("expected each header in either headers or borrow, not both")
        return self

    @property
    def sends_payments_host(self) -> bool:
        """`host` applies only if the probe asks the backend and names no `Host` of its own."""
        has_own_host = self.url or self.sql or "host" in map(str.lower, self.headers)
        return self.host == "payment" and not has_own_host
