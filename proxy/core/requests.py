"""Requests as plain values: a caller's, and the proxy's own questions to other servers."""

from collections.abc import Awaitable, Callable, Mapping
from string import punctuation
from typing import NamedTuple
from urllib.parse import quote

from multidict import MultiMapping

from proxy.core.answers import Answer
from proxy.core.bodies import Body
from proxy.core.headers import Headers


class Request(NamedTuple):
    """A guarded request, read whole."""

    method: str
    path: str  # as it was sent
    query: str
    headers: MultiMapping[str]
    path_values: Mapping[str, str]
    body: Body
    host: str  # the `Host` that the backend gets

    @property
    def accept_encoding(self) -> str | None:
        values = self.headers.getall("Accept-Encoding", None)
        return None if values is None else ",".join(values)


def ascii_path(path: str) -> str:
    """A path as it is stored and logged."""
    return path if path.isascii() else quote(path, punctuation, errors="surrogateescape")


class Question(NamedTuple):
    method: str
    target: str  # put after the path of `url`, or of the backend's URL
    headers: Headers
    body: bytes | None = None
    url: str | None = None  # None for the backend
    timeout_s: float = 5.0
    max_answer_bytes: int = 1024 * 1024
    needs_body: bool = True  # if not, a longer answer is cut short and still counts


Fetch = Callable[[Question], Awaitable[Answer]]  # raises Unanswered
