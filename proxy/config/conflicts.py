"""Errors and warnings that no single field shows: they lie between fields, or between routes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from proxy.config.errors import Diagnostic
from proxy.config.layers import FALLBACK_NAME, LayeredRule, RuleSet
from proxy.fields.scalars import Text, did_you_mean, one_of
from proxy.rules.probe import ITEM, Probe
from proxy.rules.routing import PatternIndex
from proxy.rules.rule import Rule
from proxy.rules.selectors import WHOLE_PATH, Selector
from proxy.rules.values import BUILT_IN_PLACEHOLDERS
from proxy.templates import names_in

_UUID_LENGTH = 36

# Strings, quoted names and comments. Braces in these are SQL's own, as in '{a,b}'.
_SQL_TEXT = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""", re.DOTALL)

# The field to report, the field that it disagrees with, and what was expected.
Conflict = tuple[str, str, str]


def errors_in(rule_set: RuleSet) -> Iterator[Diagnostic]:
    if rule_set.guards_unmatched:
        yield from _conflicts_with_unmatched(rule_set)
    in_use = [stack for stack in rule_set.layered_rules if stack.rule.mode != "off"]
    for stack in in_use:
        for name, relies_on, message in _conflicts(stack):
            if stack.is_valid(name) and stack.is_valid(relies_on):
                yield _error_in(stack, name, message)
    yield from _hidden_lookups(in_use)


def warnings_about(rule_set: RuleSet) -> Iterator[Diagnostic]:
    yield from _hidden_routes(rule_set.layered_rules)
    for stack in rule_set.layered_rules:
        if (rule := stack.rule).mode == "off":
            continue
        ignores_in_body = any(not each.startswith("query:") for each in rule.ignore)
        if ignores_in_body and rule.compare == "bytes":
            yield stack.diagnostic("has no effect with compare: bytes", "ignore")
        keeps_some = any(each.then != "free" for each in rule.outcomes)
        kept = rule.store_statuses | rule.doubt_statuses
        if not keeps_some and kept.isdisjoint(range(200, 400)):
            message = "no success is stored, so its retry is forwarded again; add 2xx"
            yield stack.diagnostic(message, "store_statuses")


def _error_in(stack: LayeredRule, name: str, message: str) -> Diagnostic:
    """Points to the line that sets the field. If that is a default, it names the route too."""
    expected, semicolon, hint = message.partition("; ")
    if stack.is_fallback:
        expected += " (for requests that match no route)"
        semicolon, hint = "; ", f"{hint}{' to defaults, or ' if hint else ''}set unmatched: pass"
    elif stack.origin(name) not in (None, stack.route):
        expected += f" (for the route at {stack.route.place()})"
    return stack.diagnostic(f"{expected}{semicolon}{hint}", name)


def _conflicts(stack: LayeredRule) -> Iterator[Conflict]:
    rule = stack.rule
    in_path = [f"path:{name}" for name, _ in rule.path.names]
    for name, selector in _selectors(dict(rule)):
        if _reads_a_path_name(selector) and str(selector) not in in_path and not rule.is_fallback:
            hint = f"; did you mean {one_of(in_path)}?" if in_path else ", which has none"
            yield name, "path", f"expected path: to name a {{name}} in the route's path{hint}"
        if selector.source == "jwt" and rule.jwt is None:
            reads = "a jwt: selector reads the token that is verified by jwt"
            yield name, "jwt", f"{reads}, which is not set; add jwt: {{jwks_url: URL}}"
        if selector.source in ("auth", "auth_body") and rule.authorize is None:
            reads = f"an {selector.source}: selector reads the response of authorize"
            yield name, "authorize", f"{reads}, which is not set; add authorize: {{path: /whoami}}"
    stored = {"key": rule.key_scheme.key, "remember": tuple(rule.remember.values())}
    for name, selectors in stored.items():
        if rule.jwt and rule.jwt.source in selectors:
            yield name, "jwt", "expected nothing that holds the token, since it is stored and shown"

    if rule.probe and stack.is_valid("probe"):
        written = (stack.origin("probe") or stack.route).written["probe"]
        for message in _placeholder_errors(rule.probe, written, rule.remember):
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


def _placeholder_errors(probe: Probe, written: Any, remembered: Iterable[str]) -> list[str]:
    """A probe that asks about the wrong payment can free a paid key, so a typo is an error."""
    known = (*BUILT_IN_PLACEHOLDERS, *remembered)
    choices = [f"{{{each}}}" for each in known]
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
            "or one response would settle every payment"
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


def _hidden_lookups(in_use: list[LayeredRule]) -> Iterator[Diagnostic]:
    """Only the first route with a lookup path serves it, and might not find the others' records."""
    first: dict[str, LayeredRule] = {}
    for stack in in_use:
        if stack.rule.lookup and stack.rule.mode == "enforce":
            earlier = first.setdefault(stack.rule.lookup.shape, stack)
            if _ways_to_find(earlier.rule) != _ways_to_find(stack.rule):
                place = earlier.route.place()
                message = f"the route at {place} has this lookup, and finds records in another way"
                yield stack.route.diagnostic(f"{message}; give each a path of its own", "lookup")


def _ways_to_find(rule: Rule) -> set[object]:
    return {
        (frozenset(each.scope), frozenset(each.namespace), each.format == "any", each.unique_keys)
        for each in rule.schemes
    }


def _hidden_routes(layered_rules: list[LayeredRule]) -> Iterator[Diagnostic]:
    """A route is hidden if, for each of its methods, an earlier one matches all its paths."""
    earlier = PatternIndex[Rule]()
    for stack in layered_rules:
        rule, uncovered, places = stack.rule, stack.rule.methods, []
        for other in earlier.candidates(rule.path.literals):
            if other.methods & uncovered and other.path.covers(rule.path):
                uncovered -= other.methods
                places.append(other.place)
        if uncovered:
            earlier.add(rule.path, rule)
        elif not stack.is_exemption:
            hidden = f"it is hidden by an earlier one, at {' and '.join(places)}"
            yield stack.route.diagnostic(f"this route is never used: {hidden}", "path")
