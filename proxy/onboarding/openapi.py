"""Parses an OpenAPI 2 or 3 description, and converts its path templates to route patterns.

The file may come from anyone, so its size, its nesting and the work of following its references are
all limited, and a reference to another file or a URL is never fetched.
"""

import json
import posixpath
import re
from itertools import islice, product
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from proxy.onboarding.files import BadInput, read_text
from proxy.rules.paths import PathPattern
from proxy.templates import fill

# These limits are arbitrary. They are meant to be several times what a large API needs.
MAX_BYTES = 32 << 20
MAX_DEPTH = 200
MAX_STEPS = 1_000_000  # A few references that refer to each other can expand enormously.
# The YAML loader needs about 500 bytes for each value, so this many fit in 1 GiB of memory.
MAX_VALUES = 1_000_000

_TOO_DEEP = f"expected at most {MAX_DEPTH} levels of nesting"
_REMOTE = re.compile(r"""\$ref["']?: *["']?([\w./][^\s"',}]*)""")

Fields = dict[str, Any]


def fields(value: Any) -> Fields:
    """The value if it is a mapping, or else an empty one. `items` and `text` do likewise.

    Real descriptions break their schema in small ways, which should not stop `init`.
    """
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def text(value: Any) -> str:
    return str(value) if isinstance(value, str | int | float) else ""


class Description:
    """A parsed description. The constructor and methods raise BadInput."""

    def __init__(self, path: Path) -> None:
        content = read_text(path, MAX_BYTES, "replace")  # prose in another encoding does no harm
        self.path, self.root = path, fields(_parse(path, content))
        self.remote = found[1] if (found := _REMOTE.search(content)) else None
        version = text(self.root.get("openapi") or self.root.get("swagger"))
        if not re.match(r"[23](\.|$)", version):
            expected = 'a top-level `openapi: 3.x` or `swagger: "2.0"`'
            raise BadInput(path, f"this is no OpenAPI 2 or 3 description; expected {expected}")
        # With no `retrieve`, a registry can fetch nothing.
        registry: Registry[Any] = Registry().with_resource("", Resource.opaque(self.root))
        self._resolver = registry.resolver()
        self._targets: dict[str, Any] = {}
        self._steps = 0

    def follow(self, value: Any, *, is_needed: bool = True) -> Fields:
        """Follow a value's `$ref`, if it has one, to the mapping that it stands for.

        A broken reference is an error if `is_needed`, and otherwise gives an empty mapping.
        """
        found, seen = fields(value), set()
        self.spend(1)
        while isinstance(reference := found.get("$ref"), str):
            self.spend(1)
            if reference in seen:
                problem = "is circular: it leads only back to itself"
            elif not reference.startswith("#"):
                problem = "is remote, and nothing is fetched; bundle the description into one file"
            elif (target := self._target(reference)) is None:
                problem = "points at nothing"
            else:
                seen.add(reference)
                beside = {name: each for name, each in found.items() if name != "$ref"}
                found = fields(target) | beside if beside else fields(target)
                continue
            if is_needed:
                raise BadInput(self.path, f"the $ref {reference[:200]} {problem}")
            return {}
        return found

    def spend(self, steps: int) -> None:
        """Count work towards MAX_STEPS."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise BadInput(self.path, f"expected at most {MAX_STEPS:,} parts, with $refs followed")

    def _target(self, reference: str) -> Any:
        if reference not in self._targets:
            try:
                self._targets[reference] = self._resolver.lookup(reference).contents
            except (Unresolvable, ValueError, TypeError):
                return None
        return self._targets[reference]


class _TextLoader(yaml.CSafeLoader):
    """Keeps every scalar as a string, so that an impossible date in an example is no error."""

    yaml_implicit_resolvers = {"<": yaml.CSafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


for _tag in ("null", "bool", "int", "float", "timestamp", "binary"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_yaml_str)  # type: ignore[type-var]


def _parse(path: Path, content: str) -> Any:
    try:
        if re.match(r'\s*\{\s*"', content):
            return json.loads(content, strict=False)
        _check_bounds(path, content)
        return yaml.load(content, _TextLoader)
    except json.JSONDecodeError as error:
        raise BadInput(path, f"not valid JSON: {error.msg}", error.lineno) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        start = "".join(content.splitlines()[line - 1 : line])[:60]  # its repr gives a tab away
        cause = f"{error.problem}, in {start!r}" if start else error.problem
        raise BadInput(path, f"expected OpenAPI in JSON or YAML: {cause}", line) from None
    except MemoryError:
        raise BadInput(path, "needs more memory to be read than this process may use") from None
    except RecursionError:
        raise BadInput(path, _TOO_DEEP) from None
    except (yaml.YAMLError, ValueError):
        cause = "it holds a control character or a malformed value"
        raise BadInput(path, f"expected OpenAPI in JSON or YAML, but {cause}") from None


def _check_bounds(path: Path, content: str) -> None:
    """Check nesting and size before anything is built. Deep nesting crashes the C loader."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, began_at = opened.pop()
            sizes[anchor] = count - began_at
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise BadInput(path, _TOO_DEEP)
        if count > MAX_VALUES:
            expected = f"expected at most {MAX_VALUES:,} values in YAML, with aliases expanded"
            raise BadInput(path, f"{expected}; convert it to JSON, which takes far less memory")


# Both limits are arbitrary. Each base path repeats every route, so there must be few.
_MAX_BASES = 16
_MAX_URL_LENGTH = 2000
# What comes before the path in a server's URL: a scheme and host, a bare host, or a variable.
_ORIGIN = re.compile(r"^(?:[^/]*//[^/]*|[^/.]+[.:][^/]*|\{[^/]*\})")
_HOST = re.compile(r"^[^/]*//([^/]*)")
# A path parameter: `{id}`, or `:id` as in descriptions that were generated from Express.
_NAMES = re.compile(r"((?:\{[^{}]*\})+|(?<=/):\w+(?=/|$))")
# A last parameter that spans segments: `{proxy+}`, `{name:path}`, `{name=**}` or `{*name}`.
_ANY_REST = re.compile(r"/\{(?:[^{}]*(?:\+|:path|\*\*)|\*[^{}]*)\}/?$")


def base_paths(servers: list[Any]) -> list[str]:
    """Each server's path, for each value that its variables may take."""
    found: dict[str, None] = {}
    for server in map(fields, servers[:_MAX_BASES]):
        url = text(server.get("url"))[:_MAX_URL_LENGTH]
        choices = {
            name: values
            for name, variable in fields(server.get("variables")).items()
            if f"{{{name}}}" in url and (values := _values_of(fields(variable)))
        }
        for chosen in islice(product(*choices.values()), _MAX_BASES**2):
            filled = fill(url, dict(zip(choices, chosen, strict=True))).strip()
            found[_ORIGIN.sub("", filled).strip("/")] = None
    return list(found)[:_MAX_BASES] or [""]


def host_of(url: str) -> str:
    """Empty for a relative URL. `urlsplit` would refuse some URLs that descriptions contain."""
    return found[1].lower() if (found := _HOST.match(url)) else ""


def path_of(url: str) -> str:
    return _HOST.sub("", url)


def _values_of(variable: dict[str, Any]) -> list[str]:
    values = [variable.get("default"), *items(variable.get("enum"))[:_MAX_BASES]]
    return list(dict.fromkeys(text(each)[:_MAX_URL_LENGTH] for each in values if each is not None))


def pattern_of(base: str, template: str) -> PathPattern:
    """The route pattern for a path template under a server's base path.

    Parameter names are changed to ones that a route accepts, and other text is percent-encoded.
    """
    path = re.split(r"[?#]", re.sub(r"\{[?#&][^{}]*\}", "", f"{base}/{template}"))[0]
    path, has_rest = _ANY_REST.subn("", posixpath.normpath("/" + path.lstrip("/")))
    pieces, names = [], set[str]()
    for number, piece in enumerate(_NAMES.split(path)):
        if number % 2:
            name = re.sub(r"[^A-Za-z0-9_-]+", "_", piece).strip("_-")
            if name in names or not name[:1].isalpha():
                name = f"_{number // 2 + 1}"
            names.add(name)
            pieces.append(f"{{{name}}}")
        else:
            segments = (unquote(each) for each in piece.split("/"))
            pieces.append("/".join(quote(each, ":@!&'+=", errors="replace") for each in segments))
    path = re.sub(r"(?<=/)\.(?=\.?(/|$))", "%2E", "".join(pieces).replace("/:", "/%3A"))
    return PathPattern.parse(path + "/**" * has_rest)


def narrowest_first(pattern: PathPattern) -> list[tuple[int, int, str]]:
    """A sort key that puts each pattern before those that would hide it."""
    segments = [
        (0, 0, each) if literal is not None else (1, -len(each.replace("*", "")), each)
        for literal, each in zip(pattern.literals, pattern.filled("*"), strict=True)
    ]
    return [*segments, (2, 0, "")] if pattern.open_ended else segments
