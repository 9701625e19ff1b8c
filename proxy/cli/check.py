"""The `check` command: validates a configuration, and shows the rule that a request gets.

With no request it lists the routes. With one it prints each field of the matching rule, and the
line that set it. People paste this output into tickets, so values that may be secret are hidden.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from proxy.config.layers import LayeredRule, RuleLayer
from proxy.config.loader import SettingsWithOrigins, load_with_origins
from proxy.errors import printable
from proxy.fields.scalars import Text
from proxy.messages import HEADER_NAME
from proxy.rules.probe import Probe
from proxy.rules.routing import match, match_lookup
from proxy.rules.rule import Rule, RuleFields
from proxy.rules.values import BUILT_IN_PLACEHOLDERS
from proxy.shipped import PRESETS
from proxy.templates import names_in


def run(
    config: Path | None, flags: dict[str, str | None], method: str | None, path: str | None
) -> None:
    request = None if method is None else _request(method, path)
    # A preset can be looked at with no backend in mind.
    loaded = load_with_origins(
        config, flags, needs_upstream=config is not None or flags["preset"] is None
    )
    for warning in loaded.settings.warnings:
        typer.echo(f"warning: {warning}", err=True)
    for line in explanation(loaded, *request) if request else summary(loaded):
        typer.echo(printable(line))


def _request(method: str, target: str | None) -> tuple[str, str]:
    if target is None or not HEADER_NAME.fullmatch(method):
        raise typer.BadParameter(
            "expected a method and a path, as in: check --config FILE POST /v1/refunds"
        )
    path = re.split(r"[?#]", re.sub(r"^https?://[^/?#]*/?", "/", target))[0]
    if not path.startswith("/"):
        raise typer.BadParameter("expected a PATH that starts with /")
    return method.upper(), path


_WIDEST_PADDING = 60  # Arbitrary. One long value should not widen the whole table.
_HIDDEN = "(not shown)"
_SECTIONS = ("probe", "jwt", "cors", "also_look_up")  # each of their members gets a row

Row = tuple[str, str, str]


def summary(loaded: SettingsWithOrigins) -> Iterator[str]:
    yield "The configuration is valid. Its routes, in the order in which they are tried:"
    yield from _table(
        [
            (",".join(sorted(rule.methods)), _path_of(stack), rule.mode)
            for rule, stack in zip(loaded.settings.rules, loaded.layered_rules, strict=True)
        ]
    )


def _path_of(stack: LayeredRule) -> str:
    return (
        "unmatched, with a key" if stack.is_fallback else _as_written(stack.route.written["path"])
    )


def explanation(loaded: SettingsWithOrigins, method: str, path: str) -> Iterator[str]:
    rules = loaded.settings.rules
    if method == "GET" and (found := match_lookup(rules, path)):
        name = _name_of(loaded.layered_rules[rules.index(found.rule)])
        yield f"{method} {path} is the lookup of the route {name}, and is answered by the proxy."
        return
    found = match(rules, method, path)
    if found is None:
        yield f"{method} {path} matches no route, so it streams through unguarded."
        methods = sorted({each for rule in rules for each in rule.methods})
        if others := [
            each
            for each in methods
            if (other := match(rules, each, path)) and not other.rule.is_fallback
        ]:
            yield f"The path has a route for {', '.join(others)}."
        return
    stack = loaded.layered_rules[rules.index(found.rule)]
    effect = {
        "enforce": "is guarded",
        "shadow": "is counted, and always forwarded",
        "off": "streams through unguarded",
    }[found.rule.mode]
    if stack.is_fallback:
        yield f"{method} {path} matches no route. With a key it {effect}, as the route unmatched."
    else:
        yield f"{method} {path} matches the route {_name_of(stack)}, and {effect}."
    own = [_row(stack.route, name) for name in ("path", "lookup") if name in stack.route.written]
    read = {
        *dict(found.rule.path.names),
        *(s.name for s in found.rule.scope_selectors if s.source == "path"),
        *(s.name for s in found.rule.remember.values() if s.source == "path"),
    }
    values = [
        (f"path:{each}", value, "the request")
        for each, value in found.path_values.items()
        if each in read
    ]
    yield from _table([*own, *values, *_rows(stack, found.rule)])
    if found.rule.key_scheme.reads_any_key_header:
        yield "With no other key, a header whose name ends in Idempotency-Key is the key."


def _name_of(stack: LayeredRule) -> str:
    return _as_written(stack.route.written.get("name") or stack.route.written["path"])


def _rows(stack: LayeredRule, rule: Rule) -> Iterator[Row]:
    for name, field in RuleFields.model_fields.items():
        layer = stack.origin(name)
        if layer is None:
            yield name, _as_written(field.default), "built-in default"
        elif name == "errors":
            by_code = {
                code: each
                for each in reversed(stack.layers)
                for code in each.values.get("errors", ())
            }
            yield from (_row(each, name, code) for code, each in by_code.items())
        elif name in _SECTIONS and layer.written[name]:
            yield from (
                _row(layer, name, member, remembered=rule.remember)
                for member in layer.written[name]
            )
            if name == "probe":
                yield from _probe_defaults(rule, layer.written[name])
        elif name == "outcomes" and isinstance(entries := layer.written[name], list) and entries:
            yield from (_row(layer, name, number) for number in range(len(entries)))
        else:
            yield _row(layer, name)


def _probe_defaults(rule: Rule, written: dict[str, Any]) -> Iterator[Row]:
    """The defaults that keep a probe from freeing a paid key are worth showing."""
    for name in ("host", "control"):
        default = Probe.model_fields[name].default
        applies = name != "host" or (rule.probe is not None and rule.probe.sends_payments_host)
        if name not in written and applies:
            yield f"probe.{name}", _as_written(default), "built-in default"


def _row(layer: RuleLayer, *field: str | int, remembered: Iterable[str] = ()) -> Row:
    """A field's name, its value with any secret hidden, and where it was set."""
    value: Any = layer.written
    for name in field:
        value = value[name]
    if field == ("probe", "headers"):
        value = dict.fromkeys(value or (), _HIDDEN)
    elif field in (
        ("jwt", "secret"),
        ("probe", "database_url"),
        ("probe", "body"),
        ("probe", "sql"),
    ):
        known = (*BUILT_IN_PLACEHOLDERS, *remembered)
        names = ", ".join(f"{{{name}}}" for name in dict.fromkeys(names_in(value)) if name in known)
        value = f"{_HIDDEN} with {names}" if names and field[1] in ("body", "sql") else _HIDDEN
    elif field in (("probe", "path"), ("jwt", "jwks_url"), ("authorize",)):
        value = re.sub(r"([?&][^=&]*=)(?!\$?\{)[^&}]+", r"\1...", _as_written(value))
    return ".".join(map(str, field)), _as_written(value), _origin(layer, *field)


def _origin(layer: RuleLayer, *field: str | int) -> str:
    place, path = layer.place(*field), layer.document.path
    if not layer.location:
        return str(place)
    source = f"preset {path.stem}, line {place.line}" if path.is_relative_to(PRESETS) else place
    return f"{'defaults' if layer.location == ('defaults',) else 'route'}, {source}"


def _as_written(value: Any) -> str:
    """A value as its file has it, so a `${NAME}` shows as that and not as its secret."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_as_written(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_written, value)) + "]"
    if isinstance(value, str):
        return value.written if isinstance(value, Text) else value
    return "none" if value is None else json.dumps(value)


def _table(rows: list[Row]) -> Iterator[str]:
    first = max(len(row[0]) for row in rows)
    second = min(_WIDEST_PADDING, max(len(row[1]) for row in rows))
    return (f"  {a:{first}}  {b:{second}}  {c}" for a, b, c in rows)
