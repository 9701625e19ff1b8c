"""Errors and warnings that no single field shows: they lie between fields, or between routes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from proxy.config.errors import Diagnostic
from proxy.config.layers import FALLBACK_NAME, LayeredRule, RuleSet
from proxy.fields.scalars import Text, did_you_mean, one_of
from proxy.rules.probe import ITEM
from proxy.rules.routing import PatternIndex
from proxy.rules.rule import Rule
from proxy.rules.selectors import WHOLE_PATH, Selector
from proxy.rules.values import BUILT_IN_PLACEHOLDERS
from proxy.templates import names_in

_UUID_LENGTH = 36

# For each kind of selector that needs a section: its name, the reason, and an example of it.
_NEEDED_SECTIONS = {
    "auth": ("authorize", "an auth: selector reads the answer of authorize", "{path: /whoami}"),
    "auth_body": (
        "authorize",
        "an auth_body: selector reads the answer of authorize",
        "{path: /whoami}",
    ),
    "jwt": ("jwt", "a jwt: selector reads the token that is verified by jwt", "{jwks_url: URL}"),
}

# Strings, quoted names and comments. Braces in these are SQL's own, as in '{a,b}'.
_SQL_TEXT = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""", re.DOTALL)

# The field to report, the field that it disagrees with, and what was expected.
Conflict = tuple[str, str, str]


def errors_in(rule_set: RuleSet) -> Iterator[Diagnostic]:
    if rule_set.guards_unmatched:
        yield from _conflicts_with_unmatched(rule_set)
    for stack, rule in _in_use(rule_set):
        for name, relies_on, message in _conflicts(stack, rule):
            if all(map(stack.is_valid, (name, relies_on))):
                yield _error_in(stack, name, message)
    yield from _hidden_lookups(rule_set)


def warnings_about(rule_set: RuleSet) -> Iterator[Diagnostic]:
    layered_rules = rule_set.layered_rules
    for index, earlier in _hidden(rule_set.rules):
        if layered_rules[index].is_exemption:
            continue
        places = " and ".join(str(layered_rules[each].route.place()) for each in earlier)
        yield layered_rules[index].route.diagnostic(
            f"this route is never used: it is hidden by an earlier one, at {places}", "path"
        )
    for stack, rule in _in_use(rule_set):
        ignores_in_body = any(not each.startswith("query:") for each in rule.ignore)
        if ignores_in_body and rule.compare == "bytes":
            layer = stack.origin("ignore") or stack.route
            yield layer.diagnostic("has no effect with compare: bytes", "ignore")
        keeps_some = any(each.then != "free" for each in rule.outcomes)
        kept = rule.store_statuses | rule.doubt_statuses
        if not keeps_some and kept.isdisjoint(range(200, 400)):
            layer = stack.origin("store_statuses") or stack.route
            message = "no success is stored, so its retry is forwarded again; add 2xx"
            yield layer.diagnostic(message, "store_statuses")


def _in_use(rule_set: RuleSet) -> Iterator[tuple[LayeredRule, Rule]]:
    return (
        pair
        for pair in zip(rule_set.layered_rules, rule_set.rules, strict=True)
        if pair[1].mode != "off"
    )


def _error_in(stack: LayeredRule, name: str, message: str) -> Diagnostic:
    """Points to the line that sets the field. If that is a default, it names the route too."""
    layer = stack.origin(name) or stack.route
    expected, semicolon, hint = message.partition("; ")
    if stack.is_fallback:
        expected += " (for requests that match no route)"
        semicolon, hint = "; ", f"{hint}{' to defaults, or ' if hint else ''}set unmatched: pass"
    elif layer is not stack.route:
        expected += f" (for the route at {stack.route.place()})"
    return layer.diagnostic(f"{expected}{semicolon}{hint}", name)


def _conflicts(stack: LayeredRule, rule: Rule) -> Iterator[Conflict]:
    in_path = [f"path:{name}" for name, _ in rule.path.names]
    for name, selector in _selectors(dict(stack.rule)):
        if _reads_a_path_name(selector) and str(selector) not in in_path and not rule.is_fallback:
            hint = f"; did you mean {one_of(in_path)}?" if in_path else ", which has none"
            yield name, "path", f"expected path: to name a {{name}} in the route's path{hint}"
        if selector.source in _NEEDED_SECTIONS:
            section, reads, example = _NEEDED_SECTIONS[selector.source]
            if getattr(stack.rule, section) is None:
                yield name, section, f"{reads}, which is not set; add {section}: {example}"
    stored = {"key": rule.key_scheme.key, "remember": tuple(rule.remember.values())}
    for name, selectors in stored.items():
        if rule.jwt and rule.jwt.source in selectors:
            yield name, "jwt", "expected nothing that holds the token, since it is stored and shown"

    for message in _placeholder_errors(stack, rule):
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


def _placeholder_errors(stack: LayeredRule, rule: Rule) -> list[str]:
    """A probe that asks about the wrong payment can free a paid key, so a typo is an error."""
    if (probe := rule.probe) is None or not stack.is_valid("probe"):
        return []
    known = (*BUILT_IN_PLACEHOLDERS, *rule.remember)
    choices = [f"{{{each}}}" for each in known]
    written = (stack.origin("probe") or stack.route).written["probe"]
    sql = _SQL_TEXT.sub(" ", probe.sql or "")
    templates = {"path": probe.path, "body": probe.body, "sql": sql, "headers": probe.headers}
    errors = []
    for part, template in templates.items():
        # A variable may hold a secret: it is never quoted, and in a header it may have any braces.
        in_file = set(names_in(_before_variables(written.get(part))))
        for name in names_in(template):
            if name not in known and (name in in_file or part != "headers"):
                has = "have" if part == "headers" else "has"
                shown = f"{{{name}}}" if name in in_file else "a {name} from a variable"
                hint = did_you_mean(f"{{{name}}}", choices) or "; add it to remember"
                errors.append(f"its {part} {has} {shown}, but expected {one_of(choices)}{hint}")
    errors += [
        f"its sql has {{{name}}} inside quotes or a comment; write it bare, since it is bound"
        for name in names_in(_SQL_TEXT.findall(probe.sql or ""))
        if name in known
    ]
    if not errors and set(names_in(templates)).isdisjoint(known):
        errors.append(
            "expected {key}, {attempt} or a remembered {name} in its path, headers, body or sql, "
            "or one answer would settle every payment"
        )
    errors += [
        f"its answer has {{{name}}}, but expected {one_of(['{item.NAME}', *choices])}"
        for name in (names_in([probe.answer.headers, probe.answer.body]) if probe.answer else ())
        if name not in (ITEM, *known)
    ]
    return errors


def _before_variables(value: Any) -> Any:
    """The texts of a value as they stand in the file."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [_before_variables(each) for each in items]
    return value.written if isinstance(value, Text) else value


def _reads_a_path_name(selector: Selector) -> bool:
    return selector.source == "path" and selector != WHOLE_PATH


def _selectors(values: Mapping[str, Any]) -> Iterator[tuple[str, Selector]]:
    """Each selector in some rule fields, with its field's name."""
    other = values.get("also_look_up")
    for name in ("key", "scope", "namespace"):
        yield from ((name, each) for each in values.get(name, ()))
        yield from (("also_look_up", each) for each in getattr(other, name, None) or ())
    yield from (("remember", each) for each in values.get("remember", {}).values())


def _conflicts_with_unmatched(rule_set: RuleSet) -> Iterator[Diagnostic]:
    for name, selector in _selectors(rule_set.defaults.values):
        if _reads_a_path_name(selector):
            message = "reads path:, which a request that matches no route does not have"
            yield rule_set.defaults.diagnostic(f"{message}; set unmatched: pass", name)
    for stack in rule_set.layered_rules:
        # A record finds its probe by its route's name.
        if stack.rule.name == FALLBACK_NAME and not stack.is_fallback:
            message = "this name is taken by unmatched: guard; rename it, or set unmatched: pass"
            yield stack.route.diagnostic(message, "name")


def _hidden_lookups(rule_set: RuleSet) -> Iterator[Diagnostic]:
    """Only the first route with a lookup path serves it, and might not find the others' records."""
    first: dict[str, tuple[LayeredRule, Rule]] = {}
    for stack, rule in _in_use(rule_set):
        if rule.lookup and rule.mode == "enforce":
            earlier, its_rule = first.setdefault(rule.lookup.shape, (stack, rule))
            if _ways_to_find(its_rule) != _ways_to_find(rule):
                place = earlier.route.place()
                message = f"the route at {place} has this lookup, and finds records in another way"
                yield stack.route.diagnostic(f"{message}; give each a path of its own", "lookup")


def _ways_to_find(rule: Rule) -> set[object]:
    return {
        (frozenset(each.scope), frozenset(each.namespace), each.format == "any", each.unique_keys)
        for each in rule.schemes
    }


def _hidden(rules: Sequence[Rule]) -> Iterator[tuple[int, list[int]]]:
    """The index of each rule that earlier rules hide for all its methods, with their indexes."""
    earlier = PatternIndex()
    for index, rule in enumerate(rules):
        hidden_by: dict[str, int] = {}
        for other in earlier.candidates(rule.path.literals):
            if rules[other].path.covers(rule.path):
                hidden_by = dict.fromkeys(rule.methods & rules[other].methods, other) | hidden_by
        if len(hidden_by) == len(rule.methods):
            yield index, sorted(set(hidden_by.values()))
        else:
            earlier.add(index, rule.path)
