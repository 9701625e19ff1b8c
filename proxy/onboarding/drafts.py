"""From operations to a few rules: what they share goes in `defaults`, and like routes are one."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from proxy.config.loader import Traced
from proxy.onboarding.descriptions import fields, text
from proxy.onboarding.operations import WRITES, Parameter, Survey, WriteOperation
from proxy.onboarding.patterns import narrowest_first
from proxy.rules.paths import PathPattern
from proxy.rules.routing import match
from proxy.rules.selectors import Selector

USUAL_KEY = ["header:Idempotency-Key", "header:X-Idempotency-Key"]
USUAL_SCOPE = ["header:Authorization", "header:X-API-Key", "header:API-Key"]

_MOST_LISTED = 30  # past this, routes that `defaults` describe are folded into one
_MOST_EXCEPTIONS = 80
_MOST_PREFIXES = 4


@dataclass
class Draft:
    defaults: dict[str, Any] = field(default_factory=dict)
    routes: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Need(NamedTuple):
    """How an operation differs from `defaults`."""

    key: tuple[str, ...] = ()
    required: bool = False
    namespace: str = ""
    mode: str = ""


_Needs = dict[tuple[PathPattern, str], _Need]  # by path and method


def without_description(has_preset: bool) -> Draft:
    if has_preset:
        return Draft()
    note = (
        "Without a description, every POST and PATCH that has a key is guarded. Check `key` and "
        "`scope`, and list the routes that must have a key."
    )
    return Draft({"key": USUAL_KEY, "scope": USUAL_SCOPE}, [], [note])


def from_survey(survey: Survey, basis: Traced, has_preset: bool) -> Draft:
    """`basis` is what the file would be with no rules of its own."""
    draft = Draft(notes=list(survey.notes))
    operations = _behind(urlsplit(basis.settings.upstream.url).path, survey.operations, draft)
    keys = [each.key for each in operations if each.key]
    # A tie goes to a header, whatever the order of the file.
    names = sorted(map(str, keys), key=lambda name: (not name.startswith("header:"), name))
    usual = [name for name, _ in Counter(names).most_common(1)] or USUAL_KEY
    scope = list(survey.scope.values())
    if has_preset:
        keying = basis.settings.rules[0].key_scheme
        if not set(map(Selector.parse, scope)) <= set(keying.scope):
            draft.defaults["scope"] = scope
        usual = [str(each) for each in keying.key]
        operations = [each for each in operations if not _is_covered(each, basis)]
    else:
        draft.defaults = {"key": usual, "required": False, "scope": scope or USUAL_SCOPE}
        if not scope:
            draft.notes.append("It does not say who is calling. Check `scope`.")
    if (longest := max(map(_max_length, keys), default=0)) > 255:
        draft.defaults["max_key_length"] = longest
    if keyless := sum(each.key is None for each in operations):
        among = f"{len(operations)} operations{' outside the preset' if has_preset else ''}"
        draft.notes.append(
            f"It names no key for {keyless} of {among}. Those are guarded only when a request has "
            f"one in {' or '.join(usual)}."
        )

    needs = _needs(operations, usual)
    if len(needs) > _MOST_LISTED:
        needs = _folded(needs, draft)
    if not has_preset and all(need.required for need in needs.values()):
        del draft.defaults["required"]  # it is the built-in default
    draft.routes = _routes(needs, None if has_preset else draft.defaults.get("required", True))
    return draft


def _behind(prefix: str, operations: list[WriteOperation], draft: Draft) -> list[WriteOperation]:
    """The proxy puts the upstream's path before each request's, so callers leave it out."""
    if not prefix or not all(
        f"{each.pattern.text}/".startswith(f"{prefix}/") for each in operations
    ):
        return operations
    draft.notes.append(f"upstream.url ends in {prefix}, so callers and routes leave that out.")
    return [
        each._replace(pattern=PathPattern.parse(each.pattern.text.removeprefix(prefix) or "/"))
        for each in operations
    ]


def _is_covered(operation: WriteOperation, basis: Traced) -> bool:
    """Whether one of the preset's own routes knows it."""
    rules = basis.settings.rules
    found = match(rules, operation.method, "/" + "/".join(operation.pattern.filled("1")))
    if found is None or not basis.stacks[rules.index(found.rule)].route.location:
        return False
    return operation.key is None or Selector.parse(str(operation.key)) in found.rule.key_scheme.key


def _max_length(key: Parameter) -> int:
    written = text((key.about | fields(key.about.get("schema"))).get("maxLength")).removesuffix(
        ".0"
    )
    return int(written) if written.isdecimal() and len(written) < 6 else 0


def _needs(operations: list[WriteOperation], usual: list[str]) -> _Needs:
    by_default = set(map(Selector.parse, usual))
    reads_body = any(each.source == "body" for each in by_default)
    spelled: dict[str, PathPattern] = {}
    alike: dict[tuple[PathPattern, str], list[WriteOperation]] = {}
    for each in operations:
        pattern = spelled.setdefault(each.pattern.shape, each.pattern)
        alike.setdefault((pattern, each.method), []).append(each)
    needs = {}
    for place, group in alike.items():
        keys = {Selector.parse(str(each.key)): str(each.key) for each in group if each.key}
        needs[place] = _Need(
            () if keys.keys() <= by_default else tuple(keys.values()),
            all(each.key and each.key.is_required for each in group),
            # A key that is all of a body may be another request's, as in "cancel by key".
            "path:**" if all(each.has_only_key for each in group) else "",
            # Looking for a key in an upload would hold all of it in memory.
            "off" if reads_body and not keys and all(each.is_upload for each in group) else "",
        )
    return needs


def _folded(needs: _Needs, draft: Draft) -> _Needs:
    if sum(need != _Need() for need in needs.values()) > _MOST_EXCEPTIONS:
        needs = {place: need._replace(required=False) for place, need in needs.items()}
        draft.notes.append(
            "Too many routes demand a key to list them, so a request with none goes to the backend "
            "unguarded. Add `required: true` routes for those that move money."
        )
    kept = {place: need for place, need in needs.items() if need != _Need()}
    groups: dict[str | None, list[tuple[PathPattern, str]]] = {}
    for pattern, method in needs:
        if (pattern, method) not in kept:
            groups.setdefault(next(iter(pattern.literals), None), []).append((pattern, method))
    if len(groups) > _MOST_PREFIXES:
        groups = {None: [place for group in groups.values() for place in group]}
    for group in groups.values():
        columns = zip(*(each.text.split("/")[1:] for each, _ in group), strict=False)
        shared = takewhile(lambda column: len(set(column)) == 1 and column[0] != "**", columns)
        rest = PathPattern.parse("/".join(["", *(column[0] for column in shared), "**"]))
        is_one_path = len({pattern for pattern, _ in group}) == 1
        kept |= {(pattern if is_one_path else rest, method): _Need() for pattern, method in group}
    # A plain route stays if one that differs would take its requests.
    differing = [place for place, need in kept.items() if need != _Need()]
    return kept | {
        (pattern, method): need
        for (pattern, method), need in needs.items()
        if any(method == its and other.overlaps(pattern) for other, its in differing)
    }


def _routes(needs: _Needs, is_required: bool | None) -> list[dict[str, Any]]:
    """`is_required` is what `defaults` say; None if a preset's stand under them."""
    methods: dict[tuple[PathPattern, _Need], list[str]] = {}
    for (pattern, method), need in needs.items():
        methods.setdefault((pattern, need), []).append(method)
    routes = []
    for pattern, need in sorted(methods, key=lambda pair: narrowest_first(pair[0])):
        route: dict[str, Any] = {"path": pattern.text}
        if (listed := sorted(methods[pattern, need], key=WRITES.index)) != ["POST"]:
            route["methods"] = listed
        if need.required != is_required:
            route["required"] = need.required
        others = {"key": list(need.key), "namespace": need.namespace, "mode": need.mode}
        routes.append(route | {name: value for name, value in others.items() if value})
    return routes
