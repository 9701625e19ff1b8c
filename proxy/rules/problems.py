"""The proxy's own error responses, as problem details (RFC 9457).

Raising `Problem(code)` anywhere gives the caller the entry of `PROBLEMS` for that code.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from proxy.templates import fill_json

ERROR_PLACEHOLDERS = ("code", "detail", "status", "title", "type")

_KEEP_KEY = "Keep this key and retry with it; do not make a new one."


class ProblemType(NamedTuple):
    status: int
    title: str
    detail: str
    retry_after_s: int | None = None
    challenge: str = "Bearer"  # The `WWW-Authenticate` header of a 401.


PROBLEMS = {
    "request_invalid": ProblemType(400, "Invalid request", "The request cannot be forwarded."),
    "body_too_large": ProblemType(
        413, "Request body too large", "The request body is over the limit."
    ),
    "request_timeout": ProblemType(
        408, "Request timeout", "The request body did not arrive in time."
    ),
    "key_missing": ProblemType(
        400, "Idempotency key missing", "This request needs an idempotency key."
    ),
    "key_invalid": ProblemType(400, "Idempotency key invalid", "The idempotency key is not valid."),
    "scope_missing": ProblemType(401, "Caller unknown", "The request does not say who is calling."),
    "token_invalid": ProblemType(
        401,
        "Token invalid",
        f"The token is missing or not valid, so nothing was sent. {_KEEP_KEY}",
        challenge='Bearer error="invalid_token"',
    ),
    "overloaded": ProblemType(
        503, "Overloaded", f"The proxy is at its limit and sent nothing. {_KEEP_KEY}", 1
    ),
    "authorizer_unavailable": ProblemType(
        503,
        "Authorizer unavailable",
        f"The caller could not be identified, so nothing was sent. {_KEEP_KEY}",
        1,
    ),
    "database_unavailable": ProblemType(
        503,
        "Database unavailable",
        f"The key could not be checked, so nothing was sent. {_KEEP_KEY}",
        1,
    ),
    "key_reused": ProblemType(
        422,
        "Idempotency key reused",
        "This key was already used for a different request. To retry that request, keep the key "
        "and send it unchanged. Only a separate operation takes a new key.",
    ),
    "in_progress": ProblemType(
        409, "Request in progress", f"A request with this key is still running. {_KEEP_KEY}", 1
    ),
    "outcome_unknown": ProblemType(
        409,
        "Outcome unknown",
        f"An earlier request with this key may have taken effect; nobody knows yet. {_KEEP_KEY}",
        2,
    ),
    "caller_changed": ProblemType(
        409,
        "Caller changed",
        "This key was already used with another credential, and nothing was sent now. Send the "
        "first credential again, or ask the API's owner what became of it. Never make a new key: "
        "the first request may have taken effect.",
    ),
    "key_unknown": ProblemType(404, "Idempotency key unknown", "You have no record with this key."),
    "response_unavailable": ProblemType(
        410,
        "Response unavailable",
        "The request with this key took effect, but its response is no longer available. Look "
        "the result up instead. Keep this key; do not make a new one.",
    ),
    "upstream_unreachable": ProblemType(
        502, "Backend unreachable", f"The request did not reach the backend. {_KEEP_KEY}"
    ),
    "upstream_failed": ProblemType(
        502,
        "Backend connection failed",
        f"The backend's response was lost, and the request may have taken effect. {_KEEP_KEY}",
    ),
    "upstream_timeout": ProblemType(
        504,
        "Backend timeout",
        f"The backend has not responded, and the request may still take effect. {_KEEP_KEY}",
    ),
}


def problem_body(
    status: int,
    code: str,
    title: str,
    detail: str,
    category: str,
    members: Mapping[str, Any] | None = None,
) -> bytes:
    """`members` are templates, over the names in ERROR_PLACEHOLDERS."""
    values = {"title": title, "status": status, "detail": detail, "code": code}
    problem = {
        "type": f"urn:idempotency-proxy:{code}",
        **values,
        # Some SDKs take any JSON body without this member for a success, whatever the status.
        "error": {"type": category, "code": code, "message": detail},
        **fill_json(members or {}, values | {"type": category}),
    }
    return json.dumps(problem).encode()
