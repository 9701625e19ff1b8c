"""The `doctor` command: checks a whole installation, and says what to do about each problem.

`database.py` checks the proxy's Postgres. `connections.py` checks that the backend and the other
servers named in the rules can be reached. `risks.py` needs no connection: it looks for rules that
are valid but unsafe. Each check yields the `Finding`s of `findings.py`.

Checks change nothing. One that fails reports an error as a finding instead of raising it, so that
the others still run.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator

import typer

from proxy.config import Settings
from proxy.doctor import connections, database, risks
from proxy.doctor.findings import Finding, counted, show
from proxy.telemetry import logs


async def examine(settings: Settings, scan_s: float) -> AsyncIterator[Finding]:
    async for finding in database.examine(settings, scan_s):
        yield finding
    for finding in (*await connections.examine(settings), *risks.examine(settings)):
        yield finding


def run(
    settings: Settings, scan_seconds: int, accept: list[str], *, strict: bool, as_json: bool
) -> bool:
    """Print every finding, and return whether the installation passed."""
    logs.configure("text", "error")
    findings: list[Finding] = []

    async def collect() -> None:
        async for finding in examine(settings, scan_seconds):
            if finding.check in accept and finding.level != "ok":
                finding = finding._replace(level="note")
            findings.append(finding)
            if not as_json:
                show(finding)

    asyncio.run(collect())
    levels = Counter(finding.level for finding in findings)
    passed = not (levels["error"] or (strict and levels["warning"]))
    if as_json:
        report = {"passed": passed, "findings": [finding._asdict() for finding in findings]}
        typer.echo(json.dumps(report, indent=2))
    else:
        totals = (counted(levels[level], level) for level in ("error", "warning", "note"))
        typer.echo(f"\n{'Passed' if passed else 'Failed'}: {', '.join(totals)}.")
    return passed
