"""`doctor`: checks the database, the backend and the rules, and says what to do."""

import asyncio
import json
import shutil
import textwrap
from collections import Counter
from typing import Annotated

import typer

from proxy.cli.options import (
    ConfigOption,
    DatabaseUrlOption,
    DataDirOption,
    EditionOption,
    PresetOption,
    UpstreamOption,
)
from proxy.config import load
from proxy.config.faults import printable
from proxy.doctor import Finding, examine
from proxy.doctor.findings import counted
from proxy.telemetry import logs

_COLORS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}
_INDENT = " " * 9


def doctor(
    config: ConfigOption = None,
    edition: EditionOption = None,
    preset: PresetOption = None,
    upstream: UpstreamOption = None,
    database_url: DatabaseUrlOption = None,
    data_dir: DataDirOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Show this check's findings as notes. Repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    scan_seconds: Annotated[
        int, typer.Option(min=0, help="How long to count records by encryption key.")
    ] = 5,
) -> None:
    """Check the database, the backend and the rules. Changes nothing; exits with 1 on an error."""
    flags = {
        "edition": edition,
        "preset": preset,
        "upstream": upstream,
        "database_url": database_url,
        "data_dir": data_dir,
    }
    settings = load(config, flags)
    logs.configure("text", "error")
    findings: list[Finding] = []

    async def collect() -> None:
        async for finding in examine(settings, scan_seconds):
            if finding.check in (accept or ()) and finding.level != "ok":
                finding = finding._replace(level="note")
            findings.append(finding)
            if not as_json:
                _show(finding)

    asyncio.run(collect())
    levels = Counter(finding.level for finding in findings)
    passed = not (levels["error"] or (strict and levels["warning"]))
    if as_json:
        report = {"passed": passed, "findings": [finding._asdict() for finding in findings]}
        typer.echo(json.dumps(report, indent=2))
    else:
        totals = (counted(levels[level], level) for level in ("error", "warning", "note"))
        typer.echo(f"\n{'Passed' if passed else 'Failed'}: {', '.join(totals)}.")
    raise typer.Exit(0 if passed else 1)


def _show(finding: Finding) -> None:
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
