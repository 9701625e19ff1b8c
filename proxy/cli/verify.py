"""`verify`: shows what a backend does with a repeated payment, without and with the rules."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from proxy.cli.options import ConfigOption, EditionOption, PresetOption, UpstreamOption
from proxy.config.faults import printable
from proxy.config.loader import trace
from proxy.errors import SetupError
from proxy.onboarding.findings import Advice, Case, Evidence
from proxy.onboarding.inputs import BadInput
from proxy.onboarding.samples import header_of, read_sample
from proxy.onboarding.trials import MOST_PAYMENTS
from proxy.onboarding.verification import Verification
from proxy.telemetry import logs

_HEADINGS = {"backend": "Straight at the backend", "rules": "Through these rules"}
_UNUSED_DATABASE = "postgresql://database.invalid"  # so the file's variable need not be set
_INDENT = " " * 10


def verify(
    request: Annotated[
        Path, typer.Option(metavar="FILE", help="A .http file with {{key}} in place of the key.")
    ],
    config: ConfigOption = None,
    other_credential: Annotated[
        str | None,
        typer.Option(metavar="'NAME: VALUE'", help="A header, such as the caller's next token."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Agree to make real payments.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    upstream: UpstreamOption = None,
    edition: EditionOption = None,
    preset: PresetOption = None,
) -> None:
    """Repeat a real payment on a staging backend, without and with the rules, and count.

    Exits with 1 if the rules let one through twice, and with 2 if the sample is refused.
    """
    flags = {"upstream": upstream, "edition": edition, "preset": preset}
    try:
        traced = trace(config, flags | {"database_url": _UNUSED_DATABASE})
        url = traced.settings.upstream.url
        sample = read_sample(request, url)
        credential = None if other_credential is None else header_of(other_credential)
        if other_credential is not None and credential is None:
            raise BadInput("--other-credential", "expected a header, as 'NAME: VALUE'")
        warning = printable(
            f"This makes real payments: up to {MOST_PAYMENTS} of {sample.method} {sample.path} "
            f"at {url}."
        )
        if not yes:
            raise SetupError(f"{warning} If that is a staging backend, add --yes.")
        typer.echo(f"{warning}\nStarting a proxy with a temporary database.", err=True)
        logs.configure("text", "error")
        progress = _Progress(to_stderr=as_json)
        evidence = Verification(traced, sample, credential).run(progress.show)
    except SetupError as error:
        error.exit_status = max(error.exit_status, 2)  # 1 means that the rules failed
        if as_json:
            typer.echo(json.dumps({"passed": False, "error": str(error), "cases": []}, indent=2))
        raise
    progress.conclude(evidence)
    if as_json:
        typer.echo(json.dumps(_as_json(evidence), indent=2))
    raise typer.Exit(evidence.exit_status)


class _Progress:
    def __init__(self, *, to_stderr: bool) -> None:
        self._to_stderr, self._through = to_stderr, ""
        self._advised: set[Advice] = set()

    def show(self, case: Case) -> None:
        if case.through != self._through:
            self._through = case.through
            self._say(typer.style(f"\n{_HEADINGS[case.through]}", bold=True))
        word, color = ("note", "yellow") if case.advice else ("ok", "green")
        if case.failed or case.stored > 1:
            word, color = ("FAILED", "red") if case.failed else ("repeated", "yellow")
        self._say(typer.style(f" {word}".ljust(len(_INDENT)), fg=color) + case.title)
        counts = f"{case.sent} sent, {case.reached} reached the backend, {case.stored} accepted"
        if case.stored > 1:
            counts += ", with different answers" if case.differed else ", with the same answer"
        replies = (f"{each} (x{n})" if n > 1 else each for each, n in Counter(case.replies).items())
        self._say(f"{_INDENT}{counts}\n{_INDENT}the caller got: {', '.join(replies)}")
        for advice in case.advice:
            if advice not in self._advised:
                self._advised.add(advice)
                self._advise(advice, _INDENT)

    def conclude(self, evidence: Evidence) -> None:
        if evidence.refusal:
            self._say("")
            self._advise(evidence.refusal, "")
        self._say(typer.style(f"\n{evidence.verdict}", bold=True))
        if evidence.exit_status < 2:
            self._say('"Accepted" means that it gave an answer that the rule stores.')

    def _advise(self, advice: Advice, indent: str) -> None:
        self._say(textwrap.indent(textwrap.fill(printable(advice.why), 88), indent))
        if line := "  ".join(filter(None, (advice.yaml, advice.place and f"# {advice.place}"))):
            self._say(typer.style(f"{indent}  {printable(line)}", fg="cyan"))

    def _say(self, text: str) -> None:
        typer.echo(text, err=self._to_stderr)


def _as_json(evidence: Evidence) -> dict[str, Any]:
    cases = [
        asdict(case) | {"failed": case.failed, "advice": [each._asdict() for each in case.advice]}
        for case in evidence.cases
    ]
    refusal = evidence.refusal and evidence.refusal._asdict()
    passed = evidence.exit_status == 0
    return {"passed": passed, "verdict": evidence.verdict, "refusal": refusal, "cases": cases}
