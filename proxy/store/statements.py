"""Loads the named SQL statements in sql/.

A statement begins with a `-- name: …` line, and is plain SQL with two additions:

- `:name` is a parameter. Those that begin with `:clock_` are supplied by clock.py.
- `{name}` stands for the piece of fragments.sql that has that name.

A statement about particular records must call them `:id` or `:ids`. On Citus, that is how it is
sent to the node that holds them.
"""

import re
from pathlib import Path
from typing import Any

TABLE = re.compile(r"\bidempotency_\w+\b(?!\()")

_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")
_FRAGMENT = re.compile(r"\{([a-z_]+)\}")


class Statement:
    def __init__(self, source: str, names: list[str] | None = None) -> None:
        """`names` fixes the order of the caller's parameters. By default it is that of `source`."""
        found = list(dict.fromkeys(_PARAMETER.findall(source)))
        self.source = source
        self.tables = frozenset(TABLE.findall(source))
        self.clock_names = [name for name in found if name.startswith("clock_")]
        self.names = names or [name for name in found if name not in self.clock_names]
        self.id_name = next((name for name in ("id", "ids") if name in self.names), None)
        order = self.names + self.clock_names
        self.text = _PARAMETER.sub(lambda each: f"${order.index(each[1]) + 1}", source)

    def __call__(self, **values: Any) -> tuple[Any, ...]:
        """Returns the arguments for `fetch`. The values must be just those that the SQL names."""
        if len(values) != len(self.names):
            raise TypeError(f"expected {sorted(self.names)}, but got {sorted(values)}")
        return self, *map(values.__getitem__, self.names)


def load(file_name: str) -> dict[str, Statement]:
    return {name: Statement(_expand(text)) for name, text in _read(file_name).items()}


def _read(file_name: str) -> dict[str, str]:
    text = (Path(__file__).parent / "sql" / f"{file_name}.sql").read_text(encoding="utf-8")
    _, *pieces = re.split(r"^-- name: (\w+)$", text, flags=re.MULTILINE)
    return {
        name: re.sub(r"--.*\n", "\n", statement).strip()
        for name, statement in zip(pieces[::2], pieces[1::2], strict=True)
    }


def _expand(text: str) -> str:
    return _FRAGMENT.sub(lambda found: _expand(_FRAGMENTS[found[1]]), text)


_FRAGMENTS = _read("fragments")
