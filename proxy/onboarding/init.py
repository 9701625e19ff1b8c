"""The `init` command: turns an API's operations into a short configuration file.

`from_description` makes a draft. What most operations share goes in `defaults`, and each route
states only how it differs. In a large API, the routes that do not differ are folded into a few
wildcards. `generate_config` renders the draft as commented YAML, and loads the result to make sure
that it is valid. `run`, at the end, is the command.
"""

import gc
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import typer

from proxy.config import ConfigError, load
from proxy.config.loader import SettingsWithOrigins, load_with_origins
from proxy.errors import printable
from proxy.onboarding.files import BadInput, to_yaml
from proxy.onboarding.init_operations import WRITES, ApiSummary, Parameter, WriteOperation
from proxy.onboarding.openapi import Description, fields, narrowest_first, text
from proxy.rules.paths import PathPattern
from proxy.rules.routing import match
from proxy.rules.selectors import Selector

USUAL_KEY = ["header:Idempotency-Key", "header:X-Idempotency-Key"]
USUAL_SCOPE = ["header:Authorization", "header:X-API-Key", "header:API-Key"]

# These limits are arbitrary. They keep the file short enough for a person to review.
_MAX_LISTED = 30  # With more routes than this, those with no overrides are folded.
_MAX_EXCEPTIONS = 80  # With more that have overrides, `required` alone earns no route.
_MAX_NOTES, _MAX_NOTE_LENGTH = 12, 400
_MAX_NAMED = 4  # How many routes a note names.
_MAX_PREFIXES = 4  # With more first segments, one wildcard covers them all.


@dataclass
class Draft:
    defaults: dict[str, Any] = field(default_factory=dict)
    routes: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Overrides(NamedTuple):
    """How an operation differs from `defaults`."""

    key: tuple[str, ...] = ()
    required: bool = False
    namespace: str = ""
    mode: str = ""
    order: str = ""  # The selector to remember under that name.


_OverridesByRoute = dict[tuple[PathPattern, str], _Overrides]  # by path and method


def without_description(has_preset: bool) -> Draft:
    if has_preset:
        return Draft()
    note = (
        "Without a description, every write that has a key is guarded. Check `key` and "
        "`scope`, and list the routes that must have a key."
    )
    return Draft({"key": USUAL_KEY, "scope": USUAL_SCOPE}, [], [note])


def from_description(api: ApiSummary, base: SettingsWithOrigins, has_preset: bool) -> Draft:
    """Draft the rules. `base` is the configuration with only the upstream and the preset set."""
    draft = Draft(notes=list(api.notes))
    operations = _without_upstream_path(
        urlsplit(base.settings.upstream.url).path, api.operations, draft
    )
    token_endpoints = [each for each in operations if each.issues_tokens]
    operations = [each for each in operations if not each.issues_tokens]
    if api.authorization_changes:
        draft.notes += _advice_on_tokens(operations)
    keys = [each.key for each in operations if each.key]
    # A tie goes to a header, whatever the order of the file.
    names = sorted(map(str, keys), key=lambda name: (not name.startswith("header:"), name))
    usual = [name for name, _ in Counter(names).most_common(1)] or USUAL_KEY
    scope = sorted(api.scope.values())
    if has_preset:
        scheme = base.settings.rules[0].key_scheme
        if not set(map(Selector.parse, scope)) <= set(scheme.scope):
            draft.defaults["scope"] = scope
        usual = [str(each) for each in scheme.key]
        operations = [each for each in operations if not _is_covered(each, base)]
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

    by_route = _overrides_by_route(operations, usual)
    if token_endpoints:
        paths = dict.fromkeys(each.pattern.text for each in token_endpoints)
        draft.notes.append(
            "Routes that seem to issue access tokens are off, so that no token is stored or "
            f"replayed. Check that they move no money: {', '.join(paths)}"
        )
        by_route |= {
            (each.pattern, each.method): _Overrides(mode="off") for each in token_endpoints
        }
    if len(by_route) > _MAX_LISTED:
        by_route = _folded(by_route, draft)
    if not has_preset and all(each.required or each.mode for each in by_route.values()):
        del draft.defaults["required"]  # it is the built-in default
    draft.routes = _routes(by_route, None if has_preset else draft.defaults.get("required", True))
    return draft


def _without_upstream_path(
    prefix: str, operations: list[WriteOperation], draft: Draft
) -> list[WriteOperation]:
    """The proxy puts the upstream's path before each request's, so callers leave it out."""
    outside = [each for each in operations if not f"{each.pattern.text}/".startswith(f"{prefix}/")]
    if not prefix or not all(each.issues_tokens for each in outside):
        return operations
    draft.notes.append(f"upstream.url ends in {prefix}, so callers and routes leave that out.")
    return [
        each._replace(pattern=PathPattern.parse(each.pattern.text.removeprefix(prefix) or "/"))
        for each in operations
        if each not in outside
    ]


def _advice_on_tokens(operations: list[WriteOperation]) -> Iterator[str]:
    """`jwt:` refuses every request that has no token, so it is advised only where all have one."""
    risk = (
        "Authorization may change between a payment and its retry, which is caught only if the "
        "key holds a UUID."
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


def _is_covered(operation: WriteOperation, base: SettingsWithOrigins) -> bool:
    """Whether a route that the preset lists matches this operation and reads its key."""
    rules = base.settings.rules
    found = match(rules, operation.method, "/" + "/".join(operation.pattern.filled("1")))
    if found is None or not base.layered_rules[rules.index(found.rule)].route.location:
        return False
    return operation.key is None or Selector.parse(str(operation.key)) in found.rule.key_scheme.key


def _max_length(key: Parameter) -> int:
    written = text((key.spec | fields(key.spec.get("schema"))).get("maxLength")).removesuffix(".0")
    return int(written) if written.isdecimal() and len(written) < 6 else 0


def _overrides_by_route(operations: list[WriteOperation], usual: list[str]) -> _OverridesByRoute:
    """Operations whose paths differ only in their parameters' names share one route."""
    by_default = set(map(Selector.parse, usual))
    reads_body = any(each.source == "body" for each in by_default)
    by_shape: dict[str, PathPattern] = {}
    alike: dict[tuple[PathPattern, str], list[WriteOperation]] = {}
    for each in operations:
        pattern = by_shape.setdefault(each.pattern.shape, each.pattern)
        alike.setdefault((pattern, each.method), []).append(each)
    by_route = {}
    for place, group in alike.items():
        keys = {Selector.parse(str(each.key)): str(each.key) for each in group if each.key}
        by_route[place] = _Overrides(
            () if keys.keys() <= by_default else tuple(keys.values()),
            all(each.key and each.key.is_required for each in group),
            # A body that holds only a key may be naming an earlier request, as in "cancel by key".
            # A namespace keeps it from colliding with that request's record.
            "path:**" if all(each.has_only_key for each in group) else "",
            # Looking for a key in an upload would hold all of it in memory.
            "off" if reads_body and not keys and all(each.is_upload for each in group) else "",
            # A path selector fits only if the route names its parameters as the operation does.
            group[0].order if group[0].pattern.text == place[0].text else "",
        )
    return by_route


def _folded(by_route: _OverridesByRoute, draft: Draft) -> _OverridesByRoute:
    """Replace the routes that have no overrides with a few that end in `/**`."""
    if _count_with_overrides(by_route) > _MAX_EXCEPTIONS and any(
        each.order for each in by_route.values()
    ):
        by_route = {place: each._replace(order="") for place, each in by_route.items()}
        draft.notes.append(
            "Too many routes have an order's reference to list them. Add `remember` to those that "
            "move money."
        )
    if _count_with_overrides(by_route) > _MAX_EXCEPTIONS:
        by_route = {
            place: overrides._replace(required=False) for place, overrides in by_route.items()
        }
        draft.notes.append(
            "Too many routes demand a key to list them, so a request with none goes to the backend "
            "unguarded. Add `required: true` routes for those that move money."
        )
    kept = {place: overrides for place, overrides in by_route.items() if overrides != _Overrides()}
    groups: dict[str | None, list[tuple[PathPattern, str]]] = {}
    for pattern, method in by_route:
        if (pattern, method) not in kept:
            groups.setdefault(next(iter(pattern.literals), None), []).append((pattern, method))
    if len(groups) > _MAX_PREFIXES:
        groups = {None: [place for group in groups.values() for place in group]}
    for group in groups.values():
        columns = zip(*(each.text.split("/")[1:] for each, _ in group), strict=False)
        shared = takewhile(lambda column: len(set(column)) == 1 and column[0] != "**", columns)
        rest = PathPattern.parse("/".join(["", *(column[0] for column in shared), "**"]))
        is_one_path = len({pattern for pattern, _ in group}) == 1
        kept |= {
            (pattern if is_one_path else rest, method): _Overrides() for pattern, method in group
        }
    # A route is not folded if a route with overrides would then match its requests.
    differing = [place for place, overrides in kept.items() if overrides != _Overrides()]
    return kept | {
        (pattern, method): overrides
        for (pattern, method), overrides in by_route.items()
        if any(method == its and other.overlaps(pattern) for other, its in differing)
    }


def _count_with_overrides(by_route: _OverridesByRoute) -> int:
    return sum(each != _Overrides() for each in by_route.values())


def _routes(by_route: _OverridesByRoute, is_required: bool | None) -> list[dict[str, Any]]:
    """The routes as they are written, narrowest first.

    `is_required` is the value of `required` in `defaults`. With a preset it is None, and every
    route states its own.
    """
    methods: dict[tuple[PathPattern, _Overrides], list[str]] = {}
    for (pattern, method), overrides in by_route.items():
        methods.setdefault((pattern, overrides), []).append(method)
    routes = []
    for pattern, overrides in sorted(methods, key=lambda pair: narrowest_first(pair[0])):
        route: dict[str, Any] = {"path": pattern.text}
        if (listed := sorted(methods[pattern, overrides], key=WRITES.index)) != ["POST"]:
            route["methods"] = listed
        if overrides.required != is_required and overrides.mode != "off":
            route["required"] = overrides.required
        others = {
            "key": list(overrides.key),
            "namespace": overrides.namespace,
            "mode": overrides.mode,
        }
        if overrides.order and overrides.mode != "off":
            route["remember"] = {"order": overrides.order}
        routes.append(route | {name: value for name, value in others.items() if value})
    return routes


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


class GeneratedConfig(NamedTuple):
    text: str
    notes: list[str]  # What had to be guessed. The text has them too, as comments.


def generate_config(upstream: str, preset: str | None, openapi: Path | None) -> GeneratedConfig:
    """The text of a valid configuration, and the notes in it. Raises SetupError."""
    base = load_with_origins(None, {"upstream": upstream, "preset": preset})
    draft, title = without_description(preset is not None), ""
    if openapi:
        description = Description(openapi)
        api = ApiSummary(description)
        if not api.operations:
            raise BadInput(openapi, "it describes no POST, PUT, PATCH or DELETE under `paths`")
        draft = from_description(api, base, preset is not None)
        title = text(fields(description.root.get("info")).get("title"))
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
    return GeneratedConfig(content, notes)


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
