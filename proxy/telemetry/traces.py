"""Optional traces. When they are off, no span is made."""

from collections.abc import Awaitable, Mapping
from typing import TypeVar

Result = TypeVar("Result")


class Trace:
    """One guarded request's trace. This base class records nothing."""

    traceparent: bytes | None = None  # for calls that are made within the current span

    def span(self, name: str, step: Awaitable[Result]) -> Awaitable[Result]:
        return step

    def end(self, outcome: str, status: int | None) -> None:
        pass


NO_TRACE = Trace()


class Tracer:
    def begin(self, method: str, route: str, headers: Mapping[str, str]) -> Trace:
        return NO_TRACE

    def close(self) -> None:
        pass
