"""The `init` command: turns an API's operations into a short configuration file.

`_draft` decides on the rules. What most operations share goes in `defaults`, and each route states
only how it differs. In a large API, the routes that do not differ are folded into a few wildcards.
`generate_config` renders the draft as commented YAML, and loads the result to make sure that it is
valid. `run`, at the end, is the command.
"""

import gc
import posixpath
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import typer

from proxy.config import ConfigError, load
from proxy.config.loader import SettingsWithOrigins, load_with_origins
from proxy.errors import printable
from proxy.onboarding.files import BadInput, to_yaml
from proxy.onboarding.init_operations import ApiSummary, Operation
from proxy.onboarding.openapi import WRITES, Description
from proxy.rules.paths import PathPattern
from proxy.rules.routing import match
from proxy.rules.rule import RuleFields
from proxy.rules.selectors import Selector

USUAL_KEY: list[str] = RuleFields.model_fields["key"].default
USUAL_SCOPE: list[str] = RuleFields.model_fields["scope"].default

# These limits are arbitrary. They keep the file short enough for a person to review.
_MAX_LISTED = 30  # With more routes than this, those with no overrides are folded.
_MAX_EXCEPTIONS = 80  # With more that have overrides, the fields in `_EXPENDABLE` are dropped.
_MAX_NOTES, _MAX_NOTE_LENGTH = 12, 400
_MAX_NAMED = 4  # How many routes a note names.
_MAX_PREFIXES = 4  # With more first segments, one wildcard covers them all.

# The overrides that a large API can do without, the least important first, each with its note.
_EXPENDABLE = {
    "remember": "Too many routes have an order's reference to list them. Add `remember` to those "
    "that move money.",
    "required": "Too many routes demand a key to list them, so a request with none goes to the "
    "backend unguarded. Add `required: true` routes for those that move money.",
}
_NO_DESCRIPTION = (
    "Without a description, every write that has a key is guarded. Check `key` and `scope`, and "
    "list the routes that must have a key."
)

Fields = dict[str, Any]  # As they are written in the file.
Routes = dict[tuple[PathPattern, str], Fields]  # The overrides for each path and method.


class Draft(NamedTuple):
    defaults: Fields
    routes: list[Fields]
    notes: list[str]


def _draft(api: ApiSummary, base: SettingsWithOrigins, has_preset: bool) -> Draft:
    """Draft the rules. `base` is the configuration with only the upstream and the preset set."""
    notes, prefix = list(dict.fromkeys(api.notes)), urlsplit(base.settings.upstream.url).path
    operations = _without_upstream_path(prefix, api.operations, notes)
    token_endpoints = [each for each in operations if each.issues_tokens]
    operations = [each for each in operations if not each.issues_tokens]
    if api.authorization_changes:
        notes += _advice_on_tokens(operations)
    keys = [each.key for each in operations if each.key]
    scope = sorted(api.scope.values())
    defaults: Fields
    if has_preset:
        scheme = base.settings.rules[0].key_scheme
        is_in_preset = set(map(Selector.parse, scope)) <= set(scheme.scope)
        defaults = {} if is_in_preset else {"scope": scope}
        usual = [str(each) for each in scheme.key]
        operations = [each for each in operations if not _is_covered(each, base)]
    else:
        # A tie for the commonest key goes to a header, whatever the order of the file.
        names = sorted(map(str, keys), key=lambda name: (not name.startswith("header:"), name))
        usual = [mode(names)] if names else USUAL_KEY
        defaults = {"key": usual, "required": False, "scope": scope or USUAL_SCOPE}
        if not scope:
            notes.append("It does not say who is calling. Check `scope`.")
    if (longest := max((each.max_length for each in keys), default=0)) > 255:
        defaults["max_key_length"] = longest
    if keyless := sum(each.key is None for each in operations):
        among = f"{len(operations)} operations{' outside the preset' if has_preset else ''}"
        notes.append(
            f"It names no key for {keyless} of {among}. Those are guarded only when a request has "
            f"one in {' or '.join(usual)}."
        )

    routes = _routes(operations, set(map(Selector.parse, usual)))
    if token_endpoints:
        paths = dict.fromkeys(each.pattern.text for each in token_endpoints)
        notes.append(
            "Routes that seem to issue access tokens are off, so that no token is stored or "
            f"replayed. Check that they move no money: {', '.join(paths)}"
        )
        routes |= {(each.pattern, each.method): {"mode": "off"} for each in token_endpoints}
    if len(routes) > _MAX_LISTED:
        routes = _folded(routes, notes)
    if not has_preset and all("required" in each or "mode" in each for each in routes.values()):
        del defaults["required"]  # It is true unless the file says otherwise.
    # A preset has its own idea of `required`, so then every route states it.
    inherited = None if has_preset else defaults.get("required", True)
    return Draft(defaults, list(_as_written(routes, inherited)), notes)


def _without_upstream_path(
    prefix: str, operations: list[Operation], notes: list[str]
) -> list[Operation]:
    """The proxy puts the upstream's path before each request's, so callers leave it out."""
    inside = []
    for each in operations:
        if f"{each.pattern.text}/".startswith(f"{prefix}/"):
            path = each.pattern.text.removeprefix(prefix) or "/"
            inside.append(replace(each, pattern=PathPattern.parse(path)))
        elif not each.issues_tokens:
            return operations  # The description's paths do not include the upstream's.
    if prefix:
        notes.append(f"upstream.url ends in {prefix}, so callers and routes leave that out.")
    return inside


def _advice_on_tokens(operations: list[Operation]) -> Iterator[str]:
    """`jwt:` refuses every request that has no token, so it is advised only where all have one."""
    risk = (
        "Authorization may change between a payment and its retry. Such a retry is not charged "
        "again, but it gets 409 in place of its response."
    )
    suited = [f"{each.method} {each.pattern.text}" for each in operations if each.needs_token]
    if len(suited) == len(operations):
        yield f"{risk} Better: `jwt:` with `scope: jwt:sub` if tokens are JWTs, or `authorize:`."
        return
    yield f"{risk} Better: `authorize:`, which works with any kind of credential."
    if suited:
        more = f" and {len(suited) - _MAX_NAMED} more" if len(suited) > _MAX_NAMED else ""
        yield (
            "In `defaults`, `jwt:` would lock out callers who have no token, such as those with an "
            "API key. If the tokens are JWTs, set it with `scope: jwt:sub` only on the routes that "
            f"always need one: {', '.join(suited[:_MAX_NAMED])}{more}"
        )


def _is_covered(operation: Operation, base: SettingsWithOrigins) -> bool:
    """Whether a route that the preset lists matches this operation and reads its key."""
    path = "/" + "/".join(operation.pattern.filled("1"))
    found = match(base.settings.rules, operation.method, path)
    if found is None or not base.layers_of(found.rule).route.location:
        return False
    return operation.key is None or Selector.parse(str(operation.key)) in found.rule.key_scheme.key


def _routes(operations: list[Operation], usual_keys: set[Selector]) -> Routes:
    """Operations whose paths differ only in their parameters' names share one route."""
    patterns: dict[str, PathPattern] = {}
    groups = defaultdict(list)
    for each in operations:
        pattern = patterns.setdefault(each.pattern.shape, each.pattern)
        groups[pattern, each.method].append(each)
    reads_body = any(each.source == "body" for each in usual_keys)
    routes: Routes = {}
    for (pattern, method), group in groups.items():
        overrides = routes[pattern, method] = {}
        keys = {Selector.parse(str(each.key)): str(each.key) for each in group if each.key}
        if reads_body and not keys and all(each.is_upload for each in group):
            overrides["mode"] = "off"  # Looking for a key in an upload would hold it in memory.
            continue
        if all(each.key and each.key.is_required for each in group):
            overrides["required"] = True
        # A path selector fits only if the route names its parameters as the operation does.
        if group[0].order and group[0].pattern.text == pattern.text:
            overrides["remember"] = {"order": group[0].order}
        if keys.keys() - usual_keys:
            overrides["key"] = list(keys.values())
        # A body that holds only a key may be naming an earlier request, as in "cancel by key".
        # A namespace keeps it from colliding with that request's record.
        if all(each.has_only_key for each in group):
            overrides["namespace"] = "path:**"
    return routes


def _folded(routes: Routes, notes: list[str]) -> Routes:
    """Replace the routes that have no overrides with a few that end in `/**`."""
    for name, note in _EXPENDABLE.items():
        exceptions = [overrides for overrides in routes.values() if overrides]
        if len(exceptions) > _MAX_EXCEPTIONS and any(name in each for each in exceptions):
            notes.append(note)
            for overrides in exceptions:
                overrides.pop(name, None)
    folded = {place: overrides for place, overrides in routes.items() if overrides}
    differing, plain = list(folded), [place for place in routes if place not in folded]
    by_first_segment = defaultdict(list)
    for pattern, method in plain:
        by_first_segment[pattern.literals[:1]].append((pattern, method))
    for group in by_first_segment.values() if len(by_first_segment) <= _MAX_PREFIXES else [plain]:
        wildcard = _covering({pattern for pattern, _ in group})
        for _, method in group:
            folded.setdefault((wildcard, method), {})
    for pattern, method in plain:
        # It stays if a route with overrides would otherwise match its requests.
        if any(method == its_method and other.overlaps(pattern) for other, its_method in differing):
            folded[pattern, method] = {}
    return folded


def _covering(patterns: set[PathPattern]) -> PathPattern:
    if len(patterns) == 1:
        return patterns.pop()
    shared = posixpath.commonpath([each.text.removesuffix("**") for each in patterns])
    return PathPattern.parse(posixpath.join(shared, "**"))


def _as_written(routes: Routes, inherited_required: bool | None) -> Iterator[Fields]:
    """The routes in the file's order, with one for all the methods of a path that are alike."""
    alike = defaultdict(list)
    for (pattern, method), overrides in routes.items():
        alike[pattern, to_yaml(overrides)].append(method)
    for (pattern, _), methods in sorted(alike.items(), key=lambda each: _breadth(each[0][0])):
        route: Fields = {"path": pattern.text}
        if methods != ["POST"]:
            route["methods"] = sorted(methods, key=WRITES.index)
        route |= {"required": False} | routes[pattern, methods[0]]
        if route["required"] == inherited_required or "mode" in route:
            del route["required"]
        yield route


def _breadth(pattern: PathPattern) -> list[tuple[int, int, str]]:
    """A sort key that puts each pattern before those that would hide it.

    Segment by segment, plain text comes first, then parameters with the most text around them.
    """
    segments = [
        (0, 0, each) if literal is not None else (1, -len(each.replace("*", "")), each)
        for literal, each in zip(pattern.literals, pattern.filled("*"), strict=True)
    ]
    return [*segments, (2, 0, "")] if pattern.open_ended else segments


_COMMENTS = {
    "mode": "shadow only counts duplicates, and changes no response",
    "key": "where a request has its key",
    "required": "a request with no key goes unguarded, unless its route says otherwise",
    "scope": "who is calling; the same in each retry",
    "max_key_length": "as the description allows",
}
_FOR_PRODUCTION = """
# Without this, an embedded Postgres runs. Proxies before the same backend must share a database.
# database:
#   url: ${DATABASE_URL}

# A token turns on the console, at 127.0.0.1:8081.
# admin:
#   tokens: {oncall: "${ADMIN_TOKEN}"}
"""
_ROUTES_TO_COME = """\
# routes:  # the first match wins; any other write with a key in a header gets `defaults`
#   - path: /payments
#   - path: /payments/{id}/refunds"""


def generate_config(
    upstream: str, preset: str | None, openapi: Path | None
) -> tuple[str, list[str]]:
    """The text of a valid configuration, and the notes in it. Raises SetupError."""
    base = load_with_origins(None, {"upstream": upstream, "preset": preset})
    draft, title = Draft({}, [], []), ""
    if openapi:
        description = Description(openapi)
        api = ApiSummary(description)
        if not api.operations:
            raise BadInput(openapi, "it describes no POST, PUT, PATCH or DELETE under `paths`")
        draft = _draft(api, base, preset is not None)
        title = description.root["info"]["title"].text
    elif preset is None:
        draft = Draft({"key": USUAL_KEY, "scope": USUAL_SCOPE}, [], [_NO_DESCRIPTION])
    notes = [printable(note[:_MAX_NOTE_LENGTH]) for note in draft.notes[:_MAX_NOTES]]
    if more := len(draft.notes) - len(notes):
        notes.append(f"And {more} more.")
    content = "\n".join(_lines(title, base.settings.upstream.url, preset, draft, notes)) + "\n"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "proxy.yaml")).write_text(content, encoding="utf-8")
        try:
            load(path)
        except ConfigError as error:
            cause = error.diagnostics[0].message
            raise BadInput(openapi or "init", f"its rules would not pass check: {cause}") from None
    return content, notes


def _lines(
    title: str, upstream: str, preset: str | None, draft: Draft, notes: list[str]
) -> Iterator[str]:
    yield f"# Rules for idempotency-proxy{f', from: {printable(title[:60])}' if title else ''}"
    yield "# See what a request gets:  idempotency-proxy check --config FILE POST /payments"
    if notes:
        yield "#\n# What init could not tell:"
    for note in notes:
        yield textwrap.fill(note, 100, initial_indent="# - ", subsequent_indent="#   ")
    if preset:
        name = to_yaml(preset.strip().lower())
        yield f"\npreset: {name}  # its routes come after yours, and its defaults under yours"
    yield f"\nupstream:\n  url: {to_yaml(upstream)}"
    if upstream.startswith("https:"):
        yield "  # host: rewrite  # if the backend answers only to its own name"
    yield _FOR_PRODUCTION
    yield "defaults:  # any of these may also stand on a route"
    for name, value in {"mode": "enforce", **draft.defaults}.items():
        yield f"  {name}: {to_yaml(value)}  # {_COMMENTS[name]}"
    if not draft.routes:
        yield f"\n{_ROUTES_TO_COME}"
        return
    yield "\nroutes:  # the first match wins"
    if any("remember" in route for route in draft.routes):
        yield "  # `remember` keeps a value with each record, so that you can find a payment by it."
    for route in draft.routes:
        pairs = [f"{name}: {to_yaml(value)}" for name, value in route.items()]
        yield f"  - {pairs[0]}" if len(pairs) == 1 else f"  - {{{', '.join(pairs)}}}"


def run(upstream: str, preset: str | None, openapi: Path | None, output: Path | None) -> None:
    gc.disable()  # The collector would scan a large description repeatedly while it is parsed.
    content, notes = generate_config(upstream, preset, openapi)
    if output is None:
        typer.echo(content.encode(), nl=False)
    else:
        _write_new(output, content)
    for note in notes:
        typer.echo(f"note: {note}", err=True)
    if output:
        typer.echo(f"Wrote {output}. Try it on a staging backend with `verify`.", err=True)


def _write_new(path: Path, content: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except FileExistsError:
        raise BadInput(path, "exists already, and is left as it is; name a new file") from None
    except OSError as error:
        raise BadInput(path, f"cannot be written ({error.strerror})") from None
