"""The proxy's own errors as responses (RFC 9457). rules/problems.py lists them."""

import html
from functools import lru_cache

from proxy.errors import Overloaded, Problem
from proxy.http.internals import rfc822_formatted_time
from proxy.http.request import IncomingRequest
from proxy.messages import Response
from proxy.rules.problems import PROBLEMS, problem_body
from proxy.rules.rule import Rule
from proxy.rules.sections import ErrorStyle
from proxy.telemetry import metrics

_PLAIN = ErrorStyle()

# What a shopper is told whose browser sent a form. It never holds a value from the request.
_PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{0}</title>
<h1>{0}</h1>
<p>{1}</p>
<p><small>Reference: {2}</small></p></html>
"""
_UNCERTAIN = (
    "We are still checking your request",
    "It may already have gone through, so please do not start again. Reload this page in a moment.",
)
_ALREADY_SENT = (
    "This form has already been sent",
    "The earlier request may have gone through. Please check it before you start again.",
)
_TRY_AGAIN = ("Please try again", "Nothing was sent this time. Reload this page in a moment.")
_NOT_ACCEPTED = ("Your request was not accepted", "Nothing was sent this time. Please go back.")
_PAGE_TEXTS = {
    **dict.fromkeys(
        ("in_progress", "outcome_unknown", "upstream_failed", "upstream_timeout"), _UNCERTAIN
    ),
    **dict.fromkeys(("key_reused", "caller_changed", "response_unavailable"), _ALREADY_SENT),
}


def error_response(problem: Problem, rule: Rule | None = None, as_page: bool = False) -> Response:
    """In the words of the route's `errors` and `error_body`, if there is a route."""
    if isinstance(problem, Overloaded):
        metrics.shed(problem.reason).inc()
    date = rfc822_formatted_time()
    return _worded(problem.code, problem.detail, problem.challenge, rule, as_page, date)


def flood_response(reason: str, rule: Rule, as_page: bool) -> Response:
    """Counts a request that is shed unread. It makes no exception, since a flood has so many."""
    metrics.requests(rule.name, "overloaded").inc()
    metrics.shed(reason).inc()
    return _worded("overloaded", None, None, rule, as_page, rfc822_formatted_time())


def unrouted_error_response(problem: Problem) -> Response:
    """For what the server refuses before there is a request to route."""
    metrics.requests("none", problem.code).inc()
    return error_response(problem)


def wants_page(incoming: IncomingRequest) -> bool:
    """Whether a person will see the response. Some SDKs accept HTML, but none XHTML."""
    return "application/xhtml+xml" in incoming.headers.get("Accept", "")


@lru_cache(maxsize=256)  # Errors come in floods, and must be cheap then.
def _worded(
    own_code: str,
    detail: str | None,
    challenge: str | None,
    rule: Rule | None,
    as_page: bool,
    date: str,
) -> Response:
    kind, style = PROBLEMS[own_code], rule.errors.get(own_code, _PLAIN) if rule else _PLAIN
    status, code = style.status or kind.status, style.code or own_code
    category = style.type or ("api_error" if kind.status >= 500 else "invalid_request_error")
    headers = {"Content-Type": "application/problem+json", "Cache-Control": "no-store"}
    if as_page:
        headers["Content-Type"] = "text/html; charset=utf-8"
    if kind.retry_after_s:
        headers["Retry-After"] = str(kind.retry_after_s)
    if status == 401:  # RFC 9110, section 15.5.2, requires a challenge.
        headers["WWW-Authenticate"] = challenge or kind.challenge
    by_lower_name = {
        name.lower(): (name.encode(), value.encode())
        for name, value in (*headers.items(), *style.headers.items())
    }
    if as_page:
        texts = _PAGE_TEXTS.get(own_code, _TRY_AGAIN if kind.status >= 500 else _NOT_ACCEPTED)
        body = _PAGE.format(*texts, html.escape(code)).encode()
    else:
        members = rule.error_body if rule else None
        body = problem_body(status, code, kind.title, detail or kind.detail, category, members)
    return Response(status, [*by_lower_name.values(), (b"Date", date.encode())], body)
