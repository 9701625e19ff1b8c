"""What a status endpoint's response, or a query's rows, say about a payment.

These are pure functions, since a large response is read in the parsing pool.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from proxy.bodies import json_paths
from proxy.bodies.replays import decoded
from proxy.doubts.probes import items
from proxy.doubts.probes.items import Asked
from proxy.messages import Response, joined
from proxy.rules.outcomes import meaning_of
from proxy.rules.probe import Probe

MAX_RESPONSE_BYTES = 1024 * 1024  # Arbitrary, and far more than a search for one payment returns.

# "failed" is a declined payment, which is stored. Like "absent", it is believed only once the
# original request can no longer take effect.
Verdict = Literal["found", "unclear", "failed", "absent"]

_STRONGEST_FIRST: tuple[Verdict, ...] = ("found", "unclear", "failed", "absent")

_LINK_TO_NEXT = re.compile(rb""";\s*rel\s*=\s*(["'][^"']*?\b)?next\b""", re.IGNORECASE)


class Finding(NamedTuple):
    verdict: Verdict
    note: str  # for operators; it quotes nothing from the response
    payment: Response | None = None
    operation: str | None = None  # an item that shows some operation, whether or not it is paid
    is_answer: bool = True  # False if the response could not be read at all


class _Item(NamedTuple):
    text: str | None  # exactly as it was sent; None if it should be there and is not
    is_listed: bool = False
    has_unread_neighbours: bool = False


_TOO_DEEP = Finding("unclear", "the backend's answer is nested too deeply to read", is_answer=False)


def read(probe: Probe, response: Response, asked: Sequence[Asked] = ()) -> Finding:
    if response.status == 404:
        return Finding("absent", "the backend answered 404")
    if response.status != 200:
        # Some APIs say "not found" with 204.
        note = f"the backend answered {response.status}"
        return Finding("unclear", note, is_answer=response.status == 204)
    text = json_paths.valid_text(decoded(response, MAX_RESPONSE_BYTES) or b"")
    if text is None:
        # Some frameworks send an empty body when a handler returns nothing.
        note = "the backend answered 200, but not with JSON"
        return Finding("unclear", note, is_answer=not response.body)
    try:
        return _read_json(probe, response, text, asked)
    except RecursionError:
        return _TOO_DEEP


def read_rows(probe: Probe, rows: Sequence[str | None], asked: Sequence[Asked] = ()) -> Finding:
    """Each row is a JSON object, or None if it was too much to read."""
    if not rows:
        return Finding("absent", "the query gave no rows")
    response, unread = Response(200, [], b""), Finding("unclear", "the query gave too much to read")
    try:
        return strongest(
            [_read_item(probe, response, row, asked) if row else unread for row in rows]
        )
    except RecursionError:
        return _TOO_DEEP


def strongest(readings: Sequence[Finding]) -> Finding:
    """One paid item settles it. Short of that, one unclear item leaves it open."""
    finding = min(readings, key=lambda each: _STRONGEST_FIRST.index(each.verdict))
    operation = next((each.operation for each in readings if each.operation), None)
    return finding._replace(operation=operation, is_answer=all(each.is_answer for each in readings))


def _read_json(probe: Probe, response: Response, text: str, asked: Sequence[Asked]) -> Finding:
    names = probe.pick.split(".") if probe.pick else []
    picked = list(_picked(_Item(text), names, asked, empty_is_absent=bool(names)))
    nothing = Finding("unclear", f"the backend answered 200, with nothing at {probe.pick}")
    findings = [
        _read_item(probe, response, each.text, asked, is_listed=each.is_listed)
        if each.text
        else nothing
        for each in picked
    ]
    finding = strongest(findings or [Finding("absent", "the backend answered with an empty list")])
    if finding.verdict in ("found", "unclear"):
        return finding

    # The payment may be in a part of the answer that was not read.
    if any(each.has_unread_neighbours for each in picked):
        unread = "pick leaves further items unread. Read them all with *"
    elif _LINK_TO_NEXT.search(joined(response.headers, b"link")) or items.has_next_page(
        items.parse(text)
    ):
        unread = "there is another page"
    else:
        return finding
    return Finding("unclear", f"{finding.note}, but {unread}", None, finding.operation)


def _picked(
    item: _Item, names: list[str], asked: Sequence[Asked], *, empty_is_absent: bool
) -> Iterator[_Item]:
    if (text := item.text) is None or text == "null":
        yield _Item(None)
        return
    is_list = text.lstrip().startswith("[")
    if not names:
        if not (empty_is_absent and is_list and next(json_paths.children(text), None) is None):
            yield item
        return
    name, children = names[0], list(json_paths.children(text))
    if is_list and (name == "*" or (name.isdecimal() and not children)):
        chosen = children
    elif name == "*" or len(chosen := [each for each in children if each.name == name]) != 1:
        yield _Item(None)
        return
    has_unread = item.has_unread_neighbours or (is_list and len(chosen) < len(children))
    for child in chosen:
        child_text = text[child.start : child.end]
        part = _Item(child_text, item.is_listed or is_list, has_unread)
        # A part of another order, such as its charge, would no longer show whose it is.
        is_anothers = is_list and names[1:] and items.why_another(items.parse(child_text), asked)
        rest = [] if is_anothers else names[1:]
        inner = list(_picked(part, rest, asked, empty_is_absent=empty_is_absent and name != "*"))
        yield from inner or ([_Item(None)] if has_unread else [])


def _read_item(
    probe: Probe, response: Response, text: str, asked: Sequence[Asked], *, is_listed: bool = False
) -> Finding:
    item = items.parse(text)
    # A list that is picked whole is stored whole, if one of its members looks paid.
    parts: list[Any] = item if isinstance(item, list) and item else [item]
    objection = items.why_another(item, asked)
    if not (objection or probe.outcomes) and all(map(items.why_not_paid, parts)):
        objection = items.why_not_paid(parts[0])
    if objection:
        finding = Finding("unclear", f"the backend has {objection}")
    else:
        finding = _outcome(probe, response, text) if probe.outcomes else _found(probe.status, text)
    is_operation = is_listed or parts is item or items.shows_operation(item)
    return finding._replace(operation=text if is_operation else None)


def _outcome(probe: Probe, response: Response, item: str) -> Finding:
    headers = [each for each in response.headers if each[0].lower() != b"content-encoding"]
    outcome = meaning_of(probe.outcomes, Response(200, headers, item.encode()), MAX_RESPONSE_BYTES)
    if outcome is None:
        return Finding("unclear", "the backend has an item that matches no outcome")
    if outcome.then == "doubt":
        return Finding("unclear", "the backend has an item whose outcome is doubt")
    if outcome.then == "free":
        return Finding("absent", "the backend has only items that had no effect")
    status = outcome.store_as or probe.status
    found = _found(status, item)
    return found if status < 400 else Finding("failed", "the backend has a failure", found.payment)


def _found(status: int, item: str) -> Finding:
    payment = Response(status, [(b"Content-Type", b"application/json")], item.encode())
    return Finding("found", "the backend has the payment", payment)
