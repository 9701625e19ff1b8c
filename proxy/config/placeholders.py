"""Whether a probe's placeholders ask what they mean. A wrong question frees a paid key."""

import re
from collections.abc import Iterator
from typing import Any

from proxy.config.layers import Stack
from proxy.fields.scalars import Text, did_you_mean, one_of
from proxy.rules.rule import Rule
from proxy.rules.values import BUILT_IN_PLACEHOLDERS
from proxy.templates import names_in

# Braces in these are SQL's own, as in '{a,b}'.
_SQL_TEXT = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""", re.DOTALL)


def probe_faults(stack: Stack, rule: Rule) -> Iterator[str]:
    if (probe := rule.probe) is None or not stack.is_sound("probe"):
        return
    known = _known(rule)
    sql = _SQL_TEXT.sub(" ", probe.sql or "")
    templates = {"path": probe.path, "body": probe.body, "sql": sql}
    faults = [
        _unknown(part, name, name in _typed(stack, part), known)
        for part, template in templates.items()
        for name in names_in(template)
        if name not in known
    ]
    faults += _unknown_in_headers(stack, rule)
    faults += [
        f"its sql has {{{name}}} inside quotes or a comment; write it bare, since it is bound"
        for name in names_in(_SQL_TEXT.findall(probe.sql or ""))
        if name in known
    ]
    if not faults and set(names_in([probe.headers, *templates.values()])).isdisjoint(known):
        faults.append(
            "expected {key}, {attempt} or a remembered {name} in its path, headers, body or sql, "
            "or one answer would settle every payment"
        )
    yield from faults


def _unknown_in_headers(stack: Stack, rule: Rule) -> list[str]:
    """A secret from a variable may hold any braces."""
    assert rule.probe
    known, typed = _known(rule), _typed(stack, "headers")
    unknown = (name for name in names_in(rule.probe.headers) if name not in known)
    return [_unknown("headers", name, True, known) for name in unknown if name in typed]


def _known(rule: Rule) -> tuple[str, ...]:
    return (*BUILT_IN_PLACEHOLDERS, *rule.remember)


def _typed(stack: Stack, part: str) -> set[str]:
    """The names that stand in the file itself, and so may be quoted."""
    layer = stack.origin("probe") or stack.route
    return set(names_in(_as_typed(layer.written["probe"].get(part))))


def _as_typed(value: Any) -> Any:
    if isinstance(value, dict | list):
        return [_as_typed(each) for each in (value.values() if isinstance(value, dict) else value)]
    return value.written if isinstance(value, Text) else value


def _unknown(part: str, name: str, is_typed: bool, known: tuple[str, ...]) -> str:
    choices = [f"{{{each}}}" for each in known]
    hint = did_you_mean(f"{{{name}}}", choices) or "; add it to remember"
    unknown = f"{{{name}}}" if is_typed else "a {name} from a variable"
    has = "have" if part == "headers" else "has"
    return f"its {part} {has} {unknown}, but expected {one_of(choices)}{hint}"
