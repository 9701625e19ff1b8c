"""Parses an OpenAPI 2 or 3 description, and converts its path templates to route patterns.

The file may come from anyone, so its size, its nesting and the work of following its references are
all limited, and a reference to another file or a URL is never fetched.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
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

WRITES = ("POST", "PUT", "PATCH", "DELETE")

# These limits are arbitrary. They are meant to be several times what a large API needs.
MAX_BYTES = 32 << 20
MAX_DEPTH = 200
MAX_STEPS = 1_000_000  # A few references that refer to each other can expand enormously.
# The YAML loader needs about 500 bytes for each value, so this many fit in 1 GiB of memory.
MAX_VALUES = 1_000_000
_MAX_BASES = 16  # Each base path repeats every route, so there must be few.
_MAX_URL_LENGTH = 2000

_TOO_DEEP = f"expected at most {MAX_DEPTH} levels of nesting"
_REMOTE = re.compile(r"""\$ref["']?: *["']?([\w./][^\s"',}]*)""")
# What comes before the path in a server's URL: a scheme and host, a bare host, or a variable.
_ORIGIN = re.compile(r"^(?:[^/]*//[^/]*|[^/.]+[.:][^/]*|\{[^/]*\})")


@dataclass
class Node:
    """One value in a description. If it is a `$ref`, it reads as the value that it refers to.

    Real descriptions break their schema in small ways, which should not stop `init`. So a value
    that is missing, has the wrong type or is behind a broken reference reads as empty.
    """

    description: "Description"
    written: Any

    @cached_property
    def _mapping(self) -> dict[str, Any]:
        return self.description.follow(self.written, must_exist=False)

    def __getitem__(self, name: str) -> "Node":
        return Node(self.description, self._mapping.get(name))

    @property
    def members(self) -> dict[str, "Node"]:
        self.description.spend(len(self._mapping))
        return {name: self[name] for name in self._mapping}

    @property
    def items(self) -> list["Node"]:
        values = self.written if isinstance(self.written, list) else []
        self.description.spend(len(values))
        return [Node(self.description, each) for each in values]

    @property
    def text(self) -> str:
        return str(self.written) if isinstance(self.written, str | int | float) else ""

    def checked(self) -> "Node":
        """Raise BadInput if this is a broken reference. It is for values that `init` needs."""
        self.description.follow(self.written, must_exist=True)
        return self


class Description:
    """A parsed description. The constructor and methods raise BadInput."""

    def __init__(self, path: Path) -> None:
        content = read_text(path, MAX_BYTES, "replace")  # Prose in another encoding does no harm.
        self._path, self._steps = path, 0
        self.remote_reference = found[1] if (found := _REMOTE.search(content)) else None
        self.root = root = Node(self, _parse(path, content))
        # With no `retrieve`, a registry can fetch nothing.
        registry: Registry[Any] = Registry().with_resource("", Resource.opaque(root.written))
        self._look_up = cache(registry.resolver().lookup)
        if not re.match(r"[23](\.|$)", root["openapi"].text or root["swagger"].text):
            expected = 'a top-level `openapi: 3.x` or `swagger: "2.0"`'
            raise BadInput(path, f"this is no OpenAPI 2 or 3 description; expected {expected}")
        # OpenAPI 2 has `host` and `basePath` in place of `servers`.
        url = f"//{root['host'].text}/{root['basePath'].text.lstrip('/')}"
        self.servers = root["servers"].items or [Node(self, {"url": url})]
        self.base_paths = _base_paths(self.servers)

    def writes(self) -> Iterator[tuple[str, PathPattern, Node, list[Node]]]:
        """Each operation that writes, with its method, path and parameters, once per base path."""
        for template, path in self.root["paths"].members.items():
            if template.startswith("x-"):
                continue
            for method in WRITES:
                operation = path.checked()[method.lower()]
                if not isinstance(operation.written, dict):
                    continue
                servers = operation["servers"].items or path["servers"].items
                parameters = path["parameters"].items + operation["parameters"].items
                for pattern in self.patterns(_base_paths(servers) or self.base_paths, template):
                    yield method, pattern, operation, parameters

    def patterns(self, bases: list[str], template: str) -> list[PathPattern]:
        self.spend(20 * len(bases))  # A pattern is far more work than one reference.
        return [_pattern_of(f"{base}/{template}") for base in bases]

    def follow(self, value: Any, *, must_exist: bool) -> dict[str, Any]:
        """The mapping that a value is, or refers to. Members beside a `$ref` win over its own."""
        seen = set()
        while isinstance(value, dict) and isinstance(reference := value.get("$ref"), str):
            self.spend(1)
            if reference in seen:
                problem = "is circular: it leads only back to itself"
            elif not reference.startswith("#"):
                problem = "is remote, and nothing is fetched; bundle the description into one file"
            elif (target := self._target(reference)) is None:
                problem = "points at nothing"
            else:
                seen.add(reference)
                beside = {name: each for name, each in value.items() if name != "$ref"}
                value = target | beside if beside and isinstance(target, dict) else target
                continue
            if must_exist:
                raise BadInput(self._path, f"the $ref {reference[:200]} {problem}")
            return {}
        return value if isinstance(value, dict) else {}

    def spend(self, steps: int) -> None:
        """Count work towards MAX_STEPS."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise BadInput(self._path, f"expected at most {MAX_STEPS:,} parts, with $refs followed")

    def _target(self, reference: str) -> Any:
        try:
            return self._look_up(reference).contents
        except (Unresolvable, ValueError, TypeError):
            return None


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


def _base_paths(servers: list[Node]) -> list[str]:
    """Each server's path, for each value that its variables may take."""
    paths = []
    for server in servers[:_MAX_BASES]:
        url = server["url"].text[:_MAX_URL_LENGTH]
        choices = {}
        for name, variable in server["variables"].members.items():
            values = [variable["default"], *variable["enum"].items[:_MAX_BASES]]
            texts = [each.text[:_MAX_URL_LENGTH] for each in values if each.written is not None]
            if texts and f"{{{name}}}" in url:
                choices[name] = dict.fromkeys(texts)
        for chosen in islice(product(*choices.values()), _MAX_BASES**2):
            server.description.spend(1)
            filled = fill(url, dict(zip(choices, chosen, strict=True))).strip()
            paths.append(_ORIGIN.sub("", filled).strip("/"))
    return list(dict.fromkeys(paths))[:_MAX_BASES]


# A path parameter: `{id}`, or `:id` as in descriptions that were generated from Express.
_NAMES = re.compile(r"((?:\{[^{}]*\})+|(?<=/):\w+(?=/|$))")
# A last parameter that spans segments: `{proxy+}`, `{name:path}`, `{name=**}` or `{*name}`.
_ANY_REST = re.compile(r"/\{(?:[^{}]*(?:\+|:path|\*\*)|\*[^{}]*)\}/?$")


def _pattern_of(template: str) -> PathPattern:
    """The route pattern for a path template.

    Parameter names are changed to ones that a route accepts, and other text is percent-encoded.
    """
    # A query is dropped, whether it is written as `?a=1` or as `{?a}`.
    path = re.split(r"[?#]", re.sub(r"\{[?#&][^{}]*\}", "", template))[0]
    path, has_rest = _ANY_REST.subn("", posixpath.normpath("/" + path.lstrip("/")))
    pieces, names = [], set[str]()
    for number, piece in enumerate(_NAMES.split(path)):
        if number % 2:  # Text and parameters alternate.
            name = re.sub(r"[^A-Za-z0-9_-]+", "_", piece).strip("_-")
            if name in names or not name[:1].isalpha():
                name = f"_{number // 2 + 1}"
            names.add(name)
            pieces.append(f"{{{name}}}")
        else:
            segments = (unquote(each) for each in piece.split("/"))
            pieces.append("/".join(quote(each, ":@!&'+=", errors="replace") for each in segments))
    # A route may not have a segment that starts with a colon, or is `.` or `..`.
    path = re.sub(r"(?<=/)\.(?=\.?(/|$))", "%2E", "".join(pieces).replace("/:", "/%3A"))
    return PathPattern.parse(f"{path}/**" if has_rest else path)
