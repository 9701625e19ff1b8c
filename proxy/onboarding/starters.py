"""The file that `init` writes. It is loaded before anyone sees it."""

import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from proxy.config import ConfigError, load
from proxy.config.faults import printable
from proxy.config.loader import trace
from proxy.onboarding import drafts
from proxy.onboarding.descriptions import Description, fields, text
from proxy.onboarding.drafts import Draft
from proxy.onboarding.inputs import BadInput
from proxy.onboarding.operations import Survey
from proxy.onboarding.scalars import spelled

_MOST_NOTES, _LONGEST_NOTE = 12, 400
_WHY = {
    "mode": "shadow only counts duplicates, and changes no answer",
    "key": "where a request has its key",
    "required": "a request with no key goes unguarded, unless its route says otherwise",
    "scope": "who is calling; the same in each retry",
    "max_key_length": "as the description allows",
}
_FOR_PRODUCTION = """
# Without this, an embedded Postgres runs. Proxies before the same backend must share a database.
# database:
#   url: ${DATABASE_URL}

# A token turns on the console, at 127.0.0.1:8081.
# admin:
#   tokens: {oncall: "${ADMIN_TOKEN}"}
"""
_ROUTES_TO_COME = """\
# routes:  # the first match wins; any other POST or PATCH with a key in a header gets `defaults`
#   - path: /payments
#   - path: /payments/{id}/refunds"""


class Starter(NamedTuple):
    text: str
    notes: list[str]  # what could not be told; they stand in the text too


def starter(upstream: str, preset: str | None, openapi: Path | None) -> Starter:
    """Raises SetupError."""
    basis = trace(None, {"upstream": upstream, "preset": preset})
    draft, title = drafts.without_description(preset is not None), ""
    if openapi:
        description = Description(openapi)
        survey = Survey(description)
        if not survey.operations:
            raise BadInput(openapi, "it describes no POST, PUT, PATCH or DELETE under `paths`")
        draft = drafts.from_survey(survey, basis, preset is not None)
        title = text(fields(description.root.get("info")).get("title"))
    notes = [printable(note[:_LONGEST_NOTE]) for note in draft.notes[:_MOST_NOTES]]
    if more := len(draft.notes) - len(notes):
        notes.append(f"And {more} more.")
    content = "\n".join(_lines(title, basis.settings.upstream.url, preset, draft, notes)) + "\n"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "proxy.yaml")).write_text(content, encoding="utf-8")
        try:
            load(path)
        except ConfigError as error:
            cause = error.faults[0].message
            raise BadInput(openapi or "init", f"its rules would not pass check: {cause}") from None
    return Starter(content, notes)


def _lines(
    title: str, upstream: str, preset: str | None, draft: Draft, notes: list[str]
) -> Iterator[str]:
    yield f"# Rules for idempotency-proxy{f', from: {printable(title[:60])}' if title else ''}"
    yield "# See what a request gets:  idempotency-proxy check --config FILE POST /payments"
    if notes:
        yield "#\n# What init could not tell:"
    for note in notes:
        yield textwrap.fill(note, 100, initial_indent="# - ", subsequent_indent="#   ")
    if preset:
        name = spelled(preset.strip().lower())
        yield f"\npreset: {name}  # its routes come after yours, and its defaults under yours"
    yield f"\nupstream:\n  url: {spelled(upstream)}"
    if upstream.startswith("https:"):
        yield "  # host: rewrite  # if the backend answers only to its own name"
    yield _FOR_PRODUCTION
    yield "defaults:  # any of these may also stand on a route"
    for name, value in {"mode": "enforce", **draft.defaults}.items():
        yield f"  {name}: {spelled(value)}  # {_WHY[name]}"
    if not draft.routes:
        yield f"\n{_ROUTES_TO_COME}"
        return
    yield "\nroutes:  # the first match wins"
    for route in draft.routes:
        pairs = [f"{name}: {spelled(value)}" for name, value in route.items()]
        yield f"  - {pairs[0]}" if len(pairs) == 1 else f"  - {{{', '.join(pairs)}}}"
