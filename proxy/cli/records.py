"""`records`: what the API does, straight on the database, for when no proxy can be reached.

Each command parses its flags into the API's own models and calls an `Operator`. Scripts run these
commands in loops, so import nothing here that only a server needs, such as aiohttp or JWT code.
"""

import inspect
import json
import os
import pwd
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from proxy.admin.inputs import (
    DEFAULT_LIMIT,
    MAX_LIMIT,
    AuditFilter,
    Bulk,
    Completion,
    Erasure,
    OperatorError,
    RecordFilter,
    Release,
    Reopening,
    Resumption,
)
from proxy.admin.operators import Operator
from proxy.admin.views import AuditPage, BulkResults, Decided, RecordPage, RecordView, Resumed, View
from proxy.cli import records_audit, records_text
from proxy.cli.database import with_store
from proxy.cli.options import ConfigOption, DatabaseUrlOption, DataDirOption
from proxy.cli.records_settle import SettlementPlan, SettleOptions, settle_report
from proxy.config import Settings, load
from proxy.config.admin import RESERVED_ACTORS
from proxy.errors import SetupError, printable
from proxy.store import Store

records = typer.Typer(help="Look at records, and settle those in doubt.", no_args_is_help=True)

_Job = Callable[..., Awaitable[View | None]]  # It returns None if it has printed its own output.
_Filter = TypeVar("_Filter", RecordFilter, AuditFilter)
_Page = TypeVar("_Page", RecordPage, AuditPage)

Reason = Annotated[str, typer.Option(help="What you checked. It stays in the audit trail.")]
Route = Annotated[str | None, typer.Option(help="A route's name.")]
Header = Annotated[
    list[str] | None, typer.Option("--header", "-H", help="'Name: value'. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, as the API would.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="From `records list`; it starts with rec_.")]
Key = Annotated[str | None, typer.Option(help="A whole idempotency key.")]
Limit = Annotated[int, typer.Option(help="The most that a page holds.")]
Cursor = Annotated[str | None, typer.Option(help="Where the page before ended.")]
Time = Annotated[
    str | None, typer.Option(metavar="TIME", help="Of the first claim; ISO 8601, with a zone.")
]
EntryTime = Annotated[
    str | None, typer.Option(metavar="TIME", help="Of the entry; ISO 8601, with a zone.")
]
Everything = Annotated[bool, typer.Option("--all", help="Every page.")]


def _command(name: str) -> Callable[[_Job], None]:
    """Makes a command of a function that takes an `Operator` and flags, and returns a view.

    The command also gets the flags that all of them share, and prints the view or the error. A
    function that prints for itself can take the shared `as_json`.
    """

    def register(job: _Job) -> None:
        def command(
            *,
            as_json: AsJson = False,
            config: ConfigOption = None,
            database_url: DatabaseUrlOption = None,
            data_dir: DataDirOption = None,
            **flags: Any,
        ) -> None:
            overrides = {"database_url": database_url, "data_dir": data_dir}
            if "as_json" in inspect.signature(job).parameters:
                flags["as_json"] = as_json
            _run(partial(job, **flags), load(config, overrides, needs_upstream=False), as_json)

        # Typer reads a command's flags from its signature.
        _operator, *own = inspect.signature(job).parameters.values()
        *shared, _flags = inspect.signature(command).parameters.values()
        vars(command)["__signature__"] = inspect.Signature(
            [each for each in own if each.name != "as_json"] + shared
        )
        command.__doc__ = job.__doc__
        records.command(name)(command)

    return register


def _run(job: _Job, settings: Settings, as_json: bool) -> None:
    async def as_system_user(store: Store) -> View | None:
        if await store.schema.pending_migrations():
            raise SetupError(
                "This database lacks the proxy's tables, or their latest changes. Check that it "
                "is the one that the proxy uses, and if so run `idempotency-proxy migrate`."
            )
        return await job(Operator(_system_user(), "decide", store, settings))

    try:
        view = with_store(settings, as_system_user)
    except OperatorError as error:
        if error.code == "database_unavailable":
            raise SetupError(error.detail) from None
        typer.echo(error.body() if as_json else printable(error.detail), err=not as_json)
        raise typer.Exit(2 if error.code == "invalid" else 1) from None
    if view is None:
        return
    # json.dumps escapes all but printable ASCII, so this too is safe on a terminal.
    lines = [json.dumps(view.model_dump(mode="json"))] if as_json else records_text.lines(view)
    typer.echo("\n".join(lines))
    if isinstance(view, BulkResults) and not all(each.ok for each in view.results):
        raise typer.Exit(1)
    if isinstance(view, SettlementPlan) and view.failed:
        raise typer.Exit(1)


@_command("list")
async def list_records(
    operator: Operator,
    state: Annotated[str | None, typer.Option(help="in_doubt, in_flight or completed.")] = None,
    key: Key = None,
    route: Route = None,
    remembered: Annotated[
        str | None, typer.Option(metavar="NAME:VALUE", help="Records with this value.")
    ] = None,
    attempt: Annotated[str | None, typer.Option(help="The record with this attempt.")] = None,
    cause: Annotated[str | None, typer.Option(help="Doubts whose cause has this text.")] = None,
    since: Time = None,
    until: Time = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    everything: Everything = False,
) -> RecordPage:
    """List open records, oldest first, and then completed ones.

    Example: records list --state in_doubt --remembered order:A-17
    """
    given = _given(state=state, key=key, route=route, remembered=remembered, attempt=attempt)
    given |= _given(cause=cause, since=since, until=until, limit=limit, cursor=cursor)
    found = RecordPage(records=[], next=None)
    async for page in _pages(operator.records, RecordFilter.parse(given), everything):
        found.records += page.records
        found.next = page.next
    return found


@_command("show")
async def show(operator: Operator, record: Id, as_json: bool = False) -> RecordView | None:
    """Show one record: its claim, its doubt, its last probe and every decision on it.

    Example: records show "$ID"
    """
    shown = await operator.record(record)
    if as_json:
        return shown
    typer.echo("\n".join(records_text.lines(shown)))
    typer.echo()
    pages = _pages(operator.audit, AuditFilter.parse({"record": record}), everything=True)
    await records_audit.write_table(pages, sys.stdout, if_none="No decisions.")
    return None


@_command("release")
async def release(
    operator: Operator,
    record: Id,
    reason: Reason,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Even if its proxy may still send it, or it is known to have succeeded."
        ),
    ] = False,
) -> Decided:
    """Free a key in doubt. If the payment did happen, its next retry charges again.

    Example: records release "$ID" --reason "not at the acquirer; ticket 4821"
    """
    return await operator.decide(
        record, "release", Release.parse({"reason": reason, "force": force})
    )


@_command("complete")
async def complete(
    operator: Operator,
    record: Id,
    reason: Reason,
    status: Annotated[int, typer.Option(help="The status that retries will get.")],
    header: Header = None,
    body: Annotated[
        str | None, typer.Option(help="Their body. {order} and the like are filled in.")
    ] = None,
    body_file: Annotated[
        typer.FileBinaryRead | None, typer.Option(help="Read the body from a file; - for stdin.")
    ] = None,
) -> Decided:
    """Give a record in doubt the answer that its retries will get.

    Example: records complete "$ID" --status 201 --body-file paid.json --reason "found as pay_8317"
    """
    if body_file and body is not None:
        raise typer.BadParameter("expected --body or --body-file, but not both")
    text = body_file.read().decode("utf-8-sig", "surrogateescape") if body_file else body or ""
    given = {
        "reason": reason,
        "status": status,
        "headers": _parse_headers(header),
        "body": text,
    }
    return await operator.decide(record, "complete", Completion.parse(given))


@_command("reopen")
async def reopen(operator: Operator, record: Id, reason: Reason) -> Decided:
    """Put a record that a probe or an operator completed wrongly back into doubt.

    Example: records reopen "$ID" --reason "pay_8317 belongs to another order"
    """
    return await operator.decide(record, "reopen", Reopening.parse({"reason": reason}))


@_command("erase")
async def erase(operator: Operator, record: Id, reason: Reason) -> Decided:
    """Drop a completed record's answer. Its key stays taken, and retries get 410.

    Example: records erase "$ID" --reason "erasure request 2291"
    """
    return await operator.decide(record, "erase", Erasure.parse({"reason": reason}))


@_command("decide")
async def decide(
    operator: Operator,
    file: Annotated[
        typer.FileBinaryRead,
        typer.Argument(metavar="FILE", help="A JSON list of up to 1,000 decisions; - for stdin."),
    ],
    reason: Reason,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
) -> BulkResults:
    """Make many decisions, each with a result of its own.

    Example: echo '[{"id": "rec_...", "action": "release"}]' | records decide - --reason "unpaid"
    """
    try:
        decisions = json.load(file)
    except (ValueError, RecursionError) as error:
        raise OperatorError("invalid", f"decisions: expected JSON ({error})") from None
    bulk = {"reason": reason, "dry_run": dry_run, "decisions": decisions}
    return await operator.decide_many(Bulk.parse(bulk))


@_command("settle")
async def settle(
    operator: Operator,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The provider's report, as CSV.")],
    match: Annotated[
        str,
        typer.Option(metavar="NAME=COLUMN", help="A remembered name, key or attempt; a column."),
    ],
    reason: Reason,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Only such rows complete. May be repeated."),
    ] = None,
    route: Route = None,
    release_before: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Release doubts that stand in no row, if their deadline is earlier.",
        ),
    ] = None,
    release_after: Annotated[
        str | None, typer.Option(metavar="TIME", help="But only if their deadline is later.")
    ] = None,
    status: Annotated[int, typer.Option(help="The status that retries will get.")] = 200,
    body: Annotated[
        str | None, typer.Option(help="Their body, with {COLUMN}. By default, the row as JSON.")
    ] = None,
    header: Header = None,
    encoding: Annotated[str, typer.Option(help="The file's, such as cp1252 or utf-16.")] = "utf-8",
    separator: Annotated[
        str | None, typer.Option(help="If it is not a comma, a semicolon, a tab or a bar.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Carry the plan out.")] = False,
) -> SettlementPlan:
    """Complete each doubt that one row of a report matches. Without --apply, show the plan.

    Example: records settle report.csv --match order=Reference --where Type=Settled --reason "May"
    """
    given = {
        "reason": reason,
        "match": _pair(match, r"(.+?)=(.+)", "match: expected NAME=COLUMN"),
        "where": [_pair(w, r"(.+?)=(.*)", "where: expected COLUMN=VALUE") for w in where or ()],
        "route": route,
        "release_before": release_before,
        "release_after": release_after,
        "status": status,
        "headers": _parse_headers(header),
        "body": body,
        "separator": "\t" if separator in ("tab", r"\t") else separator,
        "apply": apply,
    }
    return await settle_report(operator, file, encoding, SettleOptions.parse(given))


@_command("audit")
async def audit(
    operator: Operator,
    key: Key = None,
    route: Route = None,
    actor: Annotated[str | None, typer.Option(help="An operator's name, or probe.")] = None,
    action: Annotated[str | None, typer.Option(help="Such as release, or late_success.")] = None,
    since: EntryTime = None,
    until: EntryTime = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    everything: Everything = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: bool = False,
) -> None:
    """List what operators and probes decided, newest first.

    Example: records audit --since 2026-03-01T00:00Z --action release --all --csv
    """
    if as_csv and as_json:
        raise typer.BadParameter("expected --csv or --json, but not both")
    given = _given(key=key, route=route, actor=actor, action=action, since=since, until=until)
    wanted = AuditFilter.parse(given | _given(limit=limit, cursor=cursor))
    pages = _pages(operator.audit, wanted, everything)
    if as_csv:
        await records_audit.write_csv(pages, sys.stdout)
    elif as_json:
        await records_audit.write_json(pages, sys.stdout)
    else:
        await records_audit.write_table(pages, sys.stdout)


async def _pages(
    read: Callable[[_Filter], Awaitable[_Page]], wanted: _Filter, everything: bool
) -> AsyncIterator[_Page]:
    """A page may be short, so this reads on until it has the filter's `limit`, or everything."""
    left, cursor = wanted.limit, wanted.cursor
    while True:
        limit = MAX_LIMIT if everything else left
        page = await read(wanted.model_copy(update={"cursor": cursor, "limit": limit}))
        yield page
        left -= len(page.records if isinstance(page, RecordPage) else page.entries)
        if not (cursor := page.next) or (left <= 0 and not everything):
            return


@_command("resume")
async def resume(operator: Operator, reason: Reason) -> Resumed:
    """Accept new keys again, after the database lost more than the proxies could put back.

    Example: records resume --reason "checked 14:02 to 14:05 against the ledger"
    """
    return await operator.resume(Resumption.parse({"reason": reason}))


def _given(**filters: Any) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value not in (None, "")}


def _parse_headers(lines: list[str] | None) -> dict[str, str]:
    headers = {}
    for name, colon, value in (line.partition(":") for line in lines or ()):
        if not colon or name in headers:
            raise OperatorError("invalid", "headers: expected 'Name: value', and each name once")
        headers[name] = value
    return headers


def _system_user() -> str:
    """The actor for the audit trail. It comes from the uid, since anyone can set $USER."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in many containers
        return f"uid {os.getuid()}"
    # Debian has a user called proxy, which must not pass for the proxy itself.
    return f"user {name}" if name in RESERVED_ACTORS else name


def _pair(text: str, pattern: str, message: str) -> tuple[str, str]:
    if not (found := re.fullmatch(pattern, text.strip())):
        raise OperatorError("invalid", message)
    return found[1].strip(), found[2].strip()
