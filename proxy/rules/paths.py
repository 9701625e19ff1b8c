"""Path patterns, such as `/orders/{id}:capture` or `/v1/**`.

They match generously, because a path that the backend accepts and the proxy misses is an unguarded
payment. Letter case and empty segments do not count, and `readings` gives every way in which a
backend might split a path that has odd characters.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Self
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


# One segment of a pattern, as the case-folded texts around its names. So `refunds` is ("refunds",),
# and `{id}:capture` is ("", ":capture"). Each name stands for one character or more.
_Segment = tuple[str, ...]

_ANY_SEGMENT = ("", "")
_ANY_TEXT = "A"  # No case-folded text has a capital, so only a name can match this.
_UNUSUAL_SEGMENT, _UNUSUAL_DEPTH = "~any~", 12  # Arbitrary, and unlikely to be in any route.


@dataclass(frozen=True, slots=True)
class PathPattern:
    text: str
    segments: tuple[_Segment, ...]  # Those before a final `**`.
    names: tuple[tuple[str, int], ...]  # Each `{name}` with its segment's position.
    open_ended: bool  # It ends in `**`.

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
        folded = tuple(_folded(PLACEHOLDER.sub("*", each)) for each in segments)
        return cls(text, folded, tuple(names.items()), open_ended)

    @classmethod
    def from_stored(cls, stored_shape: str, places: Iterable[tuple[str, str]] = ()) -> Self:
        """Undoes `stored_shape`. That drops names, so `places` has each one's `place_of`."""
        segments, open_ended = _segments(stored_shape)
        folded = tuple(map(_folded, segments))
        names = {(at, nth): "" for at, each in enumerate(folded) for nth in range(len(each) - 1)}
        for name, place in places:
            at, _, nth = place.partition(":")[0].partition(".")
            if at.isdecimal():  # `unmatched` can have a selector that reads nothing.
                names[int(at), int(nth or 0)] = name
        pairs = tuple((name, at) for (at, _), name in names.items())
        return cls(stored_shape, folded, pairs, open_ended)

    @property
    def literals(self) -> tuple[str | None, ...]:
        """Each segment's plain text, or None where it has a name or `*`."""
        return tuple(texts[0] if len(texts) == 1 else None for texts in self.segments)

    @property
    def shape(self) -> str:
        """The same text for all patterns that match the same paths. Each name is a `*`."""
        segments = self.filled("*")
        return "/" + "/".join([*segments, "**"] if self.open_ended else segments)

    @property
    def stored_shape(self) -> str:
        """As `shape`, but percent-encoded, so that a literal `*` is not taken for a name."""
        segments = list(map(_encoded, self.segments))
        return "/" + "/".join([*segments, "**"] if self.open_ended else segments)

    @property
    def example_path(self) -> str:
        """A path that matches this pattern, and is unlikely to match a narrower one."""
        rest = [_UNUSUAL_SEGMENT] * _UNUSUAL_DEPTH if self.open_ended else []
        segments = [*self.filled(_UNUSUAL_SEGMENT), *rest]
        return "/" + "/".join(quote(each, safe="", errors="replace") for each in segments)

    def filled(self, value: str) -> list[str]:
        """The segments, with `value` for each name and `*`."""
        return [value.join(texts) for texts in self.segments]

    def segments_with(self, values: Mapping[str, str]) -> list[str]:
        """The segments before a final `**`, with each name that has a value replaced by it."""
        segments = map(unquote, _segments(self.text)[0])
        return [PLACEHOLDER.sub(lambda name: values.get(name[1], "*"), each) for each in segments]

    def place_of(self, name: str) -> str:
        """Where a `{name}` stands. Two patterns read the same value from the same place."""
        position = dict(self.names).get(name)
        for at, texts in enumerate(self.segments):
            if at == position and _has_text_beside_a_name(texts):
                return f"{at}.{self._names_at(at).index(name)}:{_encoded(texts)}"
        return str(position)

    def matches(self, folded: Sequence[str]) -> bool:
        extra = len(folded) - len(self.segments)
        has_right_length = extra == 0 or (extra > 0 and self.open_ended)
        return has_right_length and all(map(_fits, self.segments, folded))

    def values(self, segments: Sequence[str]) -> dict[str, str]:
        """Each name's value, in segments that match."""
        values = {name: segments[at] for name, at in self.names}
        for at, texts in enumerate(self.segments):
            if _has_text_beside_a_name(texts):
                found = _values_in(texts, segments[at])
                values.update(zip(self._names_at(at), found, strict=False))
        return values

    def segments_as_sent(self, path: str) -> list[str] | None:
        """The segments of a path that matches, with any `;` or `#` left in the names' values."""
        for segments in readings(_SESSION_ID.sub("", path).replace("#", "%23"), cuts=[""]):
            for at, texts in enumerate(self.segments[: len(segments)]):
                if not _fits(texts, segments[at].casefold()):
                    segments[at] = re.split("[;#]", segments[at])[0]
            if self.matches([each.casefold() for each in segments]):
                return segments
        return None

    def covers(self, other: "PathPattern") -> bool:
        """Whether every path that matches `other` matches this pattern too."""
        return (self.open_ended or not other.open_ended) and self.matches(other.filled(_ANY_TEXT))

    def overlaps(self, other: "PathPattern") -> bool:
        """Whether some path matches both patterns."""
        shorter, longer = sorted((self, other), key=lambda pattern: len(pattern.segments))
        lengths_agree = shorter.open_ended or len(shorter.segments) == len(longer.segments)
        return lengths_agree and all(map(_overlap, self.segments, other.segments))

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


def _encoded(texts: Sequence[str]) -> str:
    return "*".join(quote(each, safe="", errors="replace") for each in texts)


def _folded(segment: str) -> _Segment:
    """From a segment that has `*` in place of each name."""
    return tuple(unquote(each, errors="surrogateescape").casefold() for each in segment.split("*"))


def _has_text_beside_a_name(texts: _Segment) -> bool:
    return len(texts) > 1 and texts != _ANY_SEGMENT


@cache
def _regex(texts: _Segment) -> re.Pattern[str]:
    """Each name but the last is as short as can be. Atomic groups prevent slow backtracking."""
    first, *between, last = map(re.escape, texts)
    middle = "".join(f"(?>(.+?){text})" for text in between)
    return re.compile(f"{first}{middle}(.+){last}", re.DOTALL)


def _fits(texts: _Segment, folded: str) -> bool:
    return texts[0] == folded if len(texts) == 1 else bool(_regex(texts).fullmatch(folded))


def _values_in(texts: _Segment, segment: str) -> list[str]:
    """What stands in the place of each name, in the letter case in which it was sent."""
    found = _regex(texts).fullmatch(segment.casefold())
    spans = map(found.span, range(1, len(texts))) if found else ()
    # Folding can lengthen a text: ß becomes ss.
    unfolded = [at for at, each in enumerate(segment) for _ in each.casefold()] + [len(segment)]
    return [segment[unfolded[start] : unfolded[end]] for start, end in spans]


def _overlap(one: _Segment, other: _Segment) -> bool:
    fewer, more = sorted((one, other), key=len)
    if len(fewer) == 1:
        return _fits(more, fewer[0])
    starts_agree = one[0].startswith(other[0]) or other[0].startswith(one[0])
    return starts_agree and (one[-1].endswith(other[-1]) or other[-1].endswith(one[-1]))
