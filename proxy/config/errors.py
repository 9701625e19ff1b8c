"""What is wrong with a configuration, and where, in words that never reveal a secret."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from proxy.errors import SetupError, printable

MAX_ERRORS_SHOWN = 200  # Arbitrary.
MIN_TOKEN_LENGTH = 16  # Of an admin token. A field's name of this length could be a misplaced one.

Location = tuple[str | int, ...]  # The way to a field, such as ("routes", 0, "path").

_PLAIN_NAME = re.compile(r"[\w\s\u200b\ufeff.-]{1,40}")
_NEAR_SECRETS = {"admin", "encryption", "probe", "jwt", "notify"}


class Place(NamedTuple):
    source: str  # A file, a flag or a variable.
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class Diagnostic(NamedTuple):
    """One error or warning."""

    place: Place
    location: Location
    message: str

    def __str__(self) -> str:
        parts = (str(self.place), _field_name(self.location), self.message)
        return printable(": ".join(part for part in parts if part))


class ConfigError(SetupError):
    exit_status = 2

    def __init__(self, errors: Iterable[Diagnostic], files: Iterable[Path] = ()) -> None:
        self.files = tuple(files)  # Files that it reads. A change to one may fix the error.
        self.diagnostics = sorted(dict.fromkeys(errors), key=lambda each: each.place)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        count = len(self.diagnostics)
        lines = [f"The configuration has {count} error{'s' if count > 1 else ''}:"]
        lines += [f"  {each}" for each in self.diagnostics[:MAX_ERRORS_SHOWN]]
        if count > MAX_ERRORS_SHOWN:
            lines.append(f"  and {count - MAX_ERRORS_SHOWN} more")
        return "\n".join(lines)


def _field_name(location: Location) -> str:
    name = ""
    for position, part in enumerate(location):
        if isinstance(part, int):
            name += f"[{part}]"
            continue
        # One missing space, or a swapped pair, turns a secret into a field's name.
        start = part.partition(":")[0]
        is_long = len(start) >= MIN_TOKEN_LENGTH
        could_be_secret = is_long and _NEAR_SECRETS.intersection(location[:position])
        shown = _PLAIN_NAME.fullmatch(start) and not could_be_secret
        name += f".{start}" if shown else ".(name not shown)"
    return name.removeprefix(".")
