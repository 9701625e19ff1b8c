"""Prints the audit trail as a table, JSON or CSV, a page at a time so that memory stays flat."""

import csv
import json
import sys
from collections.abc import AsyncIterator
from typing import TextIO

from proxy.admin.views import AuditPage, Entry
from proxy.cli.records_text import continuation, table, time_text
from proxy.errors import printable

_HEADINGS = ("AT", "ACTOR", "ACTION", "STATUS", "KEY", "ROUTE", "ATTEMPT", "REASON")
_FREE_TEXT = ("actor", "key", "route", "reason")


async def write_table(
    pages: AsyncIterator[AuditPage], output: TextIO, if_none: str = "No entries match."
) -> None:
    is_empty, cursor = True, None
    async for page in pages:
        if page.entries:
            heading, *lines = table([_HEADINGS, *map(_row, page.entries)])
            print(*[heading] * is_empty, *lines, sep="\n", file=output)
            is_empty = False
        cursor = page.next
    for line in (*[if_none] * is_empty, *continuation(cursor)):
        print(line, file=output)


async def write_json(pages: AsyncIterator[AuditPage], output: TextIO) -> None:
    """Writes one object, in the shape of the API's page."""
    opening, separator, cursor = '{"entries": [', "", None
    async for page in pages:
        output.write(opening)  # Not before the first page, which may be an error to print instead.
        for entry in page.entries:
            output.write(separator + json.dumps(entry.model_dump(mode="json")))
            separator = ", "
        opening, cursor = "", page.next
    output.write(f'], "next": {json.dumps(cursor)}}}\n')


async def write_csv(pages: AsyncIterator[AuditPage], output: TextIO) -> None:
    writer = csv.DictWriter(output, Entry.model_fields, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    cursor = None
    async for page in pages:
        for entry in page.entries:
            row = entry.model_dump(mode="json")
            writer.writerow(row | {name: _as_text_cell(row[name]) for name in _FREE_TEXT})
        cursor = page.next
    if cursor:
        print(f"There are more entries. Add --all, or --cursor {cursor}", file=sys.stderr)


def _as_text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading a formula, a number or a date.

    So it is added unless the text starts with a letter. Control characters are spelled out, since
    the output may go to a terminal.
    """
    shown = printable(text)
    return shown if shown[:1].isalpha() or not shown else f"'{shown}"


def _row(entry: Entry) -> tuple[str, ...]:
    action = f"{entry.action} (forced)" if entry.forced else entry.action
    return (
        time_text(entry.at),
        entry.actor,
        action,
        str(entry.status or "-"),
        entry.key,
        entry.route,
        entry.attempt,
        entry.reason,
    )
