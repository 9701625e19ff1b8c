"""Checks of a whole installation. They change nothing, and one that fails stops no other."""

from collections.abc import AsyncIterator

from proxy.config import Settings
from proxy.doctor import backend, database, risks, third_parties
from proxy.doctor.findings import Finding, Level

__all__ = ["Finding", "Level", "examine"]


async def examine(settings: Settings, scan_s: float) -> AsyncIterator[Finding]:
    async for finding in database.examine(settings, scan_s):
        yield finding
    yield await backend.examine(settings)
    for finding in (*await third_parties.examine(settings), *risks.examine(settings)):
        yield finding
