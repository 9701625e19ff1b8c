"""The base of every configuration model, and the general kinds of value.

A value arrives as the text that was typed. Its parser raises a ValueError of the form
"expected X; a hint", and the loader puts what it found before the semicolon.
"""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationInfo,
    model_validator,
)
from pydantic_core import core_schema

from proxy.core.records import NEVER_S

K = TypeVar("K")
T = TypeVar("T")

# Both are arbitrary. They keep sums of these values within what Postgres can store.
MAX_DURATION_S = 100 * 365 * 86400
MAX_SIZE = 1 << 40

MAX_FILE_BYTES = 1 << 20  # Arbitrary, and far beyond any real configuration, secret or key set.

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_DURATION_PART = rf"({_NUMBER}) ?(ms|s|m|h|d) ?"
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class Section(BaseModel):
    """A group of fields in the file. Unknown names are refused, so that a typo is noticed."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        hide_input_in_errors=True,
        defer_build=True,  # Most models are only validated inside another, so need no validator.
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_heading_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


def setting(
    default: Any, description: str, *, secret: bool = False, spelled: str | None = None
) -> Any:
    """A field whose default is written as in a file; `...` if it is required.

    `spelled` is its name in a file, where that is one of Python's keywords.
    """
    return Field(default, description=description, repr=not secret, alias=spelled)


def optional(
    description: str, *, secret: bool = False, spelled: str | None = None, if_absent: Any = None
) -> Any:
    """A field that may be left out, but not left empty."""
    return Field(
        default_factory=lambda: if_absent,
        description=description,
        repr=not secret,
        validate_default=False,
        alias=spelled,
    )


def parsed(parse: Callable[[str], Any], title: str, **json_schema: Any) -> GetPydanticSchema:
    """Marks a field as one scalar, read by `parse`. `title` names its kind for people."""

    def validate(value: Any) -> Any:
        if isinstance(value, str | int):
            return parse(value if isinstance(value, str) else str(value))
        if isinstance(value, dict):
            hint = "a colon and a space start a field, so remove the space or add quotes"
            raise ValueError(f"expected one value ({title}), not fields; {hint}")
        found = "but it is empty" if value is None else "not a list"
        raise ValueError(f"expected one value ({title}), {found}")

    schema = {"type": "string", **json_schema}
    if "pattern" in schema or "enum" in schema or "string" not in schema["type"]:
        schema = {"anyOf": [schema, {"type": "string", "pattern": r"\$\{"}]}  # Or a variable.
    return GetPydanticSchema(
        lambda _type, _handler: core_schema.no_info_plain_validator_function(validate),
        lambda _schema, _handler: {**schema, "x-kind": title},
    )


def _listed(value: Any) -> Any:
    if value is None:
        raise ValueError("expected a value or a list, but it is empty; write [] for none")
    return value if isinstance(value, list) else [value]


def at_least_one(items: T) -> T:
    if not items:
        raise ValueError("expected at least one")
    return items


def _or_its_item(schema: Any, handler: Any) -> dict[str, Any]:
    array = handler(schema)
    return {"anyOf": [array, array["items"]]}


_OR_ITS_ITEM = GetPydanticSchema(get_pydantic_json_schema=_or_its_item)

# A list, where a single value may be written without the brackets.
Many = Annotated[tuple[T, ...], BeforeValidator(_listed), _OR_ITS_ITEM]
OneOrMore = Annotated[Many[T], AfterValidator(at_least_one)]
# YAML reads a heading with nothing under it as null. For these two kinds, that means empty.
Entries = Annotated[Many[T], BeforeValidator(lambda value: [] if value is None else value)]
Map = Annotated[dict[K, T], BeforeValidator(lambda value: {} if value is None else value)]


def chosen(text: str, choices: Iterable[str]) -> str:
    """The choice that the text names, in any letter case."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if (found := by_folded.get(text.strip().casefold())) is None:
        names = by_folded.values()
        raise ValueError(f"expected {one_of(names)}{did_you_mean(text, names)}")
    return found


def choice(*choices: str) -> GetPydanticSchema:
    return parsed(lambda text: chosen(text, choices), one_of(choices), enum=list(choices))


def _choice_of_literal(literal: Any, handler: Any) -> Any:
    return handler.generate_schema(Annotated[str, choice(*get_args(literal))])


# One of the values of a `Literal`, as in `Choice[Literal["keep", "rewrite"]]`.
Choice = Annotated[T, GetPydanticSchema(_choice_of_literal)]


def integer(least: int, most: int, title: str = "whole number") -> GetPydanticSchema:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,15}", text.strip()) or not least <= int(text) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parsed(parse, title, type="integer", minimum=least, maximum=most)


def _boolean(text: str, *words: str) -> bool | str:
    value = _BOOLEANS.get(text.strip().lower())
    return chosen(text, ("true", "false", *words)) if value is None else value


def boolean_or(word: str) -> GetPydanticSchema:
    schema = {"type": ["boolean", "string"], "enum": [True, False, word]}
    return parsed(lambda text: _boolean(text, word), f"true, false or {word}", **schema)


def _seconds(text: str, also: str = "") -> float:
    # A capital M could mean months.
    spelled = text.strip() if re.search("M(?![Ss])", text) else text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
        hint = did_you_mean(text, ["never"]) if also else ""
        raise ValueError(
            f"expected a duration with a unit (ms, s, m, h or d), such as 30s or 1h30m{also}{hint}"
        )
    parts = re.findall(_DURATION_PART, spelled)
    seconds = sum(float(number) * _MILLISECONDS[unit] for number, unit in parts) / 1000
    if seconds > MAX_DURATION_S:
        raise ValueError(f"expected at most 100 years{also}")
    return seconds


def _positive_seconds(text: str, also: str = "") -> float:
    if (seconds := _seconds(text, also)) < 0.001:
        raise ValueError(f"expected at least 1ms{also}")
    return seconds


def _ttl(text: str) -> float:
    return NEVER_S if text.strip().lower() == "never" else _positive_seconds(text, ", or never")


def _size(text: str) -> int:
    found = re.fullmatch(rf"({_NUMBER}) ?([a-z]+)", text.strip().lower())
    if not found or found[2] not in _BYTES:
        raise ValueError(
            "expected a size with a unit (B, KiB, MiB, GiB, kB, MB or GB), such as 10MiB"
        )
    size = round(float(found[1]) * _BYTES[found[2]])
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"expected a size from 1B to {MAX_SIZE >> 30}GiB")
    return size


def _label(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("expected one line of text, with no invisible character")
    return text.strip()


def _local_path(text: str, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise ValueError("expected a path, but the home folder after ~ is unknown") from None


def _readable_file(text: str, info: ValidationInfo) -> Path:
    path = _local_path(text, info)
    try:
        path.open("rb").close()
    except OSError as error:
        hint = "a relative path starts at the configuration file's folder"
        raise ValueError(f"expected a readable file ({error.strerror}); {hint}") from None
    return path


def _watched_file(text: str, info: ValidationInfo) -> Path:
    if info.context:
        info.context["files"].append(_local_path(text, info))
    return _readable_file(text, info)


def read_small_file(path: Path) -> bytes:
    """Raises a ValueError whose text can follow the file's name in a sentence."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"is over {MAX_FILE_BYTES >> 20} MiB")
    return content


_DURATION = f"({_NUMBER} ?([mM]?[sS]|[mhHdD]) ?)+"

Boolean = Annotated[bool, parsed(_boolean, "true or false", type="boolean")]
Duration = Annotated[float, parsed(_seconds, "duration", pattern=f"^{_DURATION}$")]
Period = Annotated[float, parsed(_positive_seconds, "duration", pattern=f"^{_DURATION}$")]
Ttl = Annotated[float, parsed(_ttl, "duration or never", pattern=f"^({_DURATION}|never)$")]
Size = Annotated[int, parsed(_size, "size", pattern=f"^{_NUMBER} ?([kKmMgG][iI]?)?[bB]$")]
Label = Annotated[str, parsed(_label, "text")]
OptionalLabel = Annotated[str | None, parsed(_label, "text")]
Count = Annotated[int, integer(1, 10**9)]
Folder = Annotated[Path, parsed(_label, "folder"), AfterValidator(_local_path)]
ReadableFile = Annotated[Path, parsed(_label, "file"), AfterValidator(_readable_file)]
WatchedFile = Annotated[Path | None, parsed(_label, "file"), AfterValidator(_watched_file)]


class Text(str):
    """A scalar from the file, with its variables filled in."""

    written: str  # As in the file, before variables were filled in.
    kind: str  # The type that YAML would give it: str, int, bool and so on.

    @classmethod
    def of(cls, value: str, written: str, kind: str = "str") -> Self:
        text = cls(value)
        text.written, text.kind = written, kind
        return text


def from_variable(value: object) -> bool:
    return isinstance(value, Text) and value != value.written


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message, or nothing if no choice is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word[:100].casefold(), by_folded, n=1)
    return f"; did you mean {by_folded[close[0]]}?" if close else ""


def one_of(choices: Iterable[str]) -> str:
    *most, last = choices
    return f"{', '.join(most)} or {last}" if most else last
