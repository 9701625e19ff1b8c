"""What a check reports, and how it is printed. Every problem comes with an action to take."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

import typer

from proxy.errors import printable

_MAX_NAMES = 10  # How many routes a message names. Arbitrary.

Level = Literal["ok", "note", "warning", "error"]


class Finding(NamedTuple):
    level: Level
    check: str  # A stable name, which `--accept` and scripts rely on.
    message: str
    action: str | None = None
    lines: tuple[str, ...] = ()  # shown as they are, such as YAML to copy


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def note(check: str, message: str, action: str, *lines: str) -> Finding:
    """Often right as it is, but worth a decision."""
    return Finding("note", check, message, action, lines)


def warning(check: str, message: str, action: str) -> Finding:
    """The proxy works, at a risk."""
    return Finding("warning", check, message, action)


def error(check: str, message: str, action: str, *lines: str) -> Finding:
    """The proxy will not work, or cannot keep its promise."""
    return Finding("error", check, message, action, lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    shown, rest = names[:_MAX_NAMES], names[_MAX_NAMES:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")


_COLORS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}
_INDENT = " " * 9


def show(finding: Finding) -> None:
    level = typer.style(finding.level.ljust(len(_INDENT)), fg=_COLORS[finding.level])
    typer.echo(level + _wrapped(f"{finding.check}: {finding.message}").lstrip())
    for line in finding.lines:
        typer.echo(f"{_INDENT}  {printable(line)}")
    if finding.action:
        typer.echo(_wrapped(f"> {finding.action}"))


def _wrapped(text: str) -> str:
    return textwrap.fill(
        printable(text),
        min(shutil.get_terminal_size((100, 24)).columns, 100),
        initial_indent=_INDENT,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
