"""What a status endpoint's response, or a query's rows, say about a payment.

`read` picks the items out of the response, and asks two things of each: is it the payment that was
asked for, and is it paid? These are pure functions, since a large response is read in the parsing
pool.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from proxy.bodies import json_paths
from proxy.bodies.replays import decoded
from proxy.messages import Headers, Response, joined
from proxy.rules.keys import UUID
from proxy.rules.outcomes import meaning_of
from proxy.rules.probe import Probe
from proxy.rules.status_words import STATUS_MEMBERS, meaning_of_word, plain_word

MAX_RESPONSE_BYTES = 1024 * 1024  # Arbitrary, and far more than a search for one payment returns.

# "failed" is a declined payment, which is stored. Like "absent", it is believed only once the
# original request can no longer take effect.
Verdict = Literal["found", "unclear", "failed", "absent"]  # the strongest first
# A response, or a query's rows. A row is a JSON object, or None if it was too much to read.
Reply = Response | list[str | None]

_LINK_TO_NEXT = re.compile(rb""";\s*rel\s*=\s*(["'][^"']*?\b)?next\b""", re.IGNORECASE)
_ERROR_MEMBERS = ("error", "errors")
_OTHER_STATUS = re.compile(r"(payment|transaction)?(status|state)|result(code)?|outcome")
_ENVELOPES = frozenset({"data", "attributes", "payment"})
_NEXT_PAGE = re.compile(
    r"has(more|next).*|(@odata\.)?next(page)?(cursor|token|offset|url|uri|link)?"
)


class Asked(NamedTuple):
    """One value of a probe's request, and the members in which an item would repeat it."""

    paths: tuple[tuple[str, ...], ...]
    spellings: tuple[str, ...]


class Finding(NamedTuple):
    verdict: Verdict
    note: str  # for operators; it quotes nothing from the response
    payment: Response | None = None
    operation: str | None = None  # an item that shows some operation, whether or not it is paid
    is_readable: bool = True  # False if the response does not even say "I know of no such payment"
    is_error: bool = False  # There was no response, or its status was an error other than 404.

    def doubted(self, why: str) -> "Finding":
        return Finding("unclear", f"{self.note}, {why}", operation=self.operation)


class _Item(NamedTuple):
    text: str | None  # exactly as it was sent; None if it should be there and is not
    is_listed: bool = False
    has_unread_neighbours: bool = False


def read(probe: Probe, reply: Reply, asked: Sequence[Asked] = ()) -> Finding:
    try:
        if isinstance(reply, Response):
            return _read_response(probe, reply, asked)
        unread = Finding("unclear", "the query gave too much to read")
        findings = [_read_item(probe, row, asked, []) if row else unread for row in reply]
        return strongest(findings or [Finding("absent", "the query gave no rows")])
    except RecursionError:
        note = "the backend's response is nested too deeply to read"
        return Finding("unclear", note, is_readable=False)


def strongest(findings: Sequence[Finding]) -> Finding:
    """One paid item settles it. Short of that, one unclear item leaves it open."""
    order = get_args(Verdict)
    finding = min(findings, key=lambda each: (order.index(each.verdict), each.is_readable))
    operation = next((each.operation for each in findings if each.operation), None)
    return finding._replace(operation=operation)


def _read_response(probe: Probe, response: Response, asked: Sequence[Asked]) -> Finding:
    status, note = response.status, f"the backend answered {response.status}"
    if status == 404:
        return Finding("absent", note)
    if status != 200:  # Some APIs say "not found" with 204.
        return Finding("unclear", note, is_readable=status == 204, is_error=status >= 400)
    text = json_paths.valid_text(decoded(response, MAX_RESPONSE_BYTES) or b"")
    if text is None:  # Some frameworks send an empty body when a handler returns nothing.
        return Finding("unclear", f"{note}, but not with JSON", is_readable=not response.body)

    names = probe.pick.split(".") if probe.pick else []
    picked = list(_picked(_Item(text), names, asked, empty_is_absent=bool(names)))
    nothing = Finding("unclear", f"{note}, with nothing at {probe.pick}")
    headers = [each for each in response.headers if each[0].lower() != b"content-encoding"]
    findings = [
        _read_item(probe, each.text, asked, headers, each.is_listed) if each.text else nothing
        for each in picked
    ]
    finding = strongest(findings or [Finding("absent", "the backend answered with an empty list")])
    if finding.verdict in ("found", "unclear"):
        return finding

    # The payment may be in a part of the results that was not read.
    if any(each.has_unread_neighbours for each in picked):
        return finding.doubted("but pick leaves further items unread. Read them all with *")
    if _LINK_TO_NEXT.search(joined(headers, b"link")) or _has_next_page(_parse(text)):
        return finding.doubted("but there is another page")
    return finding


def _picked(
    item: _Item, names: list[str], asked: Sequence[Asked], *, empty_is_absent: bool
) -> Iterator[_Item]:
    """The items at the path `names` within `item`."""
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
        is_anothers = is_list and names[1:] and _why_another(_parse(child_text), asked)
        rest = [] if is_anothers else names[1:]
        inner = list(_picked(part, rest, asked, empty_is_absent=empty_is_absent and name != "*"))
        yield from inner or ([_Item(None)] if has_unread else [])


def _read_item(
    probe: Probe, text: str, asked: Sequence[Asked], headers: Headers, is_listed: bool = False
) -> Finding:
    item = _parse(text)
    is_listed = is_listed or (isinstance(item, list) and bool(item))
    operation = text if is_listed or _shows_operation(item) else None
    if objection := _why_another(item, asked) or (not probe.outcomes and _why_not_paid(item)):
        return Finding("unclear", f"the backend has {objection}", None, operation)

    status = probe.status
    if probe.outcomes:
        as_response = Response(200, headers, text.encode())
        outcome = meaning_of(probe.outcomes, as_response, MAX_RESPONSE_BYTES)
        if outcome is None or outcome.then == "doubt":
            which = "whose outcome is doubt" if outcome else "that matches no outcome"
            return Finding("unclear", f"the backend has an item {which}", None, operation)
        if outcome.then == "free":
            note = "the backend has only items that had no effect"
            return Finding("absent", note, None, operation)
        status = outcome.store_as or status
    payment = Response(status, [(b"Content-Type", b"application/json")], text.encode())
    if probe.outcomes and status >= 400:
        return Finding("failed", "the backend has a failure", payment, operation)
    return Finding("found", "the backend has the payment", payment, operation)


def _parse(text: str) -> Any:
    """Numbers stay text, as they were written: 2024.10 and 2024.1 are different orders."""
    return json.loads(text, parse_int=str, parse_float=str)


def _why_another(item: Any, asked: Sequence[Asked]) -> str | None:
    """Why the item is only a near match, as `A-17` is in a search for `A-1`.

    A list, or a wrapper such as `{"data": ...}`, is stored whole, so all that it holds must match.
    """
    if not isinstance(item, dict | list):
        return None
    is_wrapper = not _shows_operation(item)
    for paths, spellings in asked:
        # An `id` is usually the backend's own, whatever the request meant by that name.
        paths = tuple(path for path in paths if plain_word(path[-1]) != "id")
        if present := [path for path in paths if _at(item, path) or _at(item, path[-1:])]:
            is_wrapper = False
            names, wanted = (
                {plain_word(path[-1]) for path in paths},
                set(map(_comparable, spellings)),
            )
            if not any(
                _comparable(value) in wanted and not names.isdisjoint(within)
                for within, value in scalars(item)
            ):
                return f"an item whose {present[0][-1]} is not the one that was asked for"
    parts = (item.values() if isinstance(item, dict) else item) if is_wrapper else ()
    return next(filter(None, (_why_another(each, asked) for each in parts)), None)


def _why_not_paid(item: Any) -> str | None:
    """For a probe with no `outcomes`."""
    if _is_empty(item):
        return "an empty item"
    if isinstance(item, list):  # It is stored whole, if one of its members looks paid.
        reasons = [_why_not_paid(each) for each in item]
        return reasons[0] if all(reasons) else None
    if not all(_is_empty(each) for name in _ERROR_MEMBERS for each in _at(item, [name])):
        return "an item with an error"
    words = _status_words(item)
    if isinstance(item, str) and meaning_of_word(item):
        words = [item]
    others = _other_meanings(item)
    if any(meaning_of_word(each) != "done" for each in words) or (others and "done" not in others):
        return "an item whose status is no known word for paid. Say what it means with outcomes"
    return None


def _other_meanings(item: Any, *, is_wrapped: bool = False) -> set[str]:
    """What an item says under another name, such as `resultCode`, or in a payment that it wraps.

    Only known words count here, since a nested `state` may as well be part of an address.
    """
    found: set[str] = set()
    is_wrapper = not (_shows_operation(item) or any(map(meaning_of_word, _status_words(item))))
    for name, part in item.items() if isinstance(item, dict) else ():
        name = plain_word(name)
        if _OTHER_STATUS.fullmatch(name) and (meaning := meaning_of_word(part)):
            if is_wrapped or name not in STATUS_MEMBERS:  # The caller reads the item's own status.
                found.add(meaning)
        # A payment's own parts, such as its shipment, have a status that is not the payment's.
        elif is_wrapper or name in _ENVELOPES:
            for each in part if isinstance(part, list) else [part]:
                found |= _other_meanings(each, is_wrapped=True)
    return found


def _shows_operation(item: Any) -> bool:
    """An API may say "not found" with a word for failure, but not with an id or "pending"."""
    meanings = map(meaning_of_word, _status_words(item))
    return not _is_empty(_at(item, ["id"])) or any(m in ("done", "pending") for m in meanings)


def _status_words(item: Any) -> list[Any]:
    return [each for name in STATUS_MEMBERS for each in _at(item, [name])]


def _has_next_page(document: Any) -> bool:
    """Looks in nested objects too, such as `links` and `paging`, but not in a list's items.

    The exception is a list of links, such as PayPal's, with one whose `rel` is `next`.
    """
    if isinstance(document, list):
        return any("next" in _at(each, ["rel"]) for each in document)
    # Square sends a `cursor` only if another page follows. Others always do, and say `has_more`.
    cursors = _at(document, ["cursor"]) + _at(document, ["cursor", "after"])
    has_cursor = any(each and isinstance(each, str) for each in cursors)
    if has_cursor and not _at(document, ["has_more"]):
        return True
    return isinstance(document, dict) and any(
        not _is_empty(part) if _NEXT_PAGE.fullmatch(plain_word(name)) else _has_next_page(part)
        for name, part in document.items()
    )


def _comparable(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.lower() if UUID.fullmatch(text.lower()) else text


def _at(value: Any, path: Sequence[str]) -> list[Any]:
    """The members at a path. There can be several, since names are compared loosely."""
    if not path:
        return [value]
    if isinstance(value, list) and path[0].isdecimal() and path[1:]:  # in any of its items
        return [each for part in value for each in _at(part, path[1:])]
    members = value.items() if isinstance(value, dict) else ()
    named = (part for name, part in members if plain_word(name) == plain_word(path[0]))
    return [each for part in named for each in _at(part, path[1:])]


def scalars(value: Any, within: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value at any depth, with the names of the members that hold it."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from scalars(member, (*within, plain_word(name)))
    elif isinstance(value, list):
        for each in value:
            yield from scalars(each, within)
    else:
        yield within, value


def _is_empty(value: Any) -> bool:
    """`{"results": [], "count": 0}` holds no more than `{}` does."""
    return all(each in (None, False, "", "0") for _, each in scalars(value))
