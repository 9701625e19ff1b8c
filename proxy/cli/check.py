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

from proxy.cli.tables import table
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

_HIDDEN = "(not shown)"
_SECTIONS = ("probe", "jwt", "cors", "also_look_up")  # each of their members gets a row
_SECRETS = ("jwt.secret", "probe.database_url")
_SECRET_TEMPLATES = ("probe.body", "probe.sql")  # only their placeholders are shown
_URLS = ("probe.path", "jwt.jwks_url", "authorize")  # the values in their queries are hidden
_EFFECTS = {
    "enforce": "is guarded",
    "shadow": "is counted, and always forwarded",
    "off": "streams through unguarded",
}

Row = tuple[str, str, str]


def run(
    config: Path | None, flags: dict[str, str | None], method: str | None, path: str | None
) -> None:
    request = None if method is None else _request(method, path)
    needs_upstream = config is not None or flags["preset"] is None  # A preset alone needs none.
    loaded = load_with_origins(config, flags, needs_upstream=needs_upstream)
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


def summary(loaded: SettingsWithOrigins) -> Iterator[str]:
    yield "The configuration is valid. Its routes, in the order in which they are tried:"
    rows = []
    for rule, stack in zip(loaded.settings.rules, loaded.layered_rules, strict=True):
        path = "unmatched, with a key" if stack.is_fallback else stack.route.written["path"]
        rows.append((",".join(sorted(rule.methods)), _as_written(path), rule.mode))
    yield from table(rows, indent="  ")


def explanation(loaded: SettingsWithOrigins, method: str, path: str) -> Iterator[str]:
    rules = loaded.settings.rules
    if method == "GET" and (found := match_lookup(rules, path)):
        name = _name_of(loaded.layers_of(found.rule))
        yield f"{method} {path} is the lookup of the route {name}, and is answered by the proxy."
        return
    found = match(rules, method, path)
    if found is None:
        yield f"{method} {path} matches no route, so it streams through unguarded."
        methods = sorted({each for rule in rules for each in rule.methods})
        matches = {each: match(rules, each, path) for each in methods}
        others = [each for each, other in matches.items() if other and not other.rule.is_fallback]
        if others:
            yield f"The path has a route for {', '.join(others)}."
        return
    rule, effect = found.rule, _EFFECTS[found.rule.mode]
    stack = loaded.layers_of(rule)
    if stack.is_fallback:
        yield f"{method} {path} matches no route. With a key it {effect}, as the route unmatched."
    else:
        yield f"{method} {path} matches the route {_name_of(stack)}, and {effect}."
    rows = [_row(stack.route, name) for name in ("path", "lookup") if name in stack.route.written]
    selectors = (*rule.scope_selectors, *rule.remember.values())
    read = {*dict(rule.path.names), *(each.name for each in selectors if each.source == "path")}
    for name, value in found.path_values.items():
        if name in read:
            rows.append((f"path:{name}", value, "the request"))
    yield from table([*rows, *_rows(stack, rule)], indent="  ")
    if rule.key_scheme.reads_any_key_header:
        yield "With no other key, a header whose name ends in Idempotency-Key is the key."


def _name_of(stack: LayeredRule) -> str:
    return _as_written(stack.route.written.get("name") or stack.route.written["path"])


def _rows(stack: LayeredRule, rule: Rule) -> Iterator[Row]:
    for name, field in RuleFields.model_fields.items():
        layer = stack.origin(name)
        if layer is None:
            yield name, _as_written(field.default), "built-in default"
        elif name == "errors":
            by_code: dict[str, RuleLayer] = {}
            for each in reversed(stack.layers):
                by_code |= dict.fromkeys(each.values.get("errors", ()), each)
            yield from (_row(each, name, code) for code, each in by_code.items())
        elif name in _SECTIONS and layer.written[name]:
            for member in layer.written[name]:
                yield _row(layer, name, member, remembered=rule.remember)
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
    for part in field:
        value = value[part]
    name = ".".join(map(str, field))
    if name == "probe.headers":
        value = dict.fromkeys(value or (), _HIDDEN)
    elif name in _SECRETS:
        value = _HIDDEN
    elif name in _SECRET_TEMPLATES:
        known = (*BUILT_IN_PLACEHOLDERS, *remembered)
        used = [f"{{{each}}}" for each in dict.fromkeys(names_in(value)) if each in known]
        value = f"{_HIDDEN} with {', '.join(used)}" if used else _HIDDEN
    elif name in _URLS:
        value = re.sub(r"([?&][^=&]*=)(?!\$?\{)[^&}]+", r"\1...", _as_written(value))
    return name, _as_written(value), _origin(layer, *field)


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
