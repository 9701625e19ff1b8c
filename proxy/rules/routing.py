"""Which rule a request gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, Protocol, TypeVar

from proxy.rules.paths import PathPattern, readings
from proxy.rules.rule import Mode, Rule
from proxy.rules.selectors import WHOLE_PATH

CACHED_PATHS = 256  # An arbitrary bound. Most payments go to a few paths.
_PROTECTION = {"off": 0, "shadow": 1, "enforce": 2}


class Routable(Protocol):
    """A rule in force, or a route that the database remembers."""

    @property
    def methods(self) -> frozenset[str]: ...
    @property
    def path(self) -> PathPattern: ...
    @property
    def mode(self) -> Mode: ...
    @property
    def is_fallback(self) -> bool: ...


T = TypeVar("T")
R = TypeVar("R", bound=Routable)


@dataclass(frozen=True, slots=True)
class Match(Generic[R]):
    rule: R
    path_values: Mapping[str, str]


class PatternIndex(Generic[T]):
    """Items filed by the plain segments of their patterns, so that a path meets only a few."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._filed: dict[tuple[int, ...], dict[tuple[str | None, ...], list[int]]] = {}

    def add(self, pattern: PathPattern, item: T) -> None:
        positions = tuple(at for at, each in enumerate(pattern.literals) if each is not None)
        segments = tuple(each for each in pattern.literals if each is not None)
        self._filed.setdefault(positions, {}).setdefault(segments, []).append(len(self._items))
        self._items.append(item)

    def candidates(self, folded: Sequence[str | None]) -> list[T]:
        """Those whose plain segments these have, in the order in which they were added."""
        found: list[int] = []
        for positions, by_segments in self._filed.items():
            if not positions or positions[-1] < len(folded):
                found += by_segments.get(tuple([folded[at] for at in positions]), ())
        return [self._items[number] for number in sorted(found)]


class Router(Generic[R]):
    def __init__(self, rules: Sequence[R]) -> None:
        self._by_method: dict[str, PatternIndex[R]] = {}
        for rule in rules:
            for method in rule.methods:
                self._by_method.setdefault(method, PatternIndex()).add(rule.path, rule)
        self.match = lru_cache(CACHED_PATHS)(self._match)

    def _match(self, method: str, path: str) -> Match[R] | None:
        """The first rule for a request. Of a path's readings, the best protected one counts."""
        if (index := self._by_method.get(method)) is None:
            return None
        best: Match[R] | None = None
        for nth, segments in enumerate(readings(path)):
            folded = [segment.casefold() for segment in segments]
            candidates = index.candidates(folded)
            rule = next((each for each in candidates if each.path.matches(folded)), None)
            # An unusual reading must not take a request from an `off` or `shadow` route and give
            # it to `unmatched`.
            if rule is None or (nth and rule.is_fallback):
                continue
            if best is None or _rank(rule) > _rank(best.rule):
                values = rule.path.values(segments)
                values[WHOLE_PATH.name] = "/" + "/".join(folded)
                best = Match(rule, values)
        return best


def match(rules: tuple[Rule, ...], method: str, path: str) -> Match[Rule] | None:
    """For callers that keep no Router of their own."""
    return _router(rules).match(method, path)


def match_lookup(rules: tuple[Rule, ...], path: str) -> Match[Rule] | None:
    """The first rule whose `lookup` is this path. The key is among the values."""
    # No backend reads this path, so a `;` in it is a part of the key.
    segments = readings(path.replace(";", "%3B"))[0]
    folded = [segment.casefold() for segment in segments]
    for rule in _lookups(rules).candidates(folded):
        if rule.lookup and rule.lookup.matches(folded):
            return Match(rule, rule.lookup.values(segments))
    return None


@lru_cache(maxsize=4)
def _router(rules: tuple[Rule, ...]) -> Router[Rule]:
    return Router(rules)


@lru_cache(maxsize=4)
def _lookups(rules: tuple[Rule, ...]) -> PatternIndex[Rule]:
    index = PatternIndex[Rule]()
    for rule in rules:
        if rule.lookup and rule.mode == "enforce":
            index.add(rule.lookup, rule)
    return index


def _rank(rule: Routable) -> tuple[int, bool]:
    return _PROTECTION[rule.mode], not rule.is_fallback
