"""What the console's tests share."""

import os
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.admin import crowd
from tests.rig import PATIENCE, TOKEN, eventually

AXE = (files("axe_playwright_python") / "axe.min.js").read_text()
VIOLATIONS = """axe.run({resultTypes: ["violations"]}).then(({violations}) =>
    violations.map((each) => `${each.id}: ${each.nodes[0].html}`).join("; "))"""
PHONE = {"width": 360, "height": 740}
# The console's ten-second timer would fire at a different step of a test on each machine. So it is
# held, and `fireTimer` runs it and says whether that began a refresh.
HOLD_TIMER = """
    const realFetch = fetch;
    let calls = 0;
    window.fetch = (...given) => (calls += 1, realFetch(...given));
    window.setInterval = (callback, ms) => {
        window.timerMs = ms;
        window.fireTimer = () => {
            const before = calls;
            callback();
            return calls > before;
        };
    };"""

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
async def page():
    """Fails its test after a script error, a breach of the policy or a request to another host."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1280, "height": 900})
        await page.add_init_script(HOLD_TIMER)
        faults, urls = [], []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        await browser.close()
    assert faults == []
    assert all(url.startswith("http://127.0.0.1:") and TOKEN not in url for url in urls)


async def sign_in(page, url, token=TOKEN):
    await page.goto(url)
    await page.get_by_label("Operator token").fill(token)
    await page.keyboard.press("Enter")


async def fire_timer(page):
    """The console skips a refresh while it is loading, so this tries until one begins."""
    await eventually(lambda: page.evaluate("fireTimer()"))
    assert await page.evaluate("timerMs") == 10_000


async def titled(page, text):
    await expect(page.get_by_role("heading", level=1)).to_have_text(text)


async def inspect(page, name):
    """Runs axe. With SCREENSHOTS=folder it also leaves a picture there."""
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(folder) / f"{name}.png")
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(AXE)
    assert await page.evaluate(VIOLATIONS) == ""
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def outage(desk, doubts):
    """Doubts on three routes. That of key-7 remembers the order A-7."""
    await crowd.fill(desk.database_url, doubts, one_in_doubt_of=1)
    await desk.sql("TRUNCATE idempotency_audit")
    await desk.sql("""
        UPDATE idempotency_records AS r
        SET route = name, path = '/' || name, doubt_reason = 'the backend answered 502',
            claimed_at = at, lease_until = at, deadline_at = at
        FROM generate_series(1, 1000) AS n, LATERAL (
            SELECT (ARRAY['payments', 'refunds', 'payouts'])[n % 3 + 1],
                now() - interval '1 h' + n * interval '1 s'
        ) AS made (name, at)
        WHERE r.key = 'key-' || n""")
    routes = [{"name": name, "path": f"/{name}"} for name in ("payments", "refunds", "payouts")]
    desk.reload(routes=routes, defaults={"remember": {"order": "body:reference"}})
