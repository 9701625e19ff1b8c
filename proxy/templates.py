"""Text with `{name}` placeholders. A value is put in once, and never read as a template."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_-]*)\}")  # The names that a file may choose.

_BRACES = re.compile(r"\{([^{}]+)\}")  # A report's columns can have any names.


def names_in(template: Any) -> Iterator[str]:
    """The placeholders in a text, or in all the texts of a JSON value."""
    if isinstance(template, str):
        yield from PLACEHOLDER.findall(template)
    elif isinstance(template, Mapping | list | tuple):
        for each in template.values() if isinstance(template, Mapping) else template:
            yield from names_in(each)


def fill(template: str, values: Mapping[str, Any], escape: Callable[[Any], str] = str) -> str:
    """Braces around anything but one of the names stay as they are."""
    return _BRACES.sub(
        lambda found: escape(values[found[1]]) if found[1] in values else found[0], template
    )


def fill_json(template: Any, values: Mapping[str, Any]) -> Any:
    """Fills in the texts of a JSON value. A placeholder that stands alone keeps its type."""
    if isinstance(template, Mapping):
        return {name: fill_json(member, values) for name, member in template.items()}
    if isinstance(template, list):
        return [fill_json(item, values) for item in template]
    if not isinstance(template, str):
        return template
    alone = _BRACES.fullmatch(template)
    return values[alone[1]] if alone and alone[1] in values else fill(template, values)
