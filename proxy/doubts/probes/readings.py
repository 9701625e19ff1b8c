"""What a status endpoint's answer says of a payment."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from proxy.bodies import json_paths
from proxy.bodies.replays import decoded
from proxy.messages import Response
from proxy.rules.outcomes import meaning_of
from proxy.rules.probe import Probe

MAX_ANSWER_BYTES = 1024 * 1024

# "failed" is a failure to store. Like "absent", it is believed only once nothing can still arrive.
Verdict = Literal["found", "unclear", "failed", "absent"]

_STRONGEST_FIRST: tuple[Verdict, ...] = ("found", "unclear", "failed", "absent")


class Reading(NamedTuple):
    verdict: Verdict
    note: str  # for operators; it quotes nothing from the answer
    payment: Response | None = None


def read(probe: Probe, answer: Response) -> Reading:
    if answer.status == 404:
        return Reading("absent", "the backend answered 404")
    if answer.status != 200:
        return Reading("unclear", f"the backend answered {answer.status}")
    text = json_paths.valid_text(decoded(answer, MAX_ANSWER_BYTES) or b"")
    if text is None:
        return Reading("unclear", "the backend answered 200, but not with JSON")
    names = probe.pick.split(".") if probe.pick else []
    items = list(_picked(text, names, is_list_none=bool(probe.outcomes and names)))
    if not items:
        return Reading("absent", "the backend answered with an empty list")
    nothing = Reading("unclear", f"the backend answered 200, with nothing at {probe.pick}")
    if not (probe.outcomes or "*" in names):  # the file's `status` is stored, whatever it is
        return nothing if items[0] is None else _found(probe.status, items[0])
    return strongest([_meaning(probe, answer, each) if each else nothing for each in items])


def read_rows(probe: Probe, rows: Sequence[str | None]) -> Reading:
    """Each row is a JSON object, or None if it was too much to read."""
    if not rows:
        return Reading("absent", "the query gave no rows")
    answer, unread = Response(200, [], b""), Reading("unclear", "the query gave too much to read")
    return strongest([_meaning(probe, answer, row) if row else unread for row in rows])


def strongest(readings: Sequence[Reading]) -> Reading:
    """One paid item settles it. Short of that, one unclear item leaves it open."""
    return min(readings, key=lambda each: _STRONGEST_FIRST.index(each.verdict))


def _picked(text: str, names: list[str], *, is_list_none: bool) -> Iterator[str | None]:
    """The exact text of each item, with None for each that should be there and is not."""
    is_list = text.lstrip().startswith("[")
    if not names:
        if not (is_list_none and is_list and next(json_paths.children(text), None) is None):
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
            yield from _picked(part, names[1:], is_list_none=is_list_none and name != "*")


def _meaning(probe: Probe, answer: Response, item: str) -> Reading:
    status = probe.status
    if probe.outcomes:
        headers = [each for each in answer.headers if each[0].lower() != b"content-encoding"]
        outcome = meaning_of(
            probe.outcomes, Response(200, headers, item.encode()), MAX_ANSWER_BYTES
        )
        if outcome is None:
            return Reading("unclear", "the backend has an item that matches no outcome")
        if outcome.then == "doubt":
            return Reading("unclear", "the backend has an item whose outcome is doubt")
        if outcome.then == "free":
            return Reading("absent", "the backend has only items that had no effect")
        status = outcome.store_as or status
    found = _found(status, item)
    return found if status < 300 else Reading("failed", "the backend has a failure", found.payment)


def _found(status: int, item: str) -> Reading:
    payment = Response(status, [(b"Content-Type", b"application/json")], item.encode())
    return Reading("found", "the backend has the payment", payment)
