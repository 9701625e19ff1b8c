"""The files that a person hands to these commands."""

import json
from pathlib import Path

from proxy.config.faults import Place, printable
from proxy.errors import SetupError


class BadInput(SetupError):
    exit_status = 2

    def __init__(self, source: Path | str, message: str, line: int = 0) -> None:
        super().__init__(printable(f"{Place(str(source), line)}: {message}"))


def text_of(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """UTF-8 or UTF-16, with or without a byte order mark."""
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
