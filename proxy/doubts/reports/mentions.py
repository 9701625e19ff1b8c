"""Whether a value appears anywhere in a report, even after a spreadsheet has changed its spelling.

Spreadsheets drop leading zeros, round long numbers and write them as 1.2E+15, and a wrong encoding
garbles letters. Providers add a prefix to a value, or cut it short. If a value is not found, its
key is released and a retry charges again. So this search errs in one direction only: it may find a
value that is not really there.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from string import ascii_letters
from unicodedata import normalize

from proxy.doubts.reports.csv_file import cell_value, folded

_EMPTY_DECIMALS = re.compile(r"([.,]\d*?)0+$")
_EXPONENT = re.compile(r"[eE]\+(\d\d)\b")
_SPREADSHEET_DIGITS = 15  # Excel keeps this many significant digits of a number.
_SHOWN_DIGITS = 11  # Excel writes a longer number with an exponent.
_SHORTEST_START = 12  # A cell that is this much of a value's start may be that value, cut short.
_WORD = re.compile(r"[^\W_]+")
_DATE = r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[/.]\d\d?[/.](\d\d)?\d\d"
_TIME = r"\d\d?:\d\d[\d:.]*( ?[+-]\d\d:?\d\d)?( ?[a-z]{1,4})?"
_AMOUNT = r"-?(\d+\.|\d{1,3}([,.]\d{3})*[.,])\d\d"
_DATE_TIME_OR_AMOUNT = re.compile(rf"({_DATE})([ t]{_TIME})?|{_TIME}|{_AMOUNT}")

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

    def __init__(self, values: Collection[str]) -> None:
        phrases = [(words, value) for value in values for words in _phrases(value)]
        # A value with no ASCII word may be garbled beyond any search, so it counts as seen.
        self.seen = {value for words, value in phrases if not words}
        # Each index leads from something that a cell may hold to the values that it may stand for.
        # A value of several words is filed under its rarest, so that few values need comparing.
        self._by_rarest_word: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        self._by_bare_form: defaultdict[str, list[str]] = defaultdict(list)
        self._by_start: defaultdict[str, list[str]] = defaultdict(list)
        counts = Counter(word for words, _ in phrases for word in words)
        for words, value in phrases:
            if words:
                rarest = min(words, key=counts.__getitem__)
                self._by_rarest_word[rarest].append((_spaced(words), value))
        for value in values:
            if len(value) > _SHORTEST_START:
                self._by_start[_start_of(folded(value))].append(value)
            for form in {*_bare_forms(value), *_as_numbers(value)}:
                self._by_bare_form[form].append(value)

    def note_cell(self, cell: str) -> None:
        """A cell of the values' own column, where even punctuation does not count."""
        unprefixed = cell.lstrip(ascii_letters) or cell  # as 48213 is in WC48213
        for form in _bare_forms(cell) | _bare_forms(unprefixed):
            self.seen.update(self._by_bare_form.pop(form, ()))
        self._note_words(cell)
        text = folded(cell)
        for word in _WORD.finditer(text) if self._by_start else ():  # after a prefix
            self._note_start(text[word.start() :])

    def note_row(self, cells: Sequence[str]) -> None:
        """A whole row, since a value may have slipped into another column, or into a remark."""
        text = " ".join(cells)
        for exponent in _EXPONENT.findall(text):
            self.seen.update(self._by_bare_form.pop(f"e+{exponent}", ()))
        if any(self._by_rarest_word.keys() & words for words in _phrases(text)):
            others = []
            for cell in map(cell_value, cells):
                # Order 12 does not stand in 2026-03-12, though order 2024.10 does in 2024.10.
                if _DATE_TIME_OR_AMOUNT.fullmatch(folded(cell)):
                    self._note_words(cell, only_whole=True)
                else:
                    others.append(cell)
            self._note_words(" ".join(others))  # A separator may have split a value in two.
        for cell in cells if self._by_start else ():
            if len(cell) >= _SHORTEST_START - 1:
                self._note_start(folded(cell_value(cell)))

    def _note_words(self, cell: str, *, only_whole: bool = False) -> None:
        """Finds a value that stands between any punctuation, as 48213 does in WC-48213."""
        for words in _phrases(cell):
            text = _spaced(words)
            for word in self._by_rarest_word.keys() & words:
                for phrase, value in self._by_rarest_word[word]:
                    if phrase == text or (not only_whole and phrase in text):
                        self.seen.add(value)

    def _note_start(self, folded_text: str) -> None:
        start, values = folded_text.rstrip(".…"), self._by_start.get(_start_of(folded_text), ())
        self.seen.update(each for each in values if folded(each).startswith(start))


def _start_of(text: str) -> str:
    """A value that was cut just after a space loses that space too."""
    return text[:_SHORTEST_START].rstrip()


def _spellings(text: str) -> set[str]:
    """`ação` may come back as `acao`, or in a wrong encoding, which leaves only `ao` intact.

    Some encodings put a ? in place of a letter that they lack.
    """
    if text.isascii():
        return {text, text.replace("?", "")}
    text = text.replace("\xa0", " ")  # A no-break space still separates words.
    in_ascii = (normalize(form, text).encode("ascii", "ignore") for form in ("NFC", "NFKD"))
    return {text, *(each.decode().replace("?", "") for each in in_ascii)}


def _phrases(text: str) -> list[list[str]]:
    """The words of each spelling, without leading zeros."""
    return [[word.lstrip("0") for word in _WORD.findall(folded(each))] for each in _spellings(text)]


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _bare_forms(text: str) -> set[str]:
    """Only the letters and digits, without leading zeros, and with or without trailing ones."""
    spellings = _spellings(text)
    if text.endswith("0"):
        spellings.add(_EMPTY_DECIMALS.sub(r"\1", text))
    return {"".join(_WORD.findall(folded(each))).lstrip("0") for each in spellings}


def _as_numbers(value: str) -> Iterator[str]:
    """A spreadsheet shows a long number with an exponent, and cuts or rounds it after 15 digits."""
    digits = value.lstrip("0") if value.isdecimal() else ""
    if len(digits) > _SHOWN_DIGITS:
        yield from (f"e+{len(digits) - 1}", f"e+{len(digits)}")  # It may be rounded up.
    if len(digits) > _SPREADSHEET_DIGITS:
        kept, zeros = int(digits[:_SPREADSHEET_DIGITS]), "0" * (len(digits) - _SPREADSHEET_DIGITS)
        yield from (f"{each}{zeros}" for each in (kept, kept + 1))
