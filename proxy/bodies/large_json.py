"""The canonical text of JSON that is too large to parse whole, and the members that a rule names.

Parsed whole, 10 MiB of brackets would take 600 MiB. So a large container is read in runs: as many
whole children as fit in a window are given to `canonical_json` together, and then forgotten. A
child that fits in no window is itself read in runs.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from orjson import Fragment

from proxy.bodies import canonical_json
from proxy.bodies.canonical_json import MAX_DEPTH, REPEATS, TOO_DEEP
from proxy.bodies.forms import Unreadable
from proxy.bodies.json_paths import NOT_JSON, member, remove
from proxy.bodies.sorter import Sorter

WHOLE_BYTES = 256 * 1024  # The worst JSON of this size takes about 15 MiB when it is parsed whole.
MIN_WINDOW, MAX_WINDOW = 256, 64 * 1024  # In bytes. Both are arbitrary.

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_SCALAR = re.compile(_STRING + rb"|[-+.\w]+")
_SPACE = re.compile(rb"[ \t\r\n]*")
_BETWEEN = Fragment(b"\0")  # No canonical text holds this byte, so the text can be split at it.
_MISSING = object()


class Member(NamedTuple):
    value: Any  # as `canonical_json.read` gives it
    json: str  # with each number as it was sent


class Paths(NamedTuple):
    """The members to read and those to leave out: each path, with the names that lead to it."""

    wanted: dict[str, list[str]]
    ignored: dict[str, list[str]]

    def take_from(self, document: Any, source: bytes) -> dict[str, Member]:
        """The wanted members that the document has. The ignored ones are then removed from it."""
        found, as_sent = {}, None
        for path, names in self.wanted.items():
            if (value := member(document, names, _MISSING)) is _MISSING:
                continue
            exact = value
            if not isinstance(value, str):  # Parsing has lost the spelling of numbers.
                as_sent = as_sent or canonical_json.read_as_sent(source)
                exact = member(as_sent, names)
            found[path] = Member(value, canonical_json.write_as_sent(exact))
        for names in self.ignored.values():
            remove(document, names)
        return found


def read(
    content: bytes, wanted: tuple[str, ...], ignored: tuple[str, ...]
) -> tuple[list[bytes], dict[str, Member]]:
    """The canonical text in pieces, less the ignored members; and the wanted ones that it has."""
    paths = Paths(
        {path: canonical_json.names_along(path) for path in wanted},
        {path: canonical_json.names_along(path) for path in ignored},
    )
    if len(content) <= WHOLE_BYTES:
        document, text = canonical_json.read(content)
        found = paths.take_from(document, content)
        return [canonical_json.write(document) if ignored else text], found
    reader = _Reader(content)
    pieces = reader.value(paths, 0)
    if reader.peek():
        raise Unreadable(NOT_JSON)
    return pieces, reader.found


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.found: dict[str, Member] = {}
        self._content, self._at = content, 0

    def peek(self) -> bytes:
        """Moves to the next byte that is not space."""
        space = _SPACE.match(self._content, self._at)
        assert space
        self._at = space.end()
        return self._content[self._at : self._at + 1]

    def value(self, paths: Paths, depth: int) -> list[bytes]:
        """Reads the next value, and gives its canonical text in pieces."""
        value: Any
        opening, start = self.peek(), self._at
        if opening not in (b"{", b"["):
            value = self._scalar()
            pieces = _written(value)
        elif depth == MAX_DEPTH:
            raise Unreadable(TOO_DEEP)
        elif opening == b"{":
            value, pieces = {}, self._object(paths, depth)
        else:
            value, pieces = [], self._list(paths, depth)
        for path, names in paths.wanted.items():
            if not names:
                self.found[path] = Member(value, self._content[start : self._at].decode())
        return pieces

    def _list(self, paths: Paths, depth: int) -> list[bytes]:
        pieces, index = [b"["], 0
        for run in self._runs(b"]"):
            own = _counted_from(index, paths)
            if run is None:
                pieces += (*self.value(_below("0", own), depth + 1), b",")
                index += 1
                continue
            items, text = canonical_json.read(source := b"[%b]" % run, depth)
            self.found |= own.take_from(items, source)
            pieces.append((canonical_json.write(items) if own.ignored else text)[1:-1])
            index += len(items)
        return [*pieces, b"]"]

    def _object(self, paths: Paths, depth: int) -> list[bytes]:
        # An ignored member stays, with no text, so that a repeat of it is noticed.
        members: Sorter[bytes | list[bytes]] = Sorter()
        own = Paths(*({path: names for path, names in each.items() if names} for each in paths))
        for run in self._runs(b"}"):
            if run is not None:
                members.add(self._members(run, own, depth))
                continue
            if not isinstance(name := self._scalar(), str) or not self._take(b":"):
                raise Unreadable(NOT_JSON)
            value = self.value(_below(name, own), depth + 1)
            is_ignored = [name] in own.ignored.values()
            members.add([(name, b"" if is_ignored else [*_written(name), b":", *value, b","])])
        pieces, short, previous = [], bytearray(b"{"), None
        for name, text in members:
            if name == previous:
                raise Unreadable(REPEATS)
            previous = name
            if isinstance(text, bytes):
                short += text
            else:
                pieces.append(bytes(short))
                pieces += text
                short.clear()
        return [*pieces, bytes(short), b"}"]

    def _members(self, run: bytes, paths: Paths, depth: int) -> list[tuple[str, Any]]:
        """Each member's name and canonical text. One call writes them all, for speed."""
        members, _ = canonical_json.read(source := b"{%b}" % run, depth)
        texts = dict.fromkeys(members, b"")
        self.found |= paths.take_from(members, source)
        apart = [each for name, value in members.items() for each in ({name: value}, _BETWEEN)]
        written = canonical_json.write(apart, -1)[2 : -len(b"},\0,]")]
        texts.update(zip(members, written.split(b"},\0,{"), strict=False))
        return list(texts.items())

    def _runs(self, closing: bytes) -> Iterator[bytes | None]:
        """Goes through a container. None means that the next child must be read by itself."""
        start = self._at = self._at + 1
        if self._take(closing):
            return
        while True:
            self.peek()
            # The window grows with what has been read, or each level would scan the same bytes.
            window = min(max(self._at - start, MIN_WINDOW), MAX_WINDOW)
            if run := _run().match(self._content, self._at, self._at + window):
                self._at = run.end()
            yield run[0] if run else None
            if self._take(closing):
                return
            if not self._take(b","):
                raise Unreadable(NOT_JSON)

    def _scalar(self) -> Any:
        if not (scalar := _SCALAR.match(self._content, self._at)):
            raise Unreadable(NOT_JSON)
        self._at = scalar.end()
        return canonical_json.read_scalar(scalar[0])

    def _take(self, mark: bytes) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next


@cache
def _run() -> re.Pattern[bytes]:
    """Whole children, with the commas between them. It finds their ends, and checks nothing."""
    nested = b"(?!)"
    for _ in range(MAX_DEPTH):
        nested = rb'[\[{](?>(?:[^"\[\]{}]++|%b|%b)*)[\]}]' % (_STRING, nested)
    child = rb'(?>(?:[^"\[\]{},]++|%b|%b)+)(?=[,\]}])' % (_STRING, nested)
    return re.compile(rb"%b(?>(?:,%b)*)" % (child, child))


def _written(scalar: Any) -> list[bytes]:
    if not isinstance(scalar, str):
        return [canonical_json.write(scalar)]
    slices = (scalar[at : at + MAX_WINDOW] for at in range(0, len(scalar), MAX_WINDOW))
    return [b'"', *(canonical_json.write(each)[1:-1] for each in slices), b'"']


def _below(name: str, paths: Paths) -> Paths:
    """The paths as the child of this name sees them."""
    below = ({path: way[1:] for path, way in each.items() if way[0] == name} for each in paths)
    return Paths(*below)


def _counted_from(index: int, paths: Paths) -> Paths:
    """The paths as they apply to the items of a list from this one on."""
    counted = Paths({}, {})
    for given, shifted in zip(paths, counted, strict=True):
        for path, names in given.items():
            if names and names[0].isdecimal():
                shifted[path] = [str(int(names[0]) - index), *names[1:]]
    return counted
