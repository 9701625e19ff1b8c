"""Whether a value appears anywhere in a report, even after a spreadsheet has changed its spelling.

Spreadsheets drop leading zeros, round long numbers and write them as 1.2E+15, and a wrong encoding
garbles letters. Providers add a prefix to a value, or cut it short. If a value is not found, its
key is released and a retry charges again. So this search errs in one direction only: it may find a
value that is not really there.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_lowercase
from unicodedata import normalize

from proxy.doubts.reports.csv_file import cell_value, folded

_BETWEEN_WORDS = b"\t\n\r,;|\"'=()[]#"
_TO_WORDS = bytes.maketrans(_BETWEEN_WORDS, b" " * len(_BETWEEN_WORDS))
_NO_LETTER_OR_DIGIT = bytes(each for each in range(128) if not chr(each).isalnum())
_LEADING_ZEROS = re.compile(rb" 0+")
_PUNCTUATION = re.compile(rb"[.:/](?:(?<!\d.)|(?!\d))")  # but not within a number, date or time
_EMPTY_DECIMALS = re.compile(r"([.,]\d*?)0+$")
_EXPONENT = re.compile(rb"e\+(\d\d)\b")
_SPREADSHEET_DIGITS = 15  # Excel keeps this many significant digits of a number.
_SHOWN_DIGITS = 11  # Excel writes a longer number with an exponent.
_SHORTEST_START = 12  # A cell that is this much of a value's start may be that value, cut short.
_WORD = re.compile(r"[^\W_]+")
_DATE_TIME_OR_AMOUNT = re.compile(
    r"\b(\d{4}[-/]\d\d[-/]\d\dt?|\d\d?[/.]\d\d?[/.]\d{4}\b)|\d\d?:\d\d[\d:.+-]*|^-?[\d,.]*[.,]\d\d$"
)

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_OVERWRITTEN = re.compile(
    rf"""[+-]?\d+([.,]\d+)?e[+-]\d+ | [+-]?\d[.,]\d+e\d+   # 1.2E+15
    | \#+ | \#(n/a|[a-z/0]+[!?])                           # too narrow, or taken for a formula
    | \d\d?-{_MONTH} | {_MONTH}-\d\d?                      # 3-12, taken for a date
    | \d\d?[/.]\d\d?[/.](\d\d)?\d\d | \d{{4}}-[01]\d-[0-3]\d""",
    re.VERBOSE,
)


def is_overwritten(cell: str) -> bool:
    """Whether a spreadsheet has replaced this folded cell's value beyond recognition."""
    return _OVERWRITTEN.fullmatch(cell) is not None


class Mentions:
    """Give it each row of the report. `seen` then has the values that may appear in it."""

    def __init__(self, values: Iterable[str]) -> None:
        self._words = {value: set(_words(_spaced(value))) for value in values}
        # A value with no ASCII word cannot be searched for, so it counts as seen.
        self.seen = {value for value, words in self._words.items() if not words}
        # Each index leads from something that a cell may hold to the values that it may stand for.
        # A value of several words is filed under its rarest, so that few values need comparing.
        self._by_bare_form: defaultdict[bytes, list[str]] = defaultdict(list)
        self._by_rarest_word: defaultdict[bytes, list[str]] = defaultdict(list)
        self._by_exponent: defaultdict[bytes, list[str]] = defaultdict(list)
        self._by_start: defaultdict[str, list[str]] = defaultdict(list)
        self._by_rarest_part: defaultdict[str, list[str]] = defaultdict(list)
        counts = Counter(word for words in self._words.values() for word in words)
        part_counts = Counter(part for value in self._words for part in _parts(value))
        for value, words in self._words.items():
            if len(value) > _SHORTEST_START:
                self._by_start[folded(value)[:_SHORTEST_START]].append(value)
            if parts := _parts(value):
                self._by_rarest_part[min(parts, key=part_counts.__getitem__)].append(value)
            for form in {*_bare_forms(value), *_as_numbers(value)}:
                self._by_bare_form[form].append(value)
            if value.isdecimal() and len(digits := value.lstrip("0")) > _SHOWN_DIGITS:
                for exponent in len(digits) - 1, len(digits):  # it may be rounded up
                    self._by_exponent[b"%d" % exponent].append(value)
            if words:
                self._by_rarest_word[min(words, key=counts.__getitem__)].append(value)

    def note_cell(self, cell: str) -> None:
        """A cell of the values' own column, where even punctuation does not count."""
        unprefixed = cell.lstrip(ascii_lowercase) or cell  # as 48213 is in WC48213
        for form in _bare_forms(cell) | _bare_forms(unprefixed):
            self.seen.update(self._by_bare_form.pop(form, ()))
        self._note_parts(cell)
        for word in _WORD.finditer(cell) if self._by_start else ():  # after a prefix
            self._note_start(cell[word.start() :])

    def note_row(self, cells: Sequence[str]) -> None:
        self.note_text(text := " ".join(cells))
        if not self._by_rarest_part.keys().isdisjoint(_parts(text)):
            for cell in cells:
                self._note_parts(_DATE_TIME_OR_AMOUNT.sub(" ", folded(cell_value(cell))))
        for cell in cells if self._by_start else ():
            if len(cell) >= _SHORTEST_START:
                self._note_start(folded(cell_value(cell)))

    def note_text(self, text: str) -> None:
        """A whole row, since a value may have slipped into another column, or into a remark."""
        spaced = _spaced(text)
        for exponent in _EXPONENT.findall(spaced) if self._by_exponent else ():
            self.seen.update(self._by_exponent.pop(exponent, ()))
        unpunctuated, count = _PUNCTUATION.subn(b" ", spaced)  # as in "Paid:A-17."
        words = _words(spaced + unpunctuated if count else spaced)
        for word in self._by_rarest_word.keys() & words:
            values = self._by_rarest_word[word]
            self.seen.update(each for each in values if self._words[each].issubset(words))

    def _note_parts(self, cell: str) -> None:
        """Finds a value that stands between any punctuation, as 48213 does in WC-48213."""
        parts = _parts(cell)
        for part in self._by_rarest_part.keys() & parts:
            text, values = f" {' '.join(parts)} ", self._by_rarest_part[part]
            self.seen.update(each for each in values if f" {' '.join(_parts(each))} " in text)

    def _note_start(self, cell: str) -> None:
        start = cell.rstrip(".…")
        values = self._by_start.get(cell[:_SHORTEST_START], ())
        self.seen.update(each for each in values if folded(each).startswith(start))


def _parts(text: str) -> list[str]:
    return [each.lstrip("0") for each in _WORD.findall(folded(text))]


def _ascii(text: str) -> bytes:
    """Keeps only ASCII, on which encodings agree, and drops the ? that replaces a lost letter."""
    return normalize("NFC", text).encode("ascii", "ignore").lower().replace(b"?", b"")


def _spaced(text: str) -> bytes:
    return b" " + _ascii(text.replace("\xa0", " ")).translate(_TO_WORDS)


def _words(spaced: bytes) -> list[bytes]:
    return _LEADING_ZEROS.sub(b" ", spaced).split()


def _bare_forms(text: str) -> set[bytes]:
    """Only the letters and digits, without leading zeros, and with or without trailing ones."""
    spellings = {text, normalize("NFKC", text)}  # full-width letters and digits
    if text.endswith("0"):
        spellings.add(_EMPTY_DECIMALS.sub(r"\1", text))
    return {_ascii(each).translate(None, _NO_LETTER_OR_DIGIT).lstrip(b"0") for each in spellings}


def _as_numbers(value: str) -> Iterator[bytes]:
    """A spreadsheet keeps 15 digits of a number, and cuts or rounds the rest."""
    digits = value.lstrip("0")
    if digits.isascii() and digits.isdigit() and len(digits) > _SPREADSHEET_DIGITS:
        kept, zeros = int(digits[:_SPREADSHEET_DIGITS]), b"0" * (len(digits) - _SPREADSHEET_DIGITS)
        yield from (b"%d%b" % (each, zeros) for each in (kept, kept + 1))
