"""`records`: what the API does, straight on the database, for when no proxy can be reached.

Each command's flags have the names of the fields in one of the API's models. The command parses
them into that model, calls an `Operator`, and prints the view that comes back. Scripts run these
commands in loops, so import nothing here that only a server needs, such as aiohttp or JWT code.
"""

import json
import os
import pwd
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer
from typer import Argument, Option

from proxy.admin import inputs
from proxy.admin.inputs import DEFAULT_LIMIT, MAX_LIMIT, AuditFilter, OperatorError, RecordFilter
from proxy.admin.operators import Operator
from proxy.admin.views import AuditPage, RecordPage, View
from proxy.cli import records_text as text
from proxy.cli.database import with_store
from proxy.cli.options import DATABASE, Source, reads_settings
from proxy.config import load
from proxy.config.admin import RESERVED_ACTORS
from proxy.errors import SetupError, printable
from proxy.fields.scalars import did_you_mean
from proxy.store import Store
from proxy.store.search import ANY_NAME

records = typer.Typer(
    name="records",
    help="Look at records, and settle those in doubt.",
    epilog="Example: idempotency-proxy records list --state in_doubt",
    no_args_is_help=True,
)

_Input = TypeVar("_Input", bound=inputs.Input)
_View = TypeVar("_View", bound=View)
_Filter = TypeVar("_Filter", RecordFilter, AuditFilter)
_Page = TypeVar("_Page", RecordPage, AuditPage)

Id = Annotated[str, Argument(metavar="ID", help="From `records list`; it starts with rec_.")]
Reason = Annotated[str, Option(help="What you checked. It stays in the audit trail.")]
Route = Annotated[str | None, Option(help="A route's name.")]
Key = Annotated[str | None, Option(help="A whole idempotency key.")]
Limit = Annotated[int, Option(help="The most that a page holds.")]
Cursor = Annotated[str | None, Option(help="Where the page before ended.")]
Everything = Annotated[bool, Option("--all", help="Every page.")]
Status = Annotated[int, Option(help="The status that retries will get.")]
Header = Annotated[
    list[str] | None, Option("--header", "-H", help="'Name: value'. May be repeated.")
]
Time = Annotated[
    str | None, Option(metavar="TIME", help="Of the first claim; ISO 8601, with a zone.")
]
When = Annotated[str | None, Option(metavar="TIME", help="Of the entry; ISO 8601, with a zone.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, as the API would.")]


class Session(NamedTuple):
    """One run of a command."""

    operator: Operator
    flags: dict[str, Any]

    def parse(self, model: type[_Input], **converted: Any) -> _Input:
        """Each of the model's fields is the flag of that name, unless it is given here."""
        given = {name: value for name, value in self.flags.items() if name in model.model_fields}
        return model.parse(given | converted)

    def print(self, view: _View, as_text: Callable[[_View], Iterable[str]]) -> None:
        # json.dumps escapes all but printable ASCII, so it too is safe on a terminal.
        as_json = self.flags["as_json"]
        lines = [json.dumps(view.model_dump(mode="json"))] if as_json else as_text(view)
        typer.echo("\n".join(lines))


def _command(job: Callable[..., Awaitable[None]]) -> None:
    """Makes a command of a coroutine, which gets a `Session` and then its flags."""

    @records.command(job.__name__.removesuffix("_"))
    @reads_settings(*DATABASE)
    @wraps(job)
    def command(source: Source, **flags: Any) -> None:
        settings = load(*source, needs_upstream=False)

        async def run(store: Store) -> None:
            if await store.schema.pending_migrations():
                raise SetupError(
                    "This database lacks the proxy's tables, or their latest changes. Check that "
                    "it is the one that the proxy uses, and if so run `idempotency-proxy migrate`."
                )
            operator = Operator(_system_user(), "decide", store, settings)
            await job(Session(operator, flags), **flags)

        try:
            with_store(settings, run)
        except OperatorError as error:
            if error.code == "database_unavailable":
                raise SetupError(error.detail) from None
            if flags["as_json"]:
                typer.echo(inputs.error_body(error.code, error.detail, **error.members))
            else:
                typer.echo(printable(error.detail), err=True)
            raise typer.Exit(2 if error.code == "invalid" else 1) from None


@_command
async def list_(
    session: Session,
    state: Annotated[str | None, Option(help="in_doubt, in_flight or completed.")] = None,
    key: Key = None,
    route: Route = None,
    remembered: Annotated[
        str | None, Option(metavar="NAME:VALUE", help="Records with this value.")
    ] = None,
    attempt: Annotated[str | None, Option(help="The record with this attempt.")] = None,
    cause: Annotated[str | None, Option(help="Doubts whose cause has this text.")] = None,
    since: Time = None,
    until: Time = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    everything: Everything = False,
    as_json: AsJson = False,
) -> None:
    """List open records, oldest first, and then completed ones.

    Example: records list --state in_doubt --remembered order:A-17
    """
    wanted, found = session.parse(RecordFilter), []
    async for page in _pages(session.operator.records, wanted, everything):
        found += page.records
    session.print(RecordPage(records=found, next=page.next), text.listing)
    if wanted.remembered and not found:
        _warn_unless_remembered(wanted.remembered[0], session.operator.remembered_names)


@_command
async def show(session: Session, record: Id, as_json: AsJson = False) -> None:
    """Show one record: its claim, its doubt, its last probe and every decision on it.

    Example: records show "$ID"
    """
    session.print(await session.operator.record(record), text.record)
    if not as_json:
        print()
        of_record = AuditFilter.parse({"record": record})
        pages = _pages(session.operator.audit, of_record, everything=True)
        await text.print_audit_table(pages, if_none="No decisions.")


@_command
async def release(
    session: Session,
    record: Id,
    reason: Reason,
    force: Annotated[
        bool,
        Option(
            "--force", help="Even if its proxy may still send it, or it is known to have succeeded."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Free a key in doubt. If the payment did happen, its next retry charges again.

    Example: records release "$ID" --reason "not at the acquirer; ticket 4821"
    """
    given = session.parse(inputs.Release)
    session.print(await session.operator.release(record, given), text.decision)


@_command
async def complete(
    session: Session,
    record: Id,
    reason: Reason,
    status: Status,
    header: Header = None,
    body: Annotated[
        str | None, Option(help="Their body. {order} and the like are filled in.")
    ] = None,
    body_file: Annotated[
        typer.FileBinaryRead | None, Option(help="Read the body from a file; - for stdin.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a record in doubt the response that its retries will get.

    Example: records complete "$ID" --status 201 --body-file paid.json --reason "found as pay_8317"
    """
    if body_file and body is not None:
        raise typer.BadParameter("expected --body or --body-file, but not both")
    if body_file:
        body = body_file.read().decode("utf-8-sig", "surrogateescape")
    given = session.parse(inputs.Completion, headers=_parse_headers(header), body=body or "")
    session.print(await session.operator.complete(record, given), text.decision)


@_command
async def reopen(session: Session, record: Id, reason: Reason, as_json: AsJson = False) -> None:
    """Put a record that a probe or an operator completed wrongly back into doubt.

    Example: records reopen "$ID" --reason "pay_8317 belongs to another order"
    """
    given = session.parse(inputs.Reopening)
    session.print(await session.operator.reopen(record, given), text.decision)


@_command
async def erase(session: Session, record: Id, reason: Reason, as_json: AsJson = False) -> None:
    """Drop a completed record's response. Its key stays taken, and retries get 410.

    Example: records erase "$ID" --reason "erasure request 2291"
    """
    given = session.parse(inputs.Erasure)
    session.print(await session.operator.erase(record, given), text.decision)


@_command
async def decide(
    session: Session,
    file: Annotated[
        typer.FileBinaryRead,
        Argument(metavar="FILE", help="A JSON list of up to 1,000 decisions; - for stdin."),
    ],
    reason: Reason,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would happen.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make many decisions, each with a result of its own.

    Example: echo '[{"id": "rec_...", "action": "release"}]' | records decide - --reason "unpaid"
    """
    try:
        decisions = json.load(file)
    except (ValueError, RecursionError) as error:
        raise OperatorError("invalid", f"decisions: expected JSON ({error})") from None
    bulk = await session.operator.decide_many(session.parse(inputs.Bulk, decisions=decisions))
    session.print(bulk, text.decisions)
    raise typer.Exit(0 if all(each.ok for each in bulk.results) else 1)


@_command
async def settle(
    session: Session,
    file: Annotated[Path, Argument(metavar="FILE", help="The provider's report, as CSV.")],
    match: Annotated[
        str, Option(metavar="NAME=COLUMN", help="A remembered name, key or attempt; a column.")
    ],
    reason: Reason,
    where: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="Only such rows complete. May be repeated."),
    ] = None,
    route: Route = None,
    release_before: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Release doubts that stand in no row, if their deadline is earlier.",
        ),
    ] = None,
    release_after: Annotated[
        str | None, Option(metavar="TIME", help="But only if their deadline is later.")
    ] = None,
    status: Status = 200,
    body: Annotated[
        str | None, Option(help="Their body, with {COLUMN}. By default, the row as JSON.")
    ] = None,
    header: Header = None,
    encoding: Annotated[str, Option(help="The file's, such as cp1252 or utf-16.")] = "utf-8",
    separator: Annotated[
        str | None, Option(help="If it is not a comma, a semicolon, a tab or a bar.")
    ] = None,
    apply: Annotated[bool, Option("--apply", help="Carry the plan out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Complete each doubt that one row of a report matches. Without --apply, show the plan.

    Example: records settle report.csv --match order=Reference --where Type=Settled --reason "May"
    """
    from proxy.cli.records_settle import SettleOptions, plan_text, settle_report

    options = session.parse(
        SettleOptions,
        match=_pair(match, r"(.+?)=(.+)", "match: expected NAME=COLUMN"),
        where=[_pair(each, r"(.+?)=(.*)", "where: expected COLUMN=VALUE") for each in where or ()],
        headers=_parse_headers(header),
        separator="\t" if separator in ("tab", r"\t") else separator,
    )
    plan = await settle_report(session.operator, file, encoding, options)
    session.print(plan, plan_text)
    raise typer.Exit(1 if plan.failed else 0)


@_command
async def audit(
    session: Session,
    key: Key = None,
    route: Route = None,
    actor: Annotated[str | None, Option(help="An operator's name, or probe.")] = None,
    action: Annotated[str | None, Option(help="Such as release, or late_success.")] = None,
    since: When = None,
    until: When = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    everything: Everything = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what operators and probes decided, newest first.

    Example: records audit --since 2026-03-01T00:00Z --action release --all --csv
    """
    if as_csv and as_json:
        raise typer.BadParameter("expected --csv or --json, but not both")
    pages = _pages(session.operator.audit, session.parse(AuditFilter), everything)
    if as_csv:
        await text.print_audit_csv(pages)
    elif as_json:
        await text.print_audit_json(pages)
    else:
        await text.print_audit_table(pages, if_none="No entries match.")


@_command
async def resume(session: Session, reason: Reason, as_json: AsJson = False) -> None:
    """Accept new keys again, after the database lost more than the proxies could put back.

    Example: records resume --reason "checked 14:02 to 14:05 against the ledger"
    """
    session.print(await session.operator.resume(session.parse(inputs.Resumption)), text.resumption)


async def _pages(
    read: Callable[[_Filter], Awaitable[_Page]], wanted: _Filter, everything: bool
) -> AsyncIterator[_Page]:
    """A page may be short, so this reads on until it has the filter's `limit`, or everything.

    It yields at least one page.
    """
    left, cursor = wanted.limit, wanted.cursor
    while True:
        limit = MAX_LIMIT if everything else left
        page = await read(wanted.model_copy(update={"cursor": cursor, "limit": limit}))
        yield page
        left -= len(page.records if isinstance(page, RecordPage) else page.entries)
        if not (cursor := page.next) or (left <= 0 and not everything):
            return


def _warn_unless_remembered(name: str, known: set[str]) -> None:
    """A mistyped name, or a missing encryption key, must not pass for a payment never made."""
    if not known:
        warning = "no route here remembers anything; give --config the proxy's own file"
    elif name not in (ANY_NAME, *known):
        warning = f"no route remembers {name}{did_you_mean(name, known)}"
    else:
        return
    typer.echo(printable(f"warning: {warning}"), err=True)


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
