"""The manual's links lead somewhere, and its examples load."""

import base64
import os
import re
from pathlib import Path

import pytest

from proxy.config import load

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
KEY = base64.b64encode(bytes(range(32))).decode()
VARIABLES = {
    "DATABASE_URL": "postgresql://db/payments",
    "ENCRYPTION_KEY_1": KEY,
    "WHSEC": f"whsec_{KEY}",
}
EXAMPLES = [
    pytest.param(text, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, text) in enumerate(FENCE.findall(page.read_text("utf-8")))
    if language == "yaml" and "retry_policy:" not in text  # that one is Envoy's
]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, with its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_every_link_and_anchor_resolves():
    assert [(page.name, link) for page in PAGES for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## A `b`?\n[1](#a-b) [2](page.md#c) [3](gone.md)\n```sh\n# c\n```\n")
    assert broken_links(page) == ["page.md#c", "gone.md"]


def test_the_readme_leads_to_every_page():
    linked = {file for _, file, _ in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


@pytest.mark.parametrize("text", EXAMPLES)
def test_an_example_loads(text, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("IDEMPOTENCY_PROXY_")]:
        monkeypatch.delenv(name)
    for name in re.findall(r"\$\{(\w+)}", text):
        monkeypatch.setenv(name, VARIABLES.get(name, f"a-long-secret-for-{name}"))
    for name in re.findall(r"/etc/tls/([\w.]+)", text):
        (tmp_path / name).touch()
    file = tmp_path / "proxy.yaml"
    file.write_text(text.replace("/etc/tls/", ""), "utf-8")
    flags = {}
    if not re.search(r"^upstream:", text, re.MULTILINE):
        flags["upstream"] = "http://127.0.0.1:9000"
    assert load(file, flags).warnings == ()
