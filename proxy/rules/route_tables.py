"""Changing a route's key scheme without forgetting the keys that were claimed before.

A key scheme decides which record a request meets, so under a new one a retry would find nothing
and be charged again. To prevent that, the database remembers every *route table* that a proxy has
run with: its routes in order, each with its scheme. A request is matched against each table, and
is looked up under every scheme that this gives.

Looking up is not enough while proxies disagree, because one that has not heard of the new scheme
would forward a key that another has just paid. But proxies join one at a time, so of any two, the
later one knows the other's table. It writes a *fence* at the id that the other would claim (see
store/fences.py), and the primary key then lets only one of them through.

A table goes through three stages:

- active: a proxy has run with it in the last day. It is looked up, and fenced.
- lapsed: no proxy runs with it, but some of its records may be live. It is looked up.
- retired: a pass through the records found none that needs it, and it was deleted.

The tables are a set and not a sequence, so an undo or the restart of an old proxy is nothing
special. This module is the logic; store/route_tables.py keeps the set.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from proxy.rules.keys import KeyScheme, mark_of, may_offer
from proxy.rules.paths import PathPattern
from proxy.rules.routing import CACHED_PATHS, Match, Router, match_lookup
from proxy.rules.rule import Mode, Rule
from proxy.rules.selectors import Sources

# How long a table stays active after a proxy last ran with it. This is the time that a rollout or
# a rollback may take, and that release 2, which does not report in, may go on running.
ACTIVE_S = 86_400.0
# A proxy that has not been able to report in for this long claims nothing. Others fence its table
# for this long beyond ACTIVE_S, so the two can never disagree about whether it is active.
GRACE_S = 3600.0
# By then nobody claims under a table any more, so a pass through the records misses none.
CHECK_AFTER_S = ACTIVE_S + 2 * GRACE_S


@dataclass(frozen=True, eq=False)
class StoredRoute:
    """As much of a rule as decides which record a request meets."""

    methods: frozenset[str]
    shape: str
    stored_schemes: tuple[str, ...]  # none if the route was off
    is_fallback: bool

    @property
    def mode(self) -> Mode:
        return "enforce" if self.stored_schemes else "off"

    @cached_property
    def schemes(self) -> dict[str, KeyScheme]:
        """By their marks."""
        return {mark_of(each): KeyScheme.from_stored(each) for each in self.stored_schemes}

    @cached_property
    def path(self) -> PathPattern:
        places = (KeyScheme.path_places(each) for each in self.stored_schemes)
        return PathPattern.from_stored(self.shape, [pair for each in places for pair in each])


class RouteTable:
    """A file's routes, in the form in which they are stored."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.routes = [
            StoredRoute(
                frozenset(each["methods"]),
                each["shape"],
                tuple(each["schemes"]),
                each["is_fallback"],
            )
            for each in json.loads(text)
        ]
        self.router = Router(self.routes)

    @staticmethod
    def text_of(rules: Sequence[Rule]) -> str:
        return json.dumps(
            [
                {
                    "methods": sorted(rule.methods),
                    "shape": rule.path.stored_shape,
                    "schemes": [] if rule.mode == "off" else list(rule.stored_schemes),
                    "is_fallback": rule.is_fallback,
                }
                for rule in rules
            ]
        )

    def __reduce__(self) -> tuple[type["RouteTable"], tuple[str]]:
        """Tables are sent to worker processes, and a router's cache cannot be pickled."""
        return RouteTable, (self.text,)


def digest_of(table_text: str) -> str:
    return sha256(table_text.encode()).hexdigest()[:32]


class KnownTable(NamedTuple):
    """A row of idempotency_route_tables."""

    digest: str
    table: RouteTable
    first_joined: int
    joined: int
    idle_s: float  # since a proxy last ran with it
    # By a scheme's mark, the Unix time at which its last record expires. None until the records
    # have been read, and then any scheme may be needed.
    needs: Mapping[str, float] | None = None
    is_check_due: bool = False

    @property
    def is_active(self) -> bool:
        return self.idle_s < ACTIVE_S + GRACE_S

    def is_needed(self, mark: str) -> bool:
        return self.needs is None or mark in self.needs


class OtherScheme(NamedTuple):
    """A scheme besides its rule's own, under which a request may have a record."""

    scheme: KeyScheme
    mark: str
    path_values: Mapping[str, str]
    is_active: bool  # a running proxy may claim under it, so its id needs a fence
    # A table with the rule's own scheme, whose ids every record of this scheme has fenced. If there
    # is one, nothing is charged twice when this scheme cannot be evaluated.
    fenced_table: KnownTable | None = None


class Route(Struct, frozen=True):
    """The rule for a request, and all the schemes that apply to it."""

    rule: Rule
    path_values: Mapping[str, str]
    others: tuple[OtherScheme, ...] = ()
    # The field, `jwt` or `authorize`, for want of which a live record could be missed.
    missing_field: str | None = None

    def may_have_key(self, head: Sources) -> bool:
        """As far as can be told before the body is read."""
        return may_offer(self.rule.key_scheme, head) or any(
            may_offer(each.scheme, replace(head, path=each.path_values)) for each in self.others
        )


class Change(NamedTuple):
    """A request to which a remembered table gives another scheme than the rules do."""

    method: str
    shape: str
    rule: Rule
    other: OtherScheme
    known: KnownTable

    @property
    def missing_field(self) -> str | None:
        return None if self.other.fenced_table else self.rule.lacks_for(self.other.scheme)

    @property
    def relies_on(self) -> KnownTable | None:
        """The table whose fences protect records that the rules cannot look up."""
        return self.other.fenced_table if self.rule.lacks_for(self.other.scheme) else None

    def needed_until(self, now: float) -> float:
        """A Unix time. Until the records have been read it is an estimate, by today's `ttl`."""
        if self.known.needs is not None:
            return self.known.needs[self.other.mark]
        return now - self.known.idle_s + max(CHECK_AFTER_S, self.rule.policy.ttl_s)

    def __str__(self) -> str:
        before, after = self.other.scheme.spelled_out(), self.rule.key_scheme.spelled_out()
        fields = [name for name in before if before[name] != after[name]]
        changes = [f"{name} was {before[name]}, now {after[name]}" for name in fields]
        return f"{self.method} {self.shape}: {'; '.join(changes) or 'a path value has moved'}"


class Routing:
    """Finds the route for a request, given the rules in force and the remembered tables."""

    def __init__(self, rules: Sequence[Rule], tables: Sequence[KnownTable] = ()) -> None:
        """`tables` includes that of the rules themselves."""
        self.rules, self.router, self._tables = rules, Router(rules), tables
        own_digest = digest_of(RouteTable.text_of(rules))
        self._other_tables = [each for each in tables if each.digest != own_digest]
        self._with_lookup = tuple(rule for rule in rules if rule.lookup)
        self.route = lru_cache(CACHED_PATHS)(self._route)

    def lookup_route(self, path: str) -> Route | None:
        """For a GET on `lookup`, which does not say to which of the route's paths the key went."""
        if not (self._with_lookup and (found := match_lookup(self._with_lookup, path))):
            return None
        rule, others = found.rule, list(_also_look_up(found))
        segments = rule.path.segments_with(found.path_values)
        for known in self._other_tables:
            for route in known.table.routes:
                if route.methods & rule.methods and route.path.overlaps(rule.path):
                    values = dict(found.path_values)
                    if route.path.matches([each.casefold() for each in segments]):
                        values = route.path.values(segments) | values  # by their earlier names
                    others += [
                        OtherScheme(scheme, mark, values, False)
                        for mark, scheme in route.schemes.items()
                        if known.is_needed(mark) and not rule.lacks_for(scheme)
                    ]
                    if route.methods >= rule.methods and route.path.covers(rule.path):
                        break
        return Route(rule, found.path_values, _merged(rule, others))

    def changes(self) -> Iterator[Change]:
        """Found by trying one path for each route, old or new. A change that shows only where two
        patterns cross, as /a/{x} and /{y}/b do, is not listed, though `route` handles it."""
        for known in self._other_tables:
            routes: list[Rule | StoredRoute] = [*known.table.routes, *self.rules]
            samples = {
                (method, each.path.shape): each for each in routes for method in each.methods
            }
            for (method, shape), route in samples.items():
                path = route.path.example_path
                if (found := self.router.match(method, path)) and found.rule.mode != "off":
                    for other in self._schemes_in(known, found.rule, method, path):
                        yield Change(method, shape, found.rule, other, known)

    def marks_needed(self, known: KnownTable, method: str, path: str, mark: str | None) -> set[str]:
        """The schemes of a table without which these rules would not find a certain record.

        Release 1 put no mark on its records, so those may be of any scheme.
        """
        theirs = known.table.router.match(method, path)
        marks = set(theirs.rule.schemes) if theirs else set()
        if (ours := self.router.match(method, path)) and ours.rule.mode != "off":
            marks.difference_update(ours.rule.scheme_marks)
        return marks if mark is None else marks & {mark}

    def _route(self, method: str, path: str) -> Route | None:
        if (found := self.router.match(method, path)) is None:
            return None
        rule = found.rule
        if rule.mode == "off" or not (self._other_tables or rule.also_look_up):
            return Route(rule, found.path_values)
        others, missing_field = list(_also_look_up(found)), None
        for known in self._other_tables:
            for other in self._schemes_in(known, rule, method, path):
                others.append(other)
                if not other.fenced_table:
                    missing_field = missing_field or rule.lacks_for(other.scheme)
        return Route(rule, found.path_values, _merged(rule, others), missing_field)

    def _schemes_in(
        self, known: KnownTable, rule: Rule, method: str, path: str
    ) -> Iterator[OtherScheme]:
        if found := known.table.router.match(method, path):
            for mark, scheme in found.rule.schemes.items():
                if mark not in rule.scheme_marks and known.is_needed(mark):
                    fenced = self._fenced_by(known, rule.scheme_mark, method, path)
                    yield OtherScheme(scheme, mark, found.path_values, known.is_active, fenced)

    def _fenced_by(self, known: KnownTable, mark: str, method: str, path: str) -> KnownTable | None:
        """A table with that scheme which has been active for the whole life of `known`."""
        for each in self._tables:
            if each.is_active and each.joined < known.first_joined:
                found = each.table.router.match(method, path)
                if found and mark in found.rule.schemes:
                    return each
        return None


def _also_look_up(found: Match[Rule]) -> Iterator[OtherScheme]:
    rule = found.rule
    if len(rule.schemes) > 1:
        yield OtherScheme(rule.schemes[1], rule.scheme_marks[1], found.path_values, True)


def _merged(rule: Rule, others: list[OtherScheme]) -> tuple[OtherScheme, ...]:
    """One for each scheme, however many tables have it."""
    by_mark: dict[str, OtherScheme] = {}
    for other in others:
        if other.is_active or other.mark not in by_mark:
            by_mark[other.mark] = other
    by_mark.pop(rule.scheme_mark, None)
    return tuple(by_mark.values())
