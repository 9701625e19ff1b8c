"""What `records` prints: text for people, and the audit trail as a table, JSON or CSV.

The trail is printed a page at a time, so that exporting all of it takes little memory.
"""

import csv
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from datetime import datetime

from proxy.admin.views import AuditPage, BulkResults, Decided, Entry, Record, RecordPage, Resumed
from proxy.cli.tables import table
from proxy.errors import printable

_CONSEQUENCES = {
    "release": "Released {}. Its next retry will reach the backend.",
    "complete": "Completed {}. If its route is enforced, retries will get your response.",
    "erase": "Erased the response of {}. If its route is enforced, retries will get 410.",
    "reopen": "Reopened {}. It is in doubt until a person decides. Its new id is {id}",
}
_AUDIT_HEADINGS = ("AT", "ACTOR", "ACTION", "STATUS", "KEY", "ROUTE", "ATTEMPT", "REASON")
_FREE_TEXT = ("actor", "key", "route", "reason")
# A spreadsheet needs no escapes for the spaces and joiners of French, Japanese, Persian or emoji.
_NOT_SPACES_OR_JOINERS = re.compile(r"[^\xa0\u202f\u3000\u200c\u200d]+")
_MORE = "\nFor more, add: --cursor {}"


def listing(page: RecordPage) -> Iterator[str]:
    rows = [("CLAIMED", "STATE", "STATUS", "KEY", "REQUEST", "ID")]
    for each in page.records:
        status, request = str(each.status or "-"), f"{each.method} {each.path}"
        rows.append((time_text(each.claimed_at), each.state, status, each.key, request, each.id))
    yield from table(rows) if page.records else ["No records match."]
    if page.next:
        yield _MORE.format(page.next)


def record(view: Record) -> Iterator[str]:
    rows = []
    for name, value in view:
        if name == "remembered" and value is None:
            rows.append((name, "(sealed under a key that is not in encryption.keys)"))
        elif name == "remembered":
            rows += [(f"{name}.{each}", text) for each, text in value.items()]
        elif isinstance(value, bool):
            rows.append((name, "yes" if value else "no"))
        elif value is not None:
            rows.append((name, time_text(value) if isinstance(value, datetime) else str(value)))
    return table(rows)


def decision(view: Decided) -> Iterator[str]:
    if view.decided:
        yield printable(f"{view.key}: {_already_erased(view.decided)}")
    else:
        yield _CONSEQUENCES[view.action].format(printable(view.key), id=view.id)


def decisions(bulk: BulkResults) -> Iterator[str]:
    rows = [("ACTION", "KEY", "RESULT", "")]
    for each in bulk.results:
        remark = f"Its new id is {each.new_id}" if each.new_id else each.detail
        if each.ok and each.decided:
            remark = _already_erased(each.decided)
        rows.append((each.action, each.key or each.id, each.code or "ok", remark or ""))
    yield from table(rows)
    ending = "would apply. Nothing has changed." if bulk.dry_run else "applied."
    yield f"\n{sum(each.ok for each in bulk.results):,} of {len(bulk.results):,} {ending}"


def _already_erased(entry: Entry) -> str:
    return f"{entry.actor} had already erased it, at {time_text(entry.at)}: {entry.reason}"


def resumption(view: Resumed) -> Iterator[str]:
    yield from view.losses
    yield "New keys are accepted again." if view.losses else "Nothing was waiting to be resumed."


async def print_audit_table(pages: AsyncIterator[AuditPage], if_none: str) -> None:
    is_empty = True
    async for page in pages:
        heading, *lines = table([_AUDIT_HEADINGS, *map(_audit_row, page.entries)])
        if lines and is_empty:
            print(heading)
            is_empty = False
        for line in lines:
            print(line)
    if is_empty:
        print(if_none)
    if page.next:
        print(_MORE.format(page.next))


def _audit_row(entry: Entry) -> tuple[str, ...]:
    action = f"{entry.action} (forced)" if entry.forced else entry.action
    at, status = time_text(entry.at), str(entry.status or "-")
    return at, entry.actor, action, status, entry.key, entry.route, entry.attempt, entry.reason


async def print_audit_json(pages: AsyncIterator[AuditPage]) -> None:
    """Prints one object, in the shape of the API's page."""
    opening, separator = '{"entries": [', ""
    async for page in pages:
        print(opening, end="")  # Not before the first page, which may be an error to print instead.
        opening = ""
        for entry in page.entries:
            print(separator + json.dumps(entry.model_dump(mode="json")), end="")
            separator = ", "
    print(f'], "next": {json.dumps(page.next)}}}')


async def print_audit_csv(pages: AsyncIterator[AuditPage]) -> None:
    writer = csv.DictWriter(sys.stdout, Entry.model_fields, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    async for page in pages:
        for entry in page.entries:
            row = entry.model_dump(mode="json")
            writer.writerow(row | {name: _as_text_cell(row[name]) for name in _FREE_TEXT})
    if page.next:
        print(f"There are more entries. Add --all, or --cursor {page.next}", file=sys.stderr)


def _as_text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading a formula, a number or a date.

    So it is added unless the text starts with a letter. Control characters are spelled out, since
    the output may go to a terminal.
    """
    shown = _NOT_SPACES_OR_JOINERS.sub(lambda found: printable(found[0]), text)
    return shown if shown[:1].isalpha() or not shown else f"'{shown}"


def time_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"
