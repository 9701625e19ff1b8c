"""Reading the files that a user gives to `init` and `verify`, and writing values as YAML."""

import json
import re
from pathlib import Path
from typing import Any

from proxy.config.errors import Place
from proxy.errors import SetupError, printable


class BadInput(SetupError):
    """A file or an argument that cannot be used. The message names it, and the line if known."""

    exit_status = 2

    def __init__(self, source: Path | str, message: str, line: int = 0) -> None:
        super().__init__(printable(f"{Place(str(source), line)}: {message}"))


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """Read UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise BadInput(path, f"expected a file of at most {max_bytes >> 20} MiB")
        return content.decode(json.detect_encoding(content), errors)
    except OSError as error:
        raise BadInput(path, f"cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise BadInput(path, "is not UTF-8 text; save it as UTF-8") from None


# Strings that need no quotes.
_PLAIN = re.compile(r"[A-Za-z/][\w/.:*-]*(?<!:)", re.ASCII)


def to_yaml(value: Any) -> str:
    """Write a value on one line, so that the configuration loader reads it back unchanged.

    Strings must be printable. A list of one item is written as that item, and `${` is escaped so
    that it is not taken for an environment variable.
    """
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {to_yaml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return to_yaml(value[0]) if len(value) == 1 else f"[{', '.join(map(to_yaml, value))}]"
    if isinstance(value, str) and _PLAIN.fullmatch(value) and value != "off":
        return value
    return json.dumps(value, ensure_ascii=False).replace("${", "$${")
