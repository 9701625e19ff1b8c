"""Tests of one item in a probe's response: is it the payment that was asked for, and is it paid?"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from proxy.rules.keys import UUID
from proxy.rules.status_words import STATUS_MEMBERS, meaning_of_word

_SEPARATORS = re.compile(r"[\s_-]")
_ERROR_MEMBERS = ("error", "errors")
_NEXT_PAGE = re.compile(r"hasmore|hasnext(page)?|next(page)?(cursor|token|url|uri|link)?")


class Asked(NamedTuple):
    """One value of a probe's request, and the members in which an item would repeat it."""

    paths: tuple[tuple[str, ...], ...]
    spellings: tuple[str, ...]


def parse(text: str) -> Any:
    """Numbers stay text, as they were written: 2024.10 and 2024.1 are different orders."""
    return json.loads(text, parse_int=str, parse_float=str)


def why_another(item: Any, asked: Sequence[Asked]) -> str | None:
    """Why the item is only a near match, as `A-17` is in a search for `A-1`.

    A list, or a wrapper such as `{"data": ...}`, is stored whole, so all that it holds must match.
    """
    if not isinstance(item, dict | list):
        return None
    is_wrapper = not shows_operation(item)
    for paths, spellings in asked:
        # An `id` is usually the backend's own, whatever the request meant by that name.
        paths = tuple(path for path in paths if _plain(path[-1]) != "id")
        if present := [path for path in paths if _at(item, path) or _at(item, path[-1:])]:
            is_wrapper = False
            names, wanted = {_plain(path[-1]) for path in paths}, set(map(_comparable, spellings))
            if not any(
                _comparable(value) in wanted and not names.isdisjoint(within)
                for within, value in _scalars(item)
            ):
                return f"an item whose {present[0][-1]} is not the one that was asked for"
    parts = (item.values() if isinstance(item, dict) else item) if is_wrapper else ()
    return next(filter(None, (why_another(each, asked) for each in parts)), None)


def why_not_paid(item: Any) -> str | None:
    """For a probe with no `outcomes`."""
    if _is_empty(item):
        return "an empty item"
    if not all(_is_empty(each) for name in _ERROR_MEMBERS for each in _at(item, [name])):
        return "an item with an error"
    words = _status_words(item)
    if isinstance(item, str) and meaning_of_word(item):
        words = [item]
    if any(meaning_of_word(each) != "done" for each in words):
        return "an item whose status is no known word for paid. Say what it means with outcomes"
    return None


def shows_operation(item: Any) -> bool:
    """An API may say "not found" with a word for failure, but not with an id or "pending"."""
    meanings = map(meaning_of_word, _status_words(item))
    return not _is_empty(_at(item, ["id"])) or any(m in ("done", "pending") for m in meanings)


def _status_words(item: Any) -> list[Any]:
    return [each for name in STATUS_MEMBERS for each in _at(item, [name])]


def has_next_page(document: Any) -> bool:
    """Looks in nested objects too, such as `links` and `paging`, but not in a list's items."""
    return isinstance(document, dict) and any(
        not _is_empty(value) if _NEXT_PAGE.fullmatch(_plain(name)) else has_next_page(value)
        for name, value in document.items()
    )


def _plain(name: str) -> str:
    """`merchantReference` and `merchant_reference` are the same name."""
    return _SEPARATORS.sub("", name).lower()


def _comparable(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.lower() if UUID.fullmatch(text.lower()) else text


def _at(value: Any, path: Sequence[str]) -> list[Any]:
    """The members at a path. There can be several, since names are compared loosely."""
    if not path:
        return [value]
    members, first = value.items() if isinstance(value, dict) else (), _plain(path[0])
    return [each for name, part in members if _plain(name) == first for each in _at(part, path[1:])]


def _scalars(value: Any, within: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value at any depth, with the names of the members that hold it."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _scalars(member, (*within, _plain(name)))
    elif isinstance(value, list):
        for each in value:
            yield from _scalars(each, within)
    else:
        yield within, value


def _is_empty(value: Any) -> bool:
    """`{"results": [], "count": 0}` holds no more than `{}` does."""
    return all(each in (None, False, "", "0") for _, each in _scalars(value))
