"""The `notify` and `retention` sections: who is told of doubts, and how long history is kept."""

import base64
import binascii
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from proxy.fields.network import WebUrl
from proxy.fields.scalars import ONE_OR_MORE, Many, Section, Ttl, choice, parsed, setting

EVENTS = ("doubt.opened", "doubt.settled", "late_success")

_PREFIX = "whsec_"
_MIN_SECRET_BYTES = 16


def _signing_secret(text: str) -> str:
    encoded = text.strip().removeprefix(_PREFIX).rstrip("=")
    encoded += "=" * (-len(encoded) % 4)
    try:
        size = len(base64.b64decode(encoded.encode(errors="replace"), validate=True))
    except binascii.Error:
        size = 0
    if size < _MIN_SECRET_BYTES:
        raise ValueError(
            f"expected {_PREFIX} and then base64 of at least {_MIN_SECRET_BYTES} bytes; "
            f"make one with: echo {_PREFIX}$(openssl rand -base64 32)"
        )
    return _PREFIX + encoded


class NotifyFields(Section):
    url: WebUrl = setting(..., "Where events are sent, by POST.", secret=True)
    secret: Annotated[str, parsed(_signing_secret, "secret")] = setting(
        ..., "Signs them, as Standard Webhooks lays down: `whsec_` and base64.", secret=True
    )
    events: Annotated[Many[Annotated[str, choice(*EVENTS)]], ONE_OR_MORE] = setting(
        list(EVENTS), "Which to send."
    )


def _each_url_once(receivers: tuple[NotifyFields, ...]) -> tuple[NotifyFields, ...]:
    if len({each.url for each in receivers}) < len(receivers):
        raise ValueError("expected each url once; list all its events in one entry")
    return receivers


Notify = Annotated[
    Many[NotifyFields],
    BeforeValidator(lambda value: [] if value is None else value),
    AfterValidator(_each_url_once),
]


class Retention(Section):
    audit: Ttl = setting("never", "When an audit entry is deleted.")
    events: Ttl = setting("7d", "When an event is deleted, once it has been delivered.")
