"""A provider's CSV report, as spreadsheets and people save it, read a row at a time."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from _csv import Reader

SEPARATORS = ",;\t|"

_HEAD_LINES = 200  # the header stands within these
_END = "\0"  # a line of our own after the last; an open quote swallows it
_PADDING = re.compile(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$")
_SEPARATOR_LINE = re.compile(r'\ufeff?"?sep=(.)"?[,;\t| ]*\s*', re.IGNORECASE)


class BadReport(Exception):
    """The message names the cause and the cure."""


class ReportRow(NamedTuple):
    line: int
    cells: list[str]  # not trimmed yet, since most are never looked at
    is_ragged: bool  # its cells are not those of the header, so any may be cut or misplaced


class _Header(NamedTuple):
    cells: list[str]
    separator: str
    lines: int  # up to its end


def trimmed(cell: str) -> str:
    return cell.strip() if cell.isascii() else _PADDING.sub("", cell)


def folded(cell: str) -> str:
    """Letter case and padding do not count."""
    if cell.isascii():
        return cell.strip().lower()
    return unicodedata.normalize("NFC", trimmed(cell).casefold())


def _heading(cell: str) -> str:
    return " ".join(folded(cell).split())


class Report:
    """The header is the row that has the `needed` columns. What stands above it is `title`."""

    def __init__(
        self, lines: Iterable[str], needed: Sequence[str], separator: str | None = None
    ) -> None:
        rest = iter(lines)
        head = list(islice(rest, _HEAD_LINES))
        if head and (named := _SEPARATOR_LINE.fullmatch(head[0])):
            separator, head[0] = separator or named[1], "\n"
        head = [line.removeprefix("\ufeff") for line in head]
        self._header = header = _find_header(head, needed, separator or SEPARATORS)
        self.title = "".join(head[: header.lines - 1])
        self.columns = [trimmed(cell) for cell in header.cells]
        self.ends_in_mid_line = False
        self._lines = chain(head[header.lines :], rest)

    def place_of(self, name: str) -> int:
        places = [n for n, each in enumerate(self.columns) if _heading(each) == _heading(name)]
        if not places:
            raise BadReport(f"no column is called {name!r}; it has {_listed(self.columns)}")
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places)
            raise BadReport(f"columns {numbers} are each called {name!r}; rename all but one")
        return places[0]

    def named(self, row: ReportRow) -> dict[str, str]:
        """A column that has no name, or an earlier one's, is told apart by its number."""
        members: dict[str, str] = {}
        for number, (name, cell) in enumerate(zip(self.columns, row.cells, strict=False), 1):
            if name or trimmed(cell):
                is_own = name and name not in members
                members[name if is_own else f"{name or 'column'} ({number})"] = trimmed(cell)
        return members

    def rows(self) -> Iterator[ReportRow]:
        """Those below the header, but for empty ones and the header's repeats."""
        reader = _reader(self._ended_lines(), self._header.separator)
        headings = [_heading(each) for each in self.columns]
        named = [place for place, each in enumerate(headings) if each]
        first, least, most = named[0], named[-1] + 1, len(headings)
        line = self._header.lines + 1
        try:
            for cells in reader:
                if cells == [_END]:
                    return
                if cells and cells[-1].endswith(_END):
                    break
                if trimmed("".join(cells)):
                    if len(cells) < least or (len(cells) > most and "".join(cells[most:]).strip()):
                        yield ReportRow(line, cells, True)
                    elif _heading(cells[first]) != headings[first] or any(
                        _heading(cells[place]) != headings[place] for place in named
                    ):
                        yield ReportRow(line, cells, False)
                line = self._header.lines + reader.line_num + 1
        except csv.Error as error:
            raise BadReport(f"line {line}: {error}. Is a quote never closed?") from None
        raise BadReport(f"line {line}: a quote is never closed. Is the file cut short?")

    def _ended_lines(self) -> Iterator[str]:
        line = "\n"
        for line in self._lines:
            yield line
        self.ends_in_mid_line = not line.endswith(("\n", "\r"))
        yield _END


def _reader(lines: Iterable[str], separator: str) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(head: list[str], needed: Sequence[str], separators: str) -> _Header:
    """The fullest such row, since a title may also hold a column's name."""
    rows = []
    for separator in separators:
        reader = _reader(head, separator)
        with suppress(csv.Error):
            for cells in reader:
                rows.append(_Header(cells, separator, reader.line_num))
    wanted = {_heading(name) for name in needed}

    def merit(row: _Header) -> tuple[int, int, int, int]:
        headings = [_heading(cell) for cell in row.cells]
        found = len(wanted.intersection(headings))
        return found, len(headings) - headings.count(""), -row.lines, len(headings)

    best = max(rows, key=merit, default=None)
    if best is None or not merit(best)[1]:
        raise BadReport("it is empty")
    if missing := [n for n in needed if _heading(n) not in map(_heading, best.cells)]:
        raise BadReport(
            f"no column is called {missing[0]!r}; line {best.lines} has {_listed(best.cells)}. "
            "Check the name, --separator and --encoding"
        )
    return best


def _listed(cells: Sequence[str]) -> str:
    return ", ".join(repr(trimmed(cell)[:40]) for cell in cells[:30])
