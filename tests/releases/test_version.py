import re
from importlib.metadata import version

from tests.rig import run
from tests.rig.production import ROOT


async def test_the_version_is_the_changelogs_latest():
    shown = (await run("--version")).stdout
    latest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert shown == f"idempotency-proxy {latest}\n"
    assert latest == version("idempotency-proxy")
