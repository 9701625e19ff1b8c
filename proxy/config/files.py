"""The model of a whole file, and plain messages for pydantic's errors in it."""

from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from proxy.config.document import Document
from proxy.config.errors import MAX_ERRORS_SHOWN, Location
from proxy.config.settings import Service
from proxy.fields.scalars import (
    Entries,
    Text,
    choice,
    did_you_mean,
    from_variable,
    one_of,
    optional,
    parsed,
    setting,
)
from proxy.rules.rule import RouteFields, RuleFields
from proxy.shipped import PRESETS

M = TypeVar("M", bound=BaseModel)

# Values under these names are never quoted back. A key is often pasted where its file should be.
_SECRET = {"url", "tokens", "keys", "headers", "probe", "authorize", "key_file", "cert_file"}
_SECRET |= {"jwt", "notify"}

PRESET_FILES = {path.stem: path for path in PRESETS.glob("*.yaml")}

_NO_EDITIONS = (
    "there is now one set of defaults, so delete this line, flag or variable. "
    "The 3.0.0 section of CHANGELOG.md lists what changes"
)


def _edition(text: str) -> int:
    """Release 2 recommended `edition: 2`, whose defaults are now the only ones."""
    if text.strip().lstrip("0") != "2":
        raise ValueError(f"expected 2 or nothing; {_NO_EDITIONS}")
    return 2


class TopLevel(Service):
    """All of a file but its rules, which `layers` validates one route at a time."""

    preset: Annotated[str | None, choice(*sorted(PRESET_FILES))] = optional(
        "A provider's rules. Its routes come after yours, and its defaults under yours."
    )
    edition: Annotated[int, parsed(_edition, "2", type="integer", const=2)] = optional(
        "Has no effect, and may be left out. Any other value is refused."
    )


class ConfigFile(TopLevel):
    defaults: RuleFields = setting({}, "Rule fields for every route that does not set its own.")
    routes: Entries[RouteFields] = setting(
        [],
        "The first route whose method and path match a request guards it. With none, here or in "
        "the preset, every POST, PUT, PATCH and DELETE that has a key is guarded.",
    )


def validate(model: type[M], written: Any, document: Document, start: Location = ()) -> M | None:
    """What is written at `start`, as a `model`; or None, with errors added to the document's."""
    try:
        return model.model_validate(written, context=document.context)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    for error in errors:
        error["loc"] = (*start, *error["loc"])
        location = document.as_written(error["loc"][: -1 if _is_name(error["loc"]) else None])
        document.mark_invalid(location)
        if location not in document.unfilled or error["type"] == "extra_forbidden":
            # A suggestion is slow to find, and only the first errors are shown.
            may_be_shown = len(document.errors) < 5 * MAX_ERRORS_SHOWN
            message = _describe(error) if may_be_shown else "not valid"
            document.errors.append(document.diagnostic(location, message))
    return None


def _is_name(location: Location) -> bool:
    """Whether the error is in the name of a `name: value` pair."""
    return len(location) > 3 and location[-1] == "[key]"


def _describe(error: ErrorDetails) -> str:
    location, kind = error["loc"], error["type"]
    if kind == "value_error":
        expected, semicolon, hint = str(error["ctx"]["error"]).partition("; ")
        return f"{expected}{_found(error['input'], location)}{semicolon}{hint}"
    if kind == "extra_forbidden":
        return _unknown_field(location)
    if kind == "missing" and location == ("upstream", "url"):
        return "missing; expected the backend's URL, here or as --upstream http://127.0.0.1:9000"
    if kind == "missing":
        return "missing; this field is required"
    if kind == "model_type":
        names = _names_at(location)
        example = "path" if "path" in names else names[0]
        return f"expected fields under it, such as {example}: followed by a space and a value"
    if kind == "dict_type":
        return "expected name: value pairs under it, with a space after each colon"
    return error["msg"]


def _found(value: object, location: Location) -> str:
    """Quotes the value, unless it is long or could be a secret or a URL with a password."""
    if not isinstance(value, Text) or _is_name(location) or _SECRET.intersection(location):
        return ""
    if len(value.written) > 60 or "@" in value.written:
        return ""
    return f', but got {"the value of " if from_variable(value) else ""}"{value.written}"'


def _unknown_field(location: Location) -> str:
    name, known = str(location[-1]), _names_at(location[:-1])
    if location[-2:] == ("also_look_up", "edition"):
        return _NO_EDITIONS
    if ":" in name:
        return "unknown field; expected a space after the colon"
    if not name.isprintable():
        return "unknown field; its name holds an invisible character, such as a no-break space"
    if places := _places_for(name):
        return f"unknown field here; it belongs {one_of(places)}"
    return f"unknown field{did_you_mean(name, known) or f'; expected {one_of(known)}'}"


def _places_for(name: str) -> list[str]:
    """The places where a field of this name is allowed."""
    places = ["at the top level"] if name in ConfigFile.model_fields else []
    for section, field in ConfigFile.model_fields.items():
        if _model_in(field.annotation) and name in _names_at((section,)):
            places.append("in a route" if section == "routes" else f"under {section}")
    return places


def _names_at(location: Location) -> list[str]:
    """The names of the fields that the section at this location may have."""
    model: type[BaseModel] = ConfigFile
    for part in location:
        if field := model.model_fields.get(str(part)):
            model = _model_in(field.annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if inner := get_args(annotation):
        return next(filter(None, map(_model_in, inner)), None)
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_model else None
