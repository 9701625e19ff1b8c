"""Faults and warnings that lie between fields, or between routes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from proxy.config.faults import Fault
from proxy.config.layers import Stack
from proxy.config.placeholders import probe_faults
from proxy.config.rulebook import FALLBACK_NAME, Rulebook
from proxy.fields.scalars import one_of
from proxy.rules.routing import PatternIndex
from proxy.rules.rule import Rule
from proxy.rules.selectors import WHOLE_PATH, Selector

_UUID_LENGTH = 36
_VOUCHERS = {
    "auth": ("authorize", "an auth: selector reads the answer of authorize", "{path: /whoami}"),
    "auth_body": (
        "authorize",
        "an auth_body: selector reads the answer of authorize",
        "{path: /whoami}",
    ),
    "jwt": ("jwt", "a jwt: selector reads the token that is verified by jwt", "{jwks_url: URL}"),
}

# The field at fault, the field that it disagrees with, and what was expected.
Conflict = tuple[str, str, str]


def faults_in(book: Rulebook) -> Iterator[Fault]:
    if book.guards_unmatched:
        yield from _against_the_fallback(book)
    for stack, rule in _in_use(book):
        for name, relies_on, message in _conflicts(stack, rule):
            if all(map(stack.is_sound, (name, relies_on))):
                yield _fault(stack, name, message)
    yield from _hidden_lookups(book)


def warnings_about(book: Rulebook) -> Iterator[Fault]:
    stacks = book.stacks
    for index, hiders in _hidden(book.rules):
        places = " and ".join(str(stacks[each].route.place()) for each in hiders)
        yield stacks[index].route.fault(
            f"this route is never used: it is hidden by an earlier one, at {places}", "path"
        )
    for stack, rule in _in_use(book):
        if rule.policy.ignore and rule.policy.compare == "bytes":
            layer = stack.origin("ignore") or stack.route
            yield layer.fault("has no effect with compare: bytes", "ignore")
        keeps_some = any(each.then != "free" for each in rule.outcomes)
        kept = rule.store_statuses | rule.doubt_statuses
        if not keeps_some and kept.isdisjoint(range(200, 400)):
            layer = stack.origin("store_statuses") or stack.route
            message = "no success is stored, so its retry is forwarded again; add 2xx"
            yield layer.fault(message, "store_statuses")


def _in_use(book: Rulebook) -> Iterator[tuple[Stack, Rule]]:
    return (pair for pair in zip(book.stacks, book.rules, strict=True) if pair[1].mode != "off")


def _fault(stack: Stack, name: str, message: str) -> Fault:
    layer = stack.origin(name) or stack.route
    expected, semicolon, hint = message.partition("; ")
    if stack.is_fallback:
        expected += " (for requests that match no route)"
        semicolon, hint = "; ", f"{hint}{' to defaults, or ' if hint else ''}set unmatched: pass"
    elif layer is not stack.route:
        expected += f" (for the route at {stack.route.place()})"
    return layer.fault(f"{expected}{semicolon}{hint}", name)


def _conflicts(stack: Stack, rule: Rule) -> Iterator[Conflict]:
    in_path = [f"path:{name}" for name, _ in rule.path.names]
    for name, selector in _selectors(dict(stack.rule)):
        if _needs_a_name(selector) and str(selector) not in in_path and not rule.is_fallback:
            hint = f"; did you mean {one_of(in_path)}?" if in_path else ", which has none"
            yield name, "path", f"expected path: to name a {{name}} in the route's path{hint}"
        if selector.source in _VOUCHERS:
            voucher, reads, example = _VOUCHERS[selector.source]
            if getattr(stack.rule, voucher) is None:
                yield name, voucher, f"{reads}, which is not set; add {voucher}: {example}"
    stored = {"key": rule.key_scheme.key, "remember": tuple(rule.remember.values())}
    for name, selectors in stored.items():
        if rule.jwt and rule.jwt.source in selectors:
            yield name, "jwt", "expected nothing that holds the token, since it is stored and shown"

    for message in probe_faults(stack, rule):
        yield "probe", "remember", message
    if rule.scope_required is True and not rule.key_scheme.scope:
        yield "scope_required", "scope", "expected a scope, or every request would be refused"
    if rule.key_scheme.format != "any" and rule.max_key_length < _UUID_LENGTH:
        yield "max_key_length", "format", f"expected {_UUID_LENGTH} or more, to fit a UUID"
    if rule.lookup:
        carried = {f"path:{name}" for name, _ in rule.lookup.names}
        for each in sorted(rule.scope_selectors):
            lacks = "a GET has no body" if each.source == "body" else "this path has no such name"
            if each.source in ("body", "path") and str(each) not in carried:
                reads = f"scope or namespace reads {each.source}:, and {lacks}"
                yield "lookup", "scope", f"could find no record, since {reads}"


def _needs_a_name(selector: Selector) -> bool:
    return selector.source == "path" and selector != WHOLE_PATH


def _selectors(values: Mapping[str, Any]) -> Iterator[tuple[str, Selector]]:
    """Each selector in some rule fields, with its field's name."""
    other = values.get("also_look_up")
    for name in ("key", "scope", "namespace"):
        yield from ((name, each) for each in values.get(name, ()))
        yield from (("also_look_up", each) for each in getattr(other, name, None) or ())
    yield from (("remember", each) for each in values.get("remember", {}).values())


def _against_the_fallback(book: Rulebook) -> Iterator[Fault]:
    for name, selector in _selectors(book.defaults.values):
        if _needs_a_name(selector):
            message = "reads path:, which a request that matches no route does not have"
            yield book.defaults.fault(f"{message}; set unmatched: pass", name)
    for stack in book.stacks:
        # A record finds its probe by its route's name.
        if stack.rule.name == FALLBACK_NAME and not stack.is_fallback:
            message = "this name is taken by unmatched: guard; rename it, or set unmatched: pass"
            yield stack.route.fault(message, "name")


def _hidden_lookups(book: Rulebook) -> Iterator[Fault]:
    """The first route answers a lookup, and would deny a record that another one made."""
    first: dict[str, tuple[Stack, Rule]] = {}
    for stack, rule in _in_use(book):
        if rule.lookup and rule.mode == "enforce":
            earlier, its_rule = first.setdefault(rule.lookup.shape, (stack, rule))
            if _ways_to_find(its_rule) != _ways_to_find(rule):
                place = earlier.route.place()
                message = f"the route at {place} has this lookup, and finds records in another way"
                yield stack.route.fault(f"{message}; give each a path of its own", "lookup")


def _ways_to_find(rule: Rule) -> set[object]:
    return {
        (frozenset(each.scope), frozenset(each.namespace), each.format == "any", each.unique_keys)
        for each in rule.schemes
    }


def _hidden(rules: Sequence[Rule]) -> Iterator[tuple[int, list[int]]]:
    """Each rule whose every method is taken by earlier rules, with those rules."""
    earlier = PatternIndex()
    for index, rule in enumerate(rules):
        takers: dict[str, int] = {}
        for other in earlier.candidates(rule.path.literals):
            if rules[other].path.covers(rule.path):
                takers = dict.fromkeys(rule.methods & rules[other].methods, other) | takers
        if len(takers) == len(rule.methods):
            yield index, sorted(set(takers.values()))
        else:
            earlier.add(index, rule.path)
