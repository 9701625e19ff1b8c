"""Answers as they go out, and what is reported of each."""

import asyncio
import time
from functools import lru_cache

from proxy.engine.request import Reply
from proxy.errors import Overloaded, Problem
from proxy.gateway.credentials import Unauthorized
from proxy.gateway.forwarder import Unread
from proxy.gateway.passthrough import stream_answer
from proxy.http.internals import rfc822_formatted_time
from proxy.http.request import IncomingRequest
from proxy.messages import Response, ascii_path
from proxy.rules.problems import PROBLEMS, problem_body
from proxy.rules.rule import Rule
from proxy.rules.sections import ErrorStyle
from proxy.store import Unavailable
from proxy.telemetry import metrics
from proxy.telemetry.logs import log
from proxy.telemetry.traces import Trace

REFUSALS = (Problem, Unauthorized, Unavailable)


async def send(
    caller: IncomingRequest,
    rule: Rule,
    reply: Reply,
    key: str | None,
    trace: Trace,
    began_at: float,
) -> None:
    outcome, attempt, response = reply
    response = response or refusal(Problem(outcome), rule)
    duration_s = time.monotonic() - began_at
    metrics.requests(rule.name, outcome).inc()
    metrics.request_duration(rule.name).observe(duration_s)
    trace.end(outcome, response.status)
    log.info(
        "request",
        route=rule.name,
        method=caller.method,
        path=ascii_path(caller.path),
        key=key,
        outcome=outcome,
        status=response.status,
        duration_ms=int(duration_s * 10_000) / 10,
        attempt=attempt,
    )
    if response.rest is not None:
        await _stream(caller, response, rule.policy.deadline_s)
        return
    caller.respond(response if outcome == "forwarded" else _readable(response, caller, rule))
    await caller.connection.drain()


async def send_own(caller: IncomingRequest, rule: Rule | None, response: Response) -> None:
    """An answer of the proxy's to a request that is not guarded, and so is not logged."""
    caller.respond(_readable(response, caller, rule))
    await caller.connection.drain()


def refused(error: Problem | Unauthorized | Unavailable, rule: Rule) -> Reply:
    if isinstance(error, Unauthorized):
        return Reply("unauthorized", None, error.response)
    if isinstance(error, Unavailable):
        return Reply("database_unavailable", None)
    return Reply(error.code, None, refusal(error, rule))


def refusal(problem: Problem, rule: Rule | None = None) -> Response:
    if isinstance(problem, Overloaded):
        metrics.SHED.labels(problem.reason).inc()
    return dated(answer_for(problem, rule))


def refusal_of_no_request(problem: Problem) -> Response:
    """For what the server refuses before there is a request to route."""
    metrics.requests("none", problem.code).inc()
    return refusal(problem)


def dated(response: Response) -> Response:
    response.headers.append((b"Date", rfc822_formatted_time().encode()))
    return response


def _readable(response: Response, caller: IncomingRequest, rule: Rule | None) -> Response:
    """For all but the backend's answer to this very request, which has its own CORS headers."""
    if rule is None or rule.cors is None:
        return response
    return rule.cors.applied(response, caller.headers.get("Origin"))


async def _stream(caller: IncomingRequest, response: Response, deadline_s: float) -> None:
    """An answer that was too large to keep."""
    rest = response.rest
    assert isinstance(rest, Unread)
    caller.connection.on_lost = rest.close
    deadline = asyncio.get_running_loop().call_later(deadline_s, rest.close)
    try:
        if caller.connection.is_open:
            await stream_answer(caller, rest.head, response.body)
    finally:
        deadline.cancel()
        rest.close()


_PLAIN = ErrorStyle()


def answer_for(problem: Problem, rule: Rule | None) -> Response:
    """In the route's own words, if there is a route."""
    status, fields, body = _worded(problem.code, problem.detail, rule)
    return Response(status, list(fields), body)


@lru_cache(maxsize=256)  # refusals come in floods, and must be cheap then
def _worded(
    own_code: str, detail: str | None, rule: Rule | None
) -> tuple[int, tuple[tuple[bytes, bytes], ...], bytes]:
    kind, style = PROBLEMS[own_code], rule.errors.get(own_code, _PLAIN) if rule else _PLAIN
    status, code = style.status or kind.status, style.code or own_code
    category = style.type or ("api_error" if kind.status >= 500 else "invalid_request_error")
    headers = {"Content-Type": "application/problem+json", "Cache-Control": "no-store"}
    if kind.retry_after_s:
        headers["Retry-After"] = str(kind.retry_after_s)
    if status == 401:  # RFC 9110, section 15.5.2
        headers["WWW-Authenticate"] = kind.challenge
    fields = {
        name.lower(): (name.encode(), value.encode())
        for name, value in (*headers.items(), *style.headers.items())
    }
    members = rule.error_body if rule else None
    body = problem_body(status, code, kind.title, detail or kind.detail, category, members)
    return status, tuple(fields.values()), body
