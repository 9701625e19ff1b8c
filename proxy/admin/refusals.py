"""Why an operator's request was not carried out."""

import json
from typing import Any

from proxy.rules.problems import problem_body

REFUSALS = {
    "invalid": (400, "Invalid request"),
    "unauthorized": (401, "Token missing or wrong"),
    "forbidden": (403, "Not allowed"),
    "not_found": (404, "Not found"),
    "method_not_allowed": (405, "Method not allowed"),
    "request_timeout": (408, "Request timeout"),
    "wrong_state": (409, "Wrong state"),
    "force_required": (409, "The payment may yet happen, or did"),
    "body_too_large": (413, "Request body too large"),
    "database_unavailable": (503, "Database unavailable"),
    "authorizer_unavailable": (503, "Sign-on keys unavailable"),
}


class Refusal(Exception):
    """A `detail` about one field starts with that field's name."""

    def __init__(self, code: str, detail: str, **members: Any) -> None:
        super().__init__(code, detail)
        self.code, self.detail, self._members = code, detail, members
        self.status, self.title = REFUSALS[code]

    def body(self) -> bytes:
        category = "api_error" if self.status >= 500 else "invalid_request_error"
        problem = problem_body(self.status, self.code, self.title, self.detail, category)
        return json.dumps(json.loads(problem) | self._members).encode()
