"""OpenAPI's servers and path templates, as the paths of routes."""

import posixpath
import re
from itertools import islice, product
from typing import Any
from urllib.parse import quote, unquote

from proxy.onboarding.descriptions import fields, items, text
from proxy.rules.paths import PathPattern
from proxy.templates import fill

_MAX_BASES = 16
_MAX_URL_LENGTH = 2000
_ORIGIN = re.compile(r"^(?:[^/]*//[^/]*|[^/.]+[.:][^/]*|\{[^/]*\})")
_NAMES = re.compile(r"((?:\{[^{}]*\})+|(?<=/):\w+(?=/|$))")  # Express's `:id` turns up too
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


def _values_of(variable: dict[str, Any]) -> list[str]:
    values = [variable.get("default"), *items(variable.get("enum"))[:_MAX_BASES]]
    return list(dict.fromkeys(text(each)[:_MAX_URL_LENGTH] for each in values if each is not None))


def pattern_of(base: str, template: str) -> PathPattern:
    """Names become ones that a route accepts, and other text is percent-encoded."""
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
