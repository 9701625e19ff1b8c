"""The examples of docs/recipes.md and docs/clients.md, by heading."""

import re
from pathlib import Path

from ruamel.yaml import YAML

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = dict(
    part.split("\n", 1)
    for page in ("recipes.md", "clients.md")
    for part in re.split(r"\n##+ ", (DOCS / page).read_text(encoding="utf-8"))[1:]
)


def block(heading, language="yaml", *, swap=None):
    """`swap` puts the tests' addresses in place of the page's."""
    [text] = re.findall(rf"```{language}\n(.*?)```", SECTIONS[heading], re.DOTALL)
    for printed, real in (swap or {}).items():
        assert printed in text, f"{heading} no longer has {printed}"
        text = text.replace(printed, real)
    return text


def fields(heading, *, swap=None):
    return YAML(typ="safe").load(block(heading, swap=swap))
