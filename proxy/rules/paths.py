"""Path patterns, such as `/orders/{id}:capture` or `/v1/**`.

They match generously, because a path that the backend accepts and the proxy misses is an unguarded
payment. Letter case and empty segments do not count, and `readings` gives every way in which a
backend might split a path that has odd characters.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from proxy.templates import PLACEHOLDER

_READ_DIFFERENTLY = re.compile(r"[%;#\\]|/\.")
_ANY_SLASH = re.compile(r"/|\\|%2f|%5c", re.IGNORECASE)
# A servlet container adds this to links, and removes it before the application sees the path.
_SESSION_ID = re.compile(r";jsessionid=[^/;]*", re.IGNORECASE)


def readings(path: str, cuts: Sequence[str] = ("raw", "decoded", "")) -> list[list[str]]:
    """The segments that a backend might see in a path, the most usual reading first.

    Servers disagree on whether `%2F` divides, whether `;` starts parameters, whether `#` ends the
    path and whether dot segments are resolved, so a path with any of these is read in each way.
    `cuts` says whether parameters are cut off before decoding, after it, or not at all.
    """
    if not _READ_DIFFERENTLY.search(path):
        return [[segment for segment in path.split("/") if segment]]
    found = readings(path.partition("#")[0], cuts) if "#" in path else []
    for pieces, cut in product((path.split("/"), _ANY_SLASH.split(path)), cuts):
        segments = [_decode(piece, cut) for piece in pieces]
        present = [segment for segment in segments if segment]
        for reading in (_resolve_dots(present), _resolve_dots(segments), present):
            if reading not in found:
                found.append(reading)
    return found


def _decode(piece: str, cut_parameters: str) -> str:
    if cut_parameters == "raw":
        piece = piece.partition(";")[0]
    piece = unquote(piece, errors="surrogateescape")
    return piece.partition(";")[0] if cut_parameters == "decoded" else piece


def _resolve_dots(segments: list[str]) -> list[str]:
    resolved: list[str] = []
    for segment in segments:
        if segment == "..":
            del resolved[-1:]
        elif segment != ".":
            resolved.append(segment)
    return [segment for segment in resolved if segment]


class _MixedSegment(NamedTuple):
    """A segment such as `{id}:capture`. Each name stands for one character or more."""

    texts: tuple[str, ...]  # Case-folded: before the first name, between names, after the last.

    def gaps(self, folded: str) -> list[tuple[int, int]] | None:
        """Where the names are, each but the last as short as can be. None if it does not match."""
        first, *between, last = self.texts
        if not (folded.startswith(first) and folded.endswith(last)):
            return None
        start, end, gaps = len(first), len(folded) - len(last), []
        for text in between:
            if (at := folded.find(text, start + 1, end)) < 0:
                return None
            gaps.append((start, at))
            start = at + len(text)
        return [*gaps, (start, end)] if start < end else None

    def values(self, segment: str) -> list[str]:
        # Folding can lengthen a text: ß becomes ss.
        unfolded = [at for at, each in enumerate(segment) for _ in each.casefold()] + [len(segment)]
        gaps = self.gaps(segment.casefold()) or ()
        return [segment[unfolded[start] : unfolded[end]] for start, end in gaps]

    def overlaps(self, other: "_MixedSegment") -> bool:
        starts = sorted((self.texts[0], other.texts[0]), key=len)
        ends = sorted((self.texts[-1], other.texts[-1]), key=len)
        return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])


_ANY_SEGMENT = _MixedSegment(("", ""))
_ANY_TEXT = "A"  # No case-folded text has a capital, so only a name can match this.
_UNUSUAL_SEGMENT, _UNUSUAL_DEPTH = "~any~", 12  # Arbitrary, and unlikely to be in any route.


@dataclass(frozen=True, slots=True)
class PathPattern:
    text: str
    literals: tuple[str | None, ...]  # Case-folded. None where there is a name or `*`.
    names: tuple[tuple[str, int], ...]  # Each `{name}` with its segment's position.
    open_ended: bool  # It ends in `**`.
    mixed: tuple[tuple[int, _MixedSegment], ...] = ()  # With their positions.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, saying what was expected."""
        if not text.startswith("/"):
            raise ValueError("expected a path that starts with /")
        if re.search(r"[?#;\s]", text):
            raise ValueError("expected a path alone, with no query, ;parameters or white space")
        segments, open_ended = _segments(text)
        names: dict[str, int] = {}
        for position, segment in enumerate(segments):
            _check(segment)
            for name in PLACEHOLDER.findall(segment):
                if name in names:
                    raise ValueError(f"expected each name once, but {{{name}}} is repeated")
                names[name] = position
        texts = (PLACEHOLDER.sub("*", segment).split("*") for segment in segments)
        return cls._of(text, texts, tuple(names.items()), open_ended)

    @classmethod
    def from_stored(cls, stored_shape: str, places: Iterable[tuple[str, str]] = ()) -> Self:
        """Undoes `stored_shape`. That drops names, so `places` has each one's `place_of`."""
        segments, open_ended = _segments(stored_shape)
        texts = [each.split("*") for each in segments]
        names = {(at, nth): "" for at, each in enumerate(texts) for nth in range(len(each) - 1)}
        for name, place in places:
            at, _, nth = place.partition(":")[0].partition(".")
            if at.isdecimal():  # `unmatched` can have a selector that reads nothing.
                names[int(at), int(nth or 0)] = name
        pairs = tuple((name, at) for (at, _), name in names.items())
        return cls._of(stored_shape, texts, pairs, open_ended)

    @classmethod
    def _of(
        cls,
        text: str,
        segments: Iterable[list[str]],
        names: tuple[tuple[str, int], ...],
        open_ended: bool,
    ) -> Self:
        """Each of `segments` is given as the texts around its names."""
        folded = [
            tuple(unquote(each, errors="surrogateescape").casefold() for each in texts)
            for texts in segments
        ]
        literals = tuple(texts[0] if len(texts) == 1 else None for texts in folded)
        with_names = [
            (at, _MixedSegment(texts)) for at, texts in enumerate(folded) if len(texts) > 1
        ]
        mixed = tuple(pair for pair in with_names if pair[1] != _ANY_SEGMENT)
        return cls(text, literals, names, open_ended, mixed)

    @property
    def shape(self) -> str:
        """The same text for all patterns that match the same paths. Each name is a `*`."""
        segments = self.filled("*")
        return "/" + "/".join([*segments, "**"] if self.open_ended else segments)

    @property
    def stored_shape(self) -> str:
        return quote(self.shape, safe="/*", errors="replace")

    @property
    def example_path(self) -> str:
        """A path that matches this pattern, and is unlikely to match a narrower one."""
        rest = [_UNUSUAL_SEGMENT] * _UNUSUAL_DEPTH if self.open_ended else []
        segments = [*self.filled(_UNUSUAL_SEGMENT), *rest]
        return "/" + "/".join(quote(each, safe="", errors="replace") for each in segments)

    def filled(self, value: str) -> list[str]:
        """The segments, with `value` for each name and `*`."""
        return [value.join(texts) for texts in self._texts()]

    def place_of(self, name: str) -> str:
        """Where a `{name}` stands. Two patterns read the same value from the same place."""
        position = dict(self.names).get(name)
        for at, pattern in self.mixed:
            if at == position:
                texts = (quote(each, "", errors="replace") for each in pattern.texts)
                return f"{at}.{self._names_at(at).index(name)}:{'*'.join(texts)}"
        return str(position)

    def matches(self, folded: Sequence[str]) -> bool:
        if len(folded) != len(self.literals) and not (
            self.open_ended and len(folded) > len(self.literals)
        ):
            return False
        for literal, segment in zip(self.literals, folded, strict=False):
            if literal is not None and literal != segment:
                return False
        return all(pattern.gaps(folded[at]) for at, pattern in self.mixed)

    def values(self, segments: Sequence[str]) -> dict[str, str]:
        """Each name's value, in segments that match."""
        values = {name: segments[at] for name, at in self.names}
        for at, pattern in self.mixed:
            values.update(zip(self._names_at(at), pattern.values(segments[at]), strict=False))
        return values

    def segments_as_sent(self, path: str) -> list[str] | None:
        """The segments of a path that matches, with any `;` or `#` left in the names' values."""
        for segments in readings(_SESSION_ID.sub("", path).replace("#", "%23"), cuts=[""]):
            for at, texts in enumerate(self._texts()[: len(segments)]):
                if not _share_a_segment((segments[at].casefold(),), texts):
                    segments[at] = re.split("[;#]", segments[at])[0]
            if self.matches([each.casefold() for each in segments]):
                return segments
        return None

    def covers(self, other: "PathPattern") -> bool:
        """Whether every path that matches `other` matches this pattern too."""
        return (self.open_ended or not other.open_ended) and self.matches(other.filled(_ANY_TEXT))

    def overlaps(self, other: "PathPattern") -> bool:
        """Whether some path matches both patterns."""
        shorter, longer = sorted((self, other), key=lambda pattern: len(pattern.literals))
        if not shorter.open_ended and len(shorter.literals) != len(longer.literals):
            return False
        for one, another in zip(self.literals, other.literals, strict=False):
            if one is not None and another is not None and one != another:
                return False
        return all(map(_share_a_segment, self._texts(), other._texts()))

    def _texts(self) -> list[tuple[str, ...]]:
        mixed = dict(self.mixed)
        return [
            mixed.get(at, _ANY_SEGMENT).texts if literal is None else (literal,)
            for at, literal in enumerate(self.literals)
        ]

    def _names_at(self, position: int) -> list[str]:
        return [name for name, at in self.names if at == position]


def _segments(text: str) -> tuple[list[str], bool]:
    """The segments before a final `**`, and whether there is one."""
    segments = [segment for segment in text.split("/") if segment]
    return (segments[:-1], True) if segments[-1:] == ["**"] else (segments, False)


def _check(segment: str) -> None:
    if segment.startswith(":"):
        raise ValueError(f"expected {{{segment[1:]}}} in place of {segment}")
    has_stray_sign = segment != "*" and re.search(r"[{}*<>]", PLACEHOLDER.sub("", segment))
    if has_stray_sign or segment in (".", ".."):
        raise ValueError(f"expected plain text, {{name}}, * or a final ** in place of {segment}")
    if "}{" in segment:
        raise ValueError(f"expected some text between the names in {segment}")


def _share_a_segment(one: tuple[str, ...], another: tuple[str, ...]) -> bool:
    fewer, more = sorted((one, another), key=len)
    if len(more) == 1:
        return fewer == more
    return (
        bool(_MixedSegment(more).gaps(fewer[0]))
        if len(fewer) == 1
        else _MixedSegment(more).overlaps(_MixedSegment(fewer))
    )
