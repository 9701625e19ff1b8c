"""Everything in a file but its rules. The descriptions become the reference page."""

import base64
import binascii
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, InstanceOf, ValidationInfo, field_validator

from proxy.config.admin import Admin
from proxy.fields.network import DatabaseUrl, Listen, Tls, UpstreamUrl, WebUrl
from proxy.fields.scalars import (
    Boolean,
    Choice,
    Count,
    Duration,
    Entries,
    Folder,
    Many,
    OneOrMore,
    Period,
    ReadableFile,
    Section,
    Size,
    Ttl,
    choice,
    integer,
    optional,
    parsed,
    setting,
)
from proxy.rules.rule import Rule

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
        ...,
        "The secret that signs events, as in Standard Webhooks: `whsec_` followed by base64.",
        secret=True,
    )
    events: OneOrMore[Annotated[str, choice(*EVENTS)]] = setting(
        list(EVENTS), "Which events to send."
    )


def _each_url_once(receivers: tuple[NotifyFields, ...]) -> tuple[NotifyFields, ...]:
    if len({each.url for each in receivers}) < len(receivers):
        raise ValueError("expected each url once; list all its events in one entry")
    return receivers


Notify = Annotated[Entries[NotifyFields], AfterValidator(_each_url_once)]


class Retention(Section):
    audit: Ttl = setting("never", "How long an audit entry is kept.")
    events: Ttl = setting("7d", "How long an event is kept, once it has been delivered.")


def _encryption_key(text: str) -> bytes:
    if not re.fullmatch(r"[A-Za-z0-9+/_-]{43}=?", text.strip()):
        raise ValueError("expected base64 of 32 bytes; make a key with: openssl rand -base64 32")
    return base64.urlsafe_b64decode(text.strip().removesuffix("=") + "=")


class Upstream(Section):
    url: UpstreamUrl = setting(
        ...,
        "The backend's address: `http://host:port`, `https://host:port` or `unix:/path`. If an "
        "HTTP URL has a path, it is added in front of each request's path.",
    )
    host: Choice[Literal["keep", "rewrite"]] = setting(
        "keep", "`keep` passes on each caller's `Host`; `rewrite` sends that of `url`."
    )
    connect_timeout: Period = setting("5s", "The longest that opening a connection may take.")
    keepalive: Duration = setting(
        "1s",
        "How long an idle connection is kept. Keep it below the backend's own limit. With `0s`, "
        "connections are never reused.",
    )
    ca_file: ReadableFile | None = setting(
        None, "For `https`: the authorities to trust, as PEM. If absent, the system's."
    )
    cert_file: ReadableFile | None = setting(None, "For `https`: a client certificate, as PEM.")
    key_file: ReadableFile | None = setting(None, "Its private key, unless `cert_file` holds it.")

    @field_validator("ca_file", "cert_file", "key_file")
    @classmethod
    def _is_used(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        if path and not info.data.get("url", "https:").startswith("https:"):
            raise ValueError("expected only beside an https:// url")
        if path and info.field_name == "key_file" and info.data.get("cert_file", path) is None:
            raise ValueError("expected only beside a cert_file")
        return path


class DatabaseSection(Section):
    url: DatabaseUrl = optional(
        "A `postgresql://` URL, which may name several hosts. If absent, an embedded Postgres "
        "runs, private to this machine. An empty value is an error.",
        secret=True,
    )
    data_dir: Folder | None = setting(
        None,
        "Where the embedded Postgres keeps its data. If absent, the platform's data folder for "
        "the user; for root, the system's.",
    )
    timeout: Period = setting("5s", "The longest that a request waits for one database step.")
    lease: Period = setting(
        "15s", "How long a proxy may be silent before its running attempts go into doubt."
    )
    migrate: Boolean = setting(True, "Apply migrations at start. Safe when several proxies start.")
    pooler: Boolean = setting(False, "Set it behind PgBouncer in transaction mode.")


class Limits(Section):
    request_body: Size = setting("10MiB", "The largest body of a guarded request.")
    response_body: Size = setting("10MiB", "The largest response that is stored for replay.")
    header: Size = setting("64KiB", "The largest header, on any request.")
    read_timeout: Period = setting(
        "30s",
        "How long a caller has to send a guarded request, or to read each piece of a response.",
    )
    in_flight: Count = setting(
        2048, "The most guarded requests in one worker, including duplicates that wait."
    )
    buffered: Size = setting(
        "256MiB",
        "The memory that one worker may use for guarded requests' bodies, their responses, and "
        "large request heads.",
    )
    recent_claims: Count = setting(
        100_000, "How many claims each worker remembers, to put back if the database loses them."
    )


class Encryption(Section):
    keys: Many[Annotated[bytes, parsed(_encryption_key, "key")]] = setting(
        [],
        "Each is base64 of 32 bytes. The first encrypts stored responses and remembered values; "
        "any of them decrypts.",
        secret=True,
    )


class Log(Section):
    format: Choice[Literal["auto", "json", "text"]] = setting(
        "auto", "`auto` is text on a terminal and JSON elsewhere."
    )
    level: Choice[Literal["debug", "info", "warning", "error"]] = setting(
        "info", "The least severe event that is logged."
    )


class Service(Section):
    unmatched: Choice[Literal["pass", "guard"]] = setting(
        "guard",
        "What happens to a POST, PATCH, PUT or DELETE that matches no route but has a key in a "
        "header. `guard` applies `defaults` to it, and `pass` forwards it unguarded.",
    )
    listen: Listen = setting("127.0.0.1:8080", "Where callers connect. Port 0 picks a free one.")
    tls: Tls | None = setting(None, "Serve callers over TLS.")
    workers: Annotated[int, integer(1, 1024)] = setting(1, "How many processes serve callers.")
    watch: Boolean = setting(False, "Reload when the file changes, or one that it reads.")
    drain: Duration = setting("5m", "How long running attempts may take to finish after SIGTERM.")
    upstream: Upstream = setting({}, "The backend that the proxy forwards to.")
    database: DatabaseSection = setting({}, "The Postgres that holds the records.")
    admin: Admin = setting({}, "The second listener, for operators.")
    limits: Limits = setting({}, "Bounds on memory and time.")
    encryption: Encryption = setting({}, "Encryption of records at rest.")
    log: Log = setting({}, "The log's format and level.")
    notify: Notify = setting([], "Who is told when a doubt opens or is settled.")
    retention: Retention = setting({}, "How long history is kept.")


class Settings(Service):
    """A whole, valid configuration. Durations are in seconds and sizes in bytes."""

    rules: tuple[InstanceOf[Rule], ...]
    warnings: tuple[str, ...]
    files: tuple[Path, ...]  # Those read by `${file:}` or as a `jwks_file`.
