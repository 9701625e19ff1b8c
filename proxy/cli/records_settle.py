"""`records settle`: settle doubts from a provider's CSV report."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from proxy.admin import settlement
from proxy.admin.operators import Operator
from proxy.admin.refusals import Refusal
from proxy.admin.settlement import SettlementPlan, SettleOrder
from proxy.cli.options import ConfigOption, DatabaseUrlOption, DataDirOption
from proxy.cli.records_session import AsJson, Header, Reason, Route, headers_of, run
from proxy.doubts.reports.csv_file import BadReport

_LONGEST_LINE = 2**20
_CURE = "If it is CSV, name its encoding with --encoding, such as cp1252 or utf-16"


def settle(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The provider's report, as CSV.")],
    match: Annotated[
        str, typer.Option(metavar="NAME=COLUMN", help="A remembered value, and its column.")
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
    as_json: AsJson = False,
    config: ConfigOption = None,
    database_url: DatabaseUrlOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Complete each doubt that one row of a report matches. Without --apply, show the plan.

    Example: records settle report.csv --match order=Reference --where Type=Settled --reason "May"
    """

    async def job(me: Operator) -> SettlementPlan:
        order = {
            "reason": reason,
            "match": _pair(match, r"(.+?)=(.+)", "match: expected NAME=COLUMN"),
            "where": [_pair(w, r"(.+?)=(.*)", "where: expected COLUMN=VALUE") for w in where or ()],
            "route": route,
            "release_before": release_before,
            "release_after": release_after,
            "status": status,
            "headers": headers_of(header),
            "body": body,
            "separator": "\t" if separator in ("tab", r"\t") else separator,
            "apply": apply,
        }
        try:
            return await settlement.settle(me, _lines(file, encoding), SettleOrder.parse(order))
        except BadReport as error:
            raise Refusal("invalid", f"{file}: {error}. Nothing has changed.") from None

    if run(job, as_json, config, database_url, data_dir).failed:
        raise typer.Exit(1)


def _pair(text: str, pattern: str, fault: str) -> tuple[str, str]:
    if not (found := re.fullmatch(pattern, text.strip())):
        raise Refusal("invalid", fault)
    return found[1].strip(), found[2].strip()


def _lines(path: Path, encoding: str) -> Iterator[str]:
    number = 1
    try:
        with path.open(encoding=encoding, newline="") as file:
            while line := file.readline(_LONGEST_LINE):
                if "\0" in line:
                    raise BadReport(f"line {number} has a NUL character. {_CURE}")
                if len(line) == _LONGEST_LINE:
                    raise BadReport(f"line {number} is over {_LONGEST_LINE:,} characters long")
                yield line
                number += 1
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        byte = f"0x{error.object[error.start]:02x}"
        raise BadReport(f"line {number} is not {encoding} (byte {byte}). {_CURE}") from None
    except UnicodeError as error:
        raise BadReport(f"it is not {encoding} ({error}). {_CURE}") from None
    except LookupError:
        raise BadReport(f"{encoding} is no known encoding; try cp1252 or utf-16") from None
    except OSError as error:
        raise BadReport(error.strerror or "it cannot be read") from None
