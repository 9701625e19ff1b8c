"""What a status endpoint's response, or a query's rows, say about a payment.

These are pure functions, since a large response is read in the parsing pool.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from proxy.bodies import json_paths
from proxy.bodies.replays import decoded
from proxy.messages import Response
from proxy.rules.outcomes import meaning_of
from proxy.rules.probe import Probe

MAX_RESPONSE_BYTES = 1024 * 1024  # Arbitrary, and far more than a search for one payment returns.

# "failed" is a declined payment, which is stored. Like "absent", it is believed only once the
# original request can no longer take effect.
Verdict = Literal["found", "unclear", "failed", "absent"]

_STRONGEST_FIRST: tuple[Verdict, ...] = ("found", "unclear", "failed", "absent")


class Finding(NamedTuple):
    verdict: Verdict
    note: str  # for operators; it quotes nothing from the response
    payment: Response | None = None


def read(probe: Probe, response: Response) -> Finding:
    if response.status == 404:
        return Finding("absent", "the backend answered 404")
    if response.status != 200:
        return Finding("unclear", f"the backend answered {response.status}")
    text = json_paths.valid_text(decoded(response, MAX_RESPONSE_BYTES) or b"")
    if text is None:
        return Finding("unclear", "the backend answered 200, but not with JSON")
    names = probe.pick.split(".") if probe.pick else []
    items = list(_picked(text, names, empty_is_absent=bool(probe.outcomes and names)))
    if not items:
        return Finding("absent", "the backend answered with an empty list")
    nothing = Finding("unclear", f"the backend answered 200, with nothing at {probe.pick}")
    if not (probe.outcomes or "*" in names):  # the file's `status` is stored, whatever it is
        return nothing if items[0] is None else _found(probe.status, items[0])
    return strongest([_meaning(probe, response, each) if each else nothing for each in items])


def read_rows(probe: Probe, rows: Sequence[str | None]) -> Finding:
    """Each row is a JSON object, or None if it was too much to read."""
    if not rows:
        return Finding("absent", "the query gave no rows")
    response, unread = Response(200, [], b""), Finding("unclear", "the query gave too much to read")
    return strongest([_meaning(probe, response, row) if row else unread for row in rows])


def strongest(readings: Sequence[Finding]) -> Finding:
    """One paid item settles it. Short of that, one unclear item leaves it open."""
    return min(readings, key=lambda each: _STRONGEST_FIRST.index(each.verdict))


def _picked(text: str, names: list[str], *, empty_is_absent: bool) -> Iterator[str | None]:
    """The exact text of each item, with None for each that should be there and is not."""
    is_list = text.lstrip().startswith("[")
    if not names:
        if not (empty_is_absent and is_list and next(json_paths.children(text), None) is None):
            yield text
        return
    name, children = names[0], list(json_paths.children(text))
    if is_list and (name == "*" or (name.isdecimal() and not children)):
        chosen = children
    elif name == "*" or len(chosen := [each for each in children if each.name == name]) != 1:
        yield None
        return
    for child in chosen:
        if (part := text[child.start : child.end]) == "null":
            yield None
        else:
            yield from _picked(part, names[1:], empty_is_absent=empty_is_absent and name != "*")


def _meaning(probe: Probe, response: Response, item: str) -> Finding:
    status = probe.status
    if probe.outcomes:
        headers = [each for each in response.headers if each[0].lower() != b"content-encoding"]
        outcome = meaning_of(
            probe.outcomes, Response(200, headers, item.encode()), MAX_RESPONSE_BYTES
        )
        if outcome is None:
            return Finding("unclear", "the backend has an item that matches no outcome")
        if outcome.then == "doubt":
            return Finding("unclear", "the backend has an item whose outcome is doubt")
        if outcome.then == "free":
            return Finding("absent", "the backend has only items that had no effect")
        status = outcome.store_as or status
    found = _found(status, item)
    return found if status < 300 else Finding("failed", "the backend has a failure", found.payment)


def _found(status: int, item: str) -> Finding:
    payment = Response(status, [(b"Content-Type", b"application/json")], item.encode())
    return Finding("found", "the backend has the payment", payment)
