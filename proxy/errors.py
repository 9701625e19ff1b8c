"""The failures that cross from one layer to another."""


class SetupError(Exception):
    """Stops a command with one message, which names the cause and the fix and holds no secret."""

    exit_status = 1


class Problem(Exception):
    """Ends a request with the error that has this `code`. A `detail` never quotes the request."""

    def __init__(self, code: str, detail: str | None = None, challenge: str | None = None) -> None:
        super().__init__(code, detail)
        self.code, self.detail = code, detail
        self.challenge = challenge  # the WWW-Authenticate of a 401, in place of the usual one


class Overloaded(Problem):
    """A request is shed before it is forwarded. `reason` is a metric's label."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__("overloaded", detail)
        self.reason = reason


class NoResponse(Exception):
    """No whole response came from another server. The message says why."""


class NotSent(NoResponse):
    """Proof that no byte of the request left the proxy."""


class ResponseLost(NoResponse):
    """The request may have arrived."""


class Unavailable(Exception):
    """A step failed. If `maybe_committed`, it may have taken effect, or still may."""

    def __init__(self, why: str, *, maybe_committed: bool = False, cure: str | None = None) -> None:
        super().__init__(why)
        self.maybe_committed = maybe_committed
        self.cure = cure  # set if waiting will not help


def printable(text: str) -> str:
    """Keeps a file's text from steering the terminal, and shows its invisible characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
