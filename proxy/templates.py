"""Text with `{name}` placeholders. A value is put in once, and never read as a template."""

import html
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_-]*)\}")  # The names that a file may choose.

_BRACES = re.compile(r"\{([^{}]+)\}")  # A report's columns can have any names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_URL_HEADERS = ("location", "content-location")

encode_json = msgspec.json.Encoder(decimal_format="number").encode  # A Decimal keeps its digits.


class CannotFill(ValueError):
    """A value is missing, or cannot stand in its place. The message quotes no value."""


def names_in(template: Any, placeholder: re.Pattern[str] = PLACEHOLDER) -> Iterator[str]:
    """The placeholders in a text, or in all the texts of a JSON value."""
    if isinstance(template, str):
        yield from placeholder.findall(template)
    elif isinstance(template, Mapping | list | tuple):
        for each in template.values() if isinstance(template, Mapping) else template:
            yield from names_in(each, placeholder)


def fill(template: str, values: Mapping[str, Any], escape: Callable[[str], str] = str) -> str:
    """Braces around anything but one of the names stay as they are."""
    return _BRACES.sub(
        lambda found: escape(_as_text(values[found[1]])) if found[1] in values else found[0],
        template,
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


def fill_headers(headers: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    """Fills in a response's headers. Raises CannotFill.

    In `Location` a value is percent-encoded, unless it stands alone and so is the whole URL.
    """
    filled = {}
    for name, template in headers.items():
        is_in_url = name.lower() in _URL_HEADERS and not _BRACES.fullmatch(template)
        filled[name] = fill(template, values, partial(quote, safe="") if is_in_url else str)
        if _CONTROL_CHARACTER.search(filled[name].replace("\t", " ")):
            raise CannotFill(f"a value has a control character, and cannot stand in {name}")
    return filled


def fill_body(template: str, values: Mapping[str, Any], content_type: str = "") -> str:
    """Fills in a body that is given as text. Values are escaped for JSON, a form, HTML or XML."""
    if is_json(template):
        return fill(template, values, lambda value: json.dumps(value)[1:-1])
    if "urlencoded" in content_type.lower():
        return fill(template, values, partial(quote, safe=""))
    is_markup = any(each in content_type.lower() for each in ("html", "xml"))
    return fill(template, values, html.escape if is_markup else str)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode_json(value).decode()
