"""What the backend's response means for its record: store it, free the key, or doubt.

The first of these that applies decides: the rule's `outcomes`; a status that the rule names by its
number; a 4xx that reports work, or a 503 that proves that no handler ran; the rest of the rule's
status lists.
"""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from proxy.bodies.forms import Unreadable
from proxy.core.transitions import Event
from proxy.messages import Response, joined
from proxy.rules.outcomes import Content, first_match
from proxy.rules.rule import Rule
from proxy.rules.status_words import STATUS_MEMBERS, Meaning, meaning_of_word

_EVENTS = {"store": Event.SUCCEED, "free": Event.NO_EFFECT, "doubt": Event.LOSE_TRACK}

# Timeout middleware sends these after the handler has started, and does not stop it.
_TIMEOUTS = (408, 499)
# These turn the caller away for now. What their bodies report is some other request's work.
_NEVER_REPORT_WORK = (401, 403, 409, 429)
_WORK = {"done", "pending"}
_STATUS_WORD = re.compile(
    rf'"(?:{"|".join(STATUS_MEMBERS)})"\s*+:\s*+"([\w -]{{1,40}}+)"'.encode(), re.IGNORECASE
)

_ENVOY_RESET = b"upstream connect error or disconnect/reset before headers. reset reason: "
_ENVOY_NO_CONNECTION = _ENVOY_RESET + b"remote connection failure"
_ENVOY_CONNECT_ERROR = _ENVOY_NO_CONNECTION + b", transport failure reason: delayed connect error: "
# The whole body of each 503 that is sent in place of calling a handler. A wrong entry charges
# twice, so each is compared byte for byte.
_NO_HANDLER_RAN = (
    # HAProxy's built-in page, from the 2.6 binary.
    b"<html><body><h1>503 Service Unavailable</h1>\n"
    b"No server is available to handle this request.\n</body></html>\n",
    # Envoy, source/common/router/router.cc: sendNoHealthyUpstreamResponse.
    b"no healthy upstream",
    # The same file: onUpstreamReset, with the reason that http/codec_client.cc gives only before a
    # connection is made. Others, such as "connection termination", may follow a charge. So may any
    # text with "retried and the latest", and the plain "connection failure" of older releases,
    # which do not all say that they retried.
    _ENVOY_NO_CONNECTION,
    _ENVOY_CONNECT_ERROR + b"111",
    _ENVOY_CONNECT_ERROR + b"Connection refused",
    # Traefik 3, pkg/server/service/loadbalancer/wrr/wrr.go. Go's http.Error adds the newline.
    b"no available server\n",
    # Fastify, lib/route.js: routeHandler, while the server closes.
    b'{"error":"Service Unavailable","message":"Service Unavailable","statusCode":503}',
)


def classify(rule: Rule, response: Response, max_bytes: int, *, is_whole: bool = True) -> Event:
    """What the backend's response means. Its body is read only up to `max_bytes`, once decoded."""
    if response.status < 400 and not rule.outcomes:  # Most responses. Their bodies cannot matter.
        return _by_status(rule, response)
    content = Content(response, max_bytes, is_whole)
    if outcome := first_match(rule.outcomes, content):
        event = _EVENTS[outcome.then]
    else:
        event = _by_known_body(rule, content) or _by_status(rule, response)
    # PHP, for one, prints a warning before the JSON that would have said that the payment was made.
    if event is Event.NO_EFFECT and response.status < 300 and content.was_not_json:
        return Event.LOSE_TRACK
    return event


def reads_body(rule: Rule, status: int) -> bool:
    """Whether `classify` may decode or parse the body, which is slow if that is large."""
    has_body_outcome = bool(rule.outcomes) and any(each.reads_body for each in rule.outcomes)
    return has_body_outcome or _may_have_known_body(rule, status)


def _may_have_known_body(rule: Rule, status: int) -> bool:
    if status < 400 or rule.store_statuses.names(status) or rule.doubt_statuses.names(status):
        return False
    may_report_work = rule.store_reported_work and status < 500 and status not in _NEVER_REPORT_WORK
    return may_report_work or status == 503


def _by_known_body(rule: Rule, content: Content) -> Event | None:
    response = content.response
    if not _may_have_known_body(rule, response.status):
        return None
    try:
        if response.status == 503:
            return Event.NO_EFFECT if content.plain in _NO_HANDLER_RAN else None
        return Event.SUCCEED if _reports_work(content) else None
    except Unreadable:
        # A 4xx could be a large batch that was partly paid, so it must not free the key.
        is_freed = response.status != 503 and _by_status(rule, response) is Event.NO_EFFECT
        return Event.LOSE_TRACK if is_freed and _looks_like_json(response) else None


def _by_status(rule: Rule, response: Response) -> Event:
    status, stored, doubted = response.status, rule.store_statuses, rule.doubt_statuses
    if status in doubted:
        return Event.LOSE_TRACK
    if status in _TIMEOUTS and doubted.has_server_errors and not stored.names(status):
        return Event.LOSE_TRACK
    if status in stored:
        return Event.SUCCEED
    if doubted.has_server_errors and status >= 500 and not _is_refusal(response):
        return Event.LOSE_TRACK
    return Event.NO_EFFECT


def _is_refusal(response: Response) -> bool:
    """The server errors that are sent on purpose, before any work."""
    asks_for_retry = response.status == 503 and joined(response.headers, b"retry-after")
    return response.status == 501 or bool(asks_for_retry)


def _looks_like_json(response: Response) -> bool:
    content_type = joined(response.headers, b"content-type").lower()
    return b"json" in content_type or response.body.startswith((b"{", b"["))


def _reports_work(content: Content) -> bool:
    """Raises Unreadable if that cannot be told."""
    # Most errors have no such word anywhere, and so need no parsing.
    words = set(_STATUS_WORD.findall(content.plain))
    if _WORK.isdisjoint(meaning_of_word(word.decode()) for word in words):
        return False
    if content.document is None:
        raise Unreadable("it is not JSON")
    [document] = content.document
    named = document if isinstance(document, dict) else {}
    members = list(named.values())
    # A batch's list may be the document, a member, or inside a member that wraps it.
    wrappers = [member for name, member in named.items() if _may_wrap(name, member)]
    enveloped = [each for member in wrappers for each in member.values()]
    lists = [each for each in (document, *members, *enveloped) if isinstance(each, list)]
    at_top, found = _meanings_in([document]), _meanings_in(chain([document], members, *lists))
    # A declined payment often comes with its order, which is still pending.
    return "done" in found or ("pending" in found and "failed" not in at_top)


def _may_wrap(name: str, member: Any) -> bool:
    """The lists of an error, or of a payment that failed, are its own parts, such as its checks."""
    if not isinstance(member, dict) or name == "error":
        return False
    return name in ("data", "result", "response", "batch") or "failed" not in _meanings_in([member])


def _meanings_in(values: Iterable[Any]) -> set[Meaning | None]:
    objects = (each for each in values if isinstance(each, dict))
    return {
        meaning_of_word(o[name]) for o in objects for name in o if name.lower() in STATUS_MEMBERS
    }
