"""What a check reports. Whatever is not in order says what to do."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from proxy.core.records import NEVER_S
from proxy.store.inspection import KeyUse

_MAX_NAMES = 10

Level = Literal["ok", "note", "warning", "error"]


class Finding(NamedTuple):
    level: Level
    check: str  # a stable name, for pipelines
    message: str
    action: str | None = None
    lines: tuple[str, ...] = ()  # shown as they are, such as YAML to copy


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def note(check: str, message: str, action: str) -> Finding:
    """Often right as it is, but worth a decision."""
    return Finding("note", check, message, action)


def warning(check: str, message: str, action: str) -> Finding:
    """The proxy works, at a risk."""
    return Finding("warning", check, message, action)


def error(check: str, message: str, action: str) -> Finding:
    """The proxy will not work, or cannot keep its promise."""
    return Finding("error", check, message, action)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    shown, rest = names[:_MAX_NAMES], names[_MAX_NAMES:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")


def live_records(use: KeyUse) -> str:
    if not use.records:
        return "no live record"
    if math.isinf(use.lasts_s):
        end = "not all settled yet"
    elif use.lasts_s > NEVER_S / 2:
        end = "of which some never expire"
    else:
        end = f"for up to {counted(math.ceil(use.lasts_s / 3600), 'more hour')}"
    return f"{counted(use.records, 'live record')}, {end}"
