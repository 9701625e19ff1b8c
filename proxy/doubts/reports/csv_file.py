"""A provider's CSV report, as spreadsheets and people save it, read a row at a time."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

SEPARATORS = ",;\t|"

_NAME_THE_ENCODING = "If it is CSV, name its encoding with --encoding, such as cp1252 or utf-16"
_MAX_LINE_LENGTH = 2**20  # Arbitrary. It stops a file with no line breaks from filling the memory.
_HEAD_LINES = 200  # How far down to look for the header. Arbitrary; titles are a few lines long.
# This line is added after the last one. If it does not come out as a row of its own, then a quote
# was never closed, which the csv module would not report.
_END = "\0"
_PADDING = re.compile(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$")
# Excel accepts a first line such as `sep=;`, and some providers write one.
_SEPARATOR_LINE = re.compile(r'\ufeff?"?sep=(.)"?[,;\t| ]*\s*', re.IGNORECASE)
# Providers mark a cell as text, so that a spreadsheet keeps its digits as they are.
_TEXT_MARKER = re.compile(r"""[`'](.*)|="(.*)\"""", re.DOTALL)

# In PayPal's reports the first cell gives the row's type: CH for the header and SB for data. These
# are the headers, footers and counts of the report, the file and each section.
_PAYPAL_HEADER, _PAYPAL_SUMMARIES = "ch", ("rh", "fh", "sh", "sf", "sc", "rf", "rc", "ff")
_TOTAL = re.compile(r"(grand |sub[ -]?)?totals?:?")
_SUMMARY_LABEL = re.compile(
    r"^#|\b((sub)?totals?|sum|summary|count|section|balance|end of)\b|[总合]"
)
_FIGURE_OR_CURRENCY = re.compile(r"[-\d., ]+|[A-Z]{3}")
_DIGIT = re.compile(r"\d")

_reader = partial(csv.reader, skipinitialspace=True)


class BadReport(Exception):
    """The message names the cause and suggests a fix."""


class ReportRow(NamedTuple):
    line: int
    cells: list[str]  # not trimmed yet, since most are never looked at
    is_ragged: bool  # It has too few or too many cells, so any of them may be in the wrong column.
    is_summary: bool  # It is a section's heading or a total, and no payment.


class _Header(NamedTuple):
    cells: list[str]
    separator: str
    lines: int  # how many lines of the file come before the first row of data


def trimmed(cell: str) -> str:
    return cell.strip() if cell.isascii() else _PADDING.sub("", cell)


def cell_value(cell: str) -> str:
    """A cell without its padding, and without a marker that makes it text."""
    marked = _TEXT_MARKER.fullmatch(text := trimmed(cell))
    return trimmed(marked[1] or marked[2] or "") if marked else text


def folded(cell: str) -> str:
    """The form in which cells are compared, without letter case or padding."""
    if cell.isascii():
        return cell.strip().lower()
    return unicodedata.normalize("NFC", trimmed(cell).casefold())


def _heading(cell: str) -> str:
    return " ".join(folded(cell_value(cell)).split())


class Report:
    """The header is the row that has the `needed` columns. The rows above it are `titles`."""

    def __init__(
        self, lines: Iterable[str], needed: Sequence[str], separator: str | None = None
    ) -> None:
        rest = iter(lines)
        head = list(islice(rest, _HEAD_LINES))
        if head and (named := _SEPARATOR_LINE.fullmatch(head[0])):
            separator, head[0] = separator or named[1], "\n"
        head = [line.removeprefix("\ufeff") for line in head]
        self._header = header = _find_header(head, needed, separator or SEPARATORS)
        self.titles = list(_reader(head[: header.lines - 1], delimiter=header.separator))
        self.columns = [cell_value(cell) for cell in header.cells]
        self.ends_in_mid_line = False
        self._lines = chain(head[header.lines :], rest)

    def index_of(self, name: str) -> int:
        indexes = [n for n, each in enumerate(self.columns) if _heading(each) == _heading(name)]
        if not indexes or not _heading(name):
            raise BadReport(f"no column is called {name!r}; it has {_listed(self.columns)}")
        if len(indexes) > 1:
            numbers = " and ".join(str(index + 1) for index in indexes)
            raise BadReport(f"columns {numbers} are each called {name!r}; rename all but one")
        return indexes[0]

    def named(self, row: ReportRow) -> dict[str, str]:
        """The cells by column. A column with no name, or a repeated name, gets its number too."""
        members: dict[str, str] = {}
        for number, (name, cell) in enumerate(zip(self.columns, row.cells, strict=False), 1):
            if name or cell_value(cell):
                is_own = name and name not in members
                members[name if is_own else f"{name or 'column'} ({number})"] = cell_value(cell)
        return members

    def rows(self) -> Iterator[ReportRow]:
        """The rows below the header, except empty ones and repeats of the header."""
        reader = _reader(self._ended_lines(), delimiter=self._header.separator)
        headings = [_heading(each) for each in self.columns]
        named = [index for index, each in enumerate(headings) if each]
        least, most = named[-1] + 1, len(headings)
        line, labels = self._header.lines + 1, 0
        try:
            for cells in reader:
                if cells == [_END]:
                    return
                if cells and cells[-1].endswith(_END):
                    break
                if any(map(cell_value, cells)):
                    is_ragged = len(cells) < least or any(map(cell_value, cells[most:]))
                    # The figures of a summary may stand in the row below their labels.
                    is_figures = is_ragged and len(cells) == labels > 1
                    is_summary = is_figures or self._is_summary(cells, is_ragged=is_ragged)
                    labels = len(cells) if is_summary and not _DIGIT.search("".join(cells)) else 0
                    if is_ragged or any(_heading(cells[n]) != headings[n] for n in named):
                        yield ReportRow(line, cells, is_ragged, is_summary)
                line = self._header.lines + reader.line_num + 1
        except csv.Error as error:
            raise BadReport(f"line {line}: {error}. Is a quote never closed?") from None
        raise BadReport(f"line {line}: a quote is never closed. Is the file cut short?")

    def _is_summary(self, cells: list[str], *, is_ragged: bool) -> bool:
        first, *rest = filter(None, map(cell_value, cells))
        label = folded(first)
        if label in _PAYPAL_SUMMARIES and folded(self.columns[0]) == _PAYPAL_HEADER:
            return True
        if not is_ragged:
            return bool(_TOTAL.fullmatch(label)) and not all(map(cell_value, cells))
        if len(cells) < len(self.columns) and _SUMMARY_LABEL.search(label):
            return True
        if rest and (label in _PAYPAL_SUMMARIES or _TOTAL.fullmatch(label)):
            return all(map(_FIGURE_OR_CURRENCY.fullmatch, rest))  # or else it is a damaged payment
        # A section's heading is words on a line of their own, and not what is left of a row.
        is_words = " " in label or not _DIGIT.search(label)
        is_whole = not self.ends_in_mid_line and set(label).isdisjoint(SEPARATORS)
        return len(cells) == 1 and is_words and is_whole

    def _ended_lines(self) -> Iterator[str]:
        for line in self._lines:
            self.ends_in_mid_line = not line.endswith(("\n", "\r"))
            yield line
        yield _END


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    number = 1
    try:
        with path.open(encoding=encoding, newline="") as file:
            while line := file.readline(_MAX_LINE_LENGTH):
                if "\0" in line:
                    raise BadReport(f"line {number} has a NUL character. {_NAME_THE_ENCODING}")
                if len(line) == _MAX_LINE_LENGTH:
                    raise BadReport(f"line {number} is over {_MAX_LINE_LENGTH:,} characters long")
                yield line
                number += 1
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        byte = f"0x{error.object[error.start]:02x}"
        raise BadReport(
            f"line {number} is not {encoding} (byte {byte}). {_NAME_THE_ENCODING}"
        ) from None
    except UnicodeError as error:
        raise BadReport(f"it is not {encoding} ({error}). {_NAME_THE_ENCODING}") from None
    except LookupError:
        raise BadReport(f"{encoding} is no known encoding; try cp1252 or utf-16") from None
    except OSError as error:
        raise BadReport(error.strerror or "it cannot be read") from None


def _find_header(head: list[str], needed: Sequence[str], separators: str) -> _Header:
    """Of the rows with the needed columns, takes the fullest: a title may name a column too."""
    rows = []
    for separator in separators:
        reader = _reader(head, delimiter=separator)
        with suppress(csv.Error):
            for cells in reader:
                rows.append(_Header(cells, separator, reader.line_num))
    wanted = {_heading(name) for name in needed}

    def score(row: _Header) -> tuple[int, int, int, int]:
        headings = [_heading(cell) for cell in row.cells]
        found = len(wanted.intersection(headings))
        return found, len(headings) - headings.count(""), -row.lines, len(headings)

    best = max(rows, key=score, default=None)
    if best is None or not score(best)[1]:
        raise BadReport("it is empty")
    if missing := [n for n in needed if _heading(n) not in map(_heading, best.cells)]:
        raise BadReport(
            f"no column is called {missing[0]!r}; line {best.lines} has {_listed(best.cells)}. "
            "Check the name, --separator and --encoding"
        )
    return best


def _listed(cells: Sequence[str]) -> str:
    return ", ".join(repr(trimmed(cell)[:40]) for cell in cells[:30])
